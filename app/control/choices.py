"""The values that K moves between."""


def choices_up_to(ceiling: int) -> list[int]:
    """At most eight, because each costs time to learn, and on a GPU a set of graphs."""
    if ceiling <= 7:
        return list(range(ceiling + 1))
    # Above 3, each step is wider than the one before by the same factor.
    return [0, 1, 2, 3, *(round(4 * ((ceiling + 1) / 4) ** (n / 4)) - 1 for n in (1, 2, 3, 4))]
