"""The values that K moves between."""


def choices_up_to(ceiling: int, graphs: bool = False) -> list[int]:
    """At most eight, as each takes time to learn. At most six where each needs its CUDA graphs."""
    if ceiling <= (5 if graphs else 7):
        return list(range(ceiling + 1))
    if graphs:
        # A step's tokens, K + 1, at each quarter of the ceiling's. Published optima lie there.
        first, *others = (round((ceiling + 1) * quarter / 4) - 1 for quarter in (1, 2, 3, 4))
        return [0, 1, min(3, max(2, first)), *others]
    # Above 3, each step is wider than the one before by the same factor.
    return [0, 1, 2, 3, *(round(4 * ((ceiling + 1) / 4) ** (n / 4)) - 1 for n in (1, 2, 3, 4))]
