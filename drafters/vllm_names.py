"""The flags, drafter keys, methods, parsers and drafters' architectures of each vLLM release.

They are for use without importing vLLM. `make vllm-names` writes the table from the releases.
"""

import csv
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from drafters.releases import Release, nearest_release

TABLE = Path(__file__).with_suffix(".csv")


class Name(NamedTuple):
    # `--flag`, `drafter.key`, `method.name`, `architecture.Name`, or `OPTION.name` for a parser.
    name: str
    short_for: str
    # `text`, `switch` (whose full name has a `--no-` form too) or `other`.
    kind: str
    # A flag's `nargs` in argparse (`0`, `1`, `?`, `+`), or `append` if each use adds one value.
    nargs: str
    # The first and last releases that have it. Empty means the oldest, or the newest.
    first: str
    last: str

    def is_in(self, release: Release) -> bool:
        ends = (nearest_release(end) if end else release for end in (self.first, self.last))
        first, last = (end.number for end in ends)
        return first <= release.number <= last


@cache
def all_names() -> list[Name]:
    return [Name(**row) for row in csv.DictReader(TABLE.read_text().splitlines())]


@cache
def names_in(release: Release) -> Mapping[str, Name]:
    names = {one.name: one for one in all_names() if one.is_in(release)}
    switches = (one for one in names.values() if one.kind == "switch" and not one.short_for)
    return names | {f"--no-{one.name[2:]}": one for one in switches}


@cache
def is_text(name: str) -> bool:
    return any(one.name == name and one.kind == "text" for one in all_names())
