"""The prompts of a run: a built-in workload, a public data set, or the user's file."""

import logging
from pathlib import Path

from ..errors import UsageError
from ..utils.text import printable, suggest
from . import hub, sample
from .prompt import Conversation, Prompt
from .reading import Reading
from .sample import Workload

__all__ = [
    "Conversation",
    "Prompt",
    "Reading",
    "Workload",
    "built_in",
    "load_workload",
    "names",
    "open_workload",
    "read_workload",
    "sample_workload",
]

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent


def built_in() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.jsonl"))


def names() -> list[str]:
    return [*built_in(), *hub.DATA_SETS]


def open_workload(name: str) -> Reading:
    return Reading(_find(name))


def read_workload(name: str) -> list[Prompt]:
    """Every request, for a workload that is known to be small."""
    reading = open_workload(name)
    prompts = [prompt for requests in reading for prompt in requests]
    reading.warn()
    return prompts


def sample_workload(
    name: str, count: int, *, seed: int = 0, in_order: bool = False, contiguous: bool = False
) -> Workload:
    """At most `count` requests. `contiguous` takes consecutive arrivals, sorted by time."""
    path = _find(name)
    reading = Reading(path)
    method = "the first in order" if in_order else f"drawn with seed {seed}"
    if not contiguous:
        prompts = sample.first(reading, count) if in_order else sample.drawn(reading, count, seed)
    elif in_order:
        prompts, method = sample.window(reading, count), "the earliest arrivals"
    elif path.is_file() or path.is_dir():
        prompts = sample.window(Reading(path), count, sample.window_start(reading, count, seed))
        method = f"consecutive arrivals, {method}"
    else:
        raise UsageError(f"A pipe such as {path} cannot be read twice for its times. Name a file.")
    if contiguous and reading.clock.fault and reading.clock.faults >= reading.timed_requests:
        raise UsageError(printable(f"{path}, {reading.clock.fault}"))
    reading.warn()
    if contiguous and not reading.timed_requests:
        raise UsageError(
            f"The workload {name} has no arrival times for --arrivals to replay. Use --rate, "
            'give each record a "timestamp", or record traffic with `draftgate serve --record DIR`.'
        )
    if contiguous and (untimed := reading.requests - reading.timed_requests):
        logger.warning("%s: requests with no time are left out: %d.", printable(name), untimed)
    return Workload(prompts, reading.requests, reading.skipped, method)


def load_workload(name: str) -> list[Conversation]:
    return [prompt.messages for prompt in read_workload(name)]


def _find(name: str) -> Path:
    folded = name.lower().replace("_", "-")
    if folded in built_in():
        return _FOLDER / f"{folded}.jsonl"
    path, public = Path(name).expanduser(), folded.replace("-", "")
    if public in hub.DATA_SETS and not path.is_file():
        return hub.download(public)
    if not path.exists():
        advice = suggest(folded, names(), f"Name a file, or one of {', '.join(names())}.")
        raise UsageError(f"There is no workload or file called {name!r}. {advice}")
    return path
