"""The values that K moves between."""


def choices_up_to(ceiling: int, graphs: bool = False) -> list[int]:
    """At most eight values, since each takes time to learn, or six if each needs CUDA graphs."""
    if ceiling <= (5 if graphs else 7):
        return list(range(ceiling + 1))
    if graphs:
        # K + 1 at each quarter of ceiling + 1, which is where published optima lie.
        first, *others = (round((ceiling + 1) * quarter / 4) - 1 for quarter in (1, 2, 3, 4))
        return [0, 1, min(3, max(2, first)), *others]
    # Above 3, K + 1 grows geometrically.
    return [0, 1, 2, 3, *(round(4 * ((ceiling + 1) / 4) ** (n / 4)) - 1 for n in (1, 2, 3, 4))]
