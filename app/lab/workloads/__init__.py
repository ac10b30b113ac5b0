"""The prompts of a run: a built-in workload, a public data set, or the user's file."""

import logging
from pathlib import Path

from ...errors import UsageError
from ...utils.text import printable, suggest
from . import hub, sample
from .files import read_records
from .prompt import SHAPES, Conversation, Prompt, prompt_of
from .sample import Workload

__all__ = [
    "Conversation",
    "Prompt",
    "Workload",
    "built_in",
    "load_workload",
    "names",
    "read_workload",
    "sample_workload",
]

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent


def built_in() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.jsonl"))


def names() -> list[str]:
    return [*built_in(), *hub.DATA_SETS]


def read_workload(name: str) -> list[Prompt]:
    path = _find(name)
    prompts, unasked = [], []
    for where, record in read_records(path):
        try:
            prompt = prompt_of(record, where)
        except ValueError as error:
            raise UsageError(f"{path}, {where}: {error}") from error
        if prompt is None:
            unasked.append(where)
        else:
            prompts.append(prompt)
    if not prompts:
        raise UsageError(f"{path} holds no prompts. {SHAPES}")
    if unasked:
        logger.warning(
            "%s: conversations with no user's turn are left out: %d, the first at %s.",
            *(printable(str(path)), len(unasked), unasked[0]),
        )
    return prompts


def sample_workload(
    name: str, count: int, *, seed: int = 0, in_order: bool = False, contiguous: bool = False
) -> Workload:
    """At most `count` requests. `contiguous` takes consecutive arrivals, sorted by time."""
    records = [[prompt] for prompt in read_workload(name)]
    if contiguous and any(prompt.arrived_at is not None for (prompt,) in records):
        prompts = sample.window(records, count, sample.window_start(records, count, seed))
        return Workload(prompts, len(records), 0, f"consecutive arrivals, drawn with seed {seed}")
    if in_order:
        return Workload(sample.first(records, count), len(records), 0, "the first in order")
    return Workload(sample.drawn(records, count, seed), len(records), 0, f"drawn with seed {seed}")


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
