"""Read a workload into a run's requests, and take a recording's answers as they are."""

import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError
from ..measure.client.spec import require_plain_text
from ..utils.text import printable
from ..workloads import Prompt, Reading
from .record import Record
from .requests import Requests

logger = logging.getLogger(__name__)

DUPLICATE, NO_ANSWER = "duplicates", "answers of under two tokens"
_READING_SHARE = 1 / 4
_MEDIA = "requests with images or other media"


@dataclass(frozen=True)
class Target:
    """Recorded tokens are of use only if they are this model's."""

    names: Collection[str]
    vocabulary: int

    def owns(self, tokens: Any) -> bool:
        return isinstance(tokens, list) and all(
            type(token) is int and 0 <= token < self.vocabulary for token in tokens
        )


def collect(
    reading: Reading, target: Target, requests: Requests, record: Record, seconds: float
) -> None:
    others: Counter[str] = Counter()
    deadline = time.monotonic() + _READING_SHARE * seconds
    for line, prompts in reading.with_records():
        if time.monotonic() > deadline:
            read = f"{reading.requests - len(prompts):,}"
            logger.warning("Only the first %s requests were read. Raise --budget for more.", read)
            break
        answered = _recorded(line, len(prompts), target, others)
        for one in () if record.data.chat else prompts:
            require_plain_text(one, record.data.workload)
        chained = any(prompt.follows for prompt in prompts)
        for place, turns in enumerate([prompts] if chained else [[one] for one in prompts]):
            if any(map(_has_media, turns)):
                record.leave_out(_MEDIA)
                continue
            conversation = requests.conversation_of(turns[0])
            if not answered:
                record.leave_out(DUPLICATE, not requests.add(turns, conversation, waits=True)[1])
                continue
            prompt, answers = answered[place]
            if not (prompt and (answers := [answer for answer in answers if len(answer) > 1])):
                record.leave_out(NO_ANSWER)
                continue
            number, _ = requests.add(turns, conversation, waits=False)
            for answer in answers:
                new = requests.examples.add(conversation, number, prompt, answer)
                record.recorded += new
                record.leave_out(DUPLICATE, not new)
    reading.warn()
    if others:
        logger.warning(
            "%s recorded answers are from %s, so the target will write its own. "
            "If that is a name of the target, pass it as --served-model-name.",
            f"{others.total():,}",
            printable(", ".join(name for name, _ in others.most_common(3))),
        )
    if (conversations := requests.split()) < 2:
        reasons = "".join(f" Left out: {why} ({n:,})." for why, n in record.left_out.items())
        raise UsageError(
            f"The workload has {conversations or 'no'} conversation, counted by first questions, "
            f"and one must be held out from the others.{reasons} Give it more."
        )


def _recorded(
    line: Any, count: int, target: Target, others: Counter[str]
) -> list[tuple[list[int], list[list[int]]]] | None:
    """For a line of `serve --record`: each prompt's tokens, and those of its answers."""
    try:
        name = str(line.get("adapter") or line["target"])
        found = [
            (prompt["token_ids"], [answer["token_ids"] for answer in prompt["answers"]])
            for prompt in line["prompts"]
        ]
    except (AttributeError, KeyError, TypeError):
        return None
    tokens = (one for prompt, answers in found for one in (prompt, *answers))
    if name not in target.names or not all(map(target.owns, tokens)):
        others[name[:100]] += 1
        return None
    return found if len(found) == count else None


def _has_media(prompt: Prompt) -> bool:
    """The trainer gives the target tokens alone."""
    contents = (message.get("content") for message in prompt.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts)
