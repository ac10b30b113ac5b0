"""Draw a sample in which each key and each kind of request has its share of the workload."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator

from .prompt import Group, Prompt

# Only this many groups are sure of a place. Any further ones are left to the draw.
_MAX_GROUPS = 1000

# Requests that are sent one after the other.
Run = list[Prompt]
# A run's random key, and its number in the workload.
_Entry = tuple[float, int, Run]


def in_proportion(runs: Iterable[Run], count: int, covering: int, seed: int) -> list[Run]:
    """Each start of the result is in proportion, and the first `covering` have every group.

    The runs with the lowest random keys are kept, so a small sample starts a larger one.
    """
    key = random.Random(seed).random
    sizes: Counter[Group] = Counter()
    lowest: dict[Group, _Entry] = {}

    def entries() -> Iterator[_Entry]:
        for number, run in enumerate(runs):
            entry, group = (key(), number, run), run[0].group
            sizes[group] += len(run)
            if group in lowest or len(lowest) < _MAX_GROUPS:
                lowest[group] = min(entry, lowest.get(group, entry))
            yield entry

    drawn = heapq.nsmallest(count, entries())
    pool = sorted({entry[1]: entry for entry in (*drawn, *lowest.values())}.values())
    # As seats are given to parties by Sainte-Laguë's method.
    taken: Counter[Group] = Counter()
    places = []
    for *_, run in pool:
        group = run[0].group
        places.append(((taken[group] + 0.5) / sizes[group], run))
        taken[group] += len(run)
    return _covered([run for _, run in sorted(places, key=lambda place: place[0])], covering)


def _covered(runs: list[Run], covering: int) -> list[Run]:
    """Move the first run of each small group forward. Those take at most half of the places."""
    firsts: dict[Group, int] = {}
    for index, run in enumerate(runs):
        firsts.setdefault(run[0].group, index)
    placed = 0
    for index, run in enumerate(runs):
        late = [first for first in firsts.values() if first > index]
        if placed + len(run) + min(sum(len(runs[n]) for n in late), covering // 2) > covering:
            moved = dict.fromkeys(first for first in firsts.values() if first >= index)
            others = (one for n, one in enumerate(runs) if n >= index and n not in moved)
            return [*runs[:index], *(runs[n] for n in moved), *others]
        placed += len(run)
    return runs
