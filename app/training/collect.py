"""Read a workload into a run's requests, and take a recording's answers as they are."""

import logging
import time
from collections import Counter
from typing import Any

from ..errors import UsageError
from ..measure.client.spec import require_plain_text
from ..utils.text import printable
from ..workloads import Prompt, Reading
from .checkpoints import TargetIdentity
from .folder import Record
from .requests import Requests

logger = logging.getLogger(__name__)

DUPLICATE, NO_ANSWER = "duplicates", "answers of under two tokens"
# Reading stops once it has taken this share of the budget.
_READING_SHARE = 1 / 4
_MEDIA = "requests with images or other media"


def collect(
    reading: Reading, target: TargetIdentity, requests: Requests, record: Record, seconds: float
) -> None:
    others: Counter[str] = Counter()  # The other models that wrote recorded answers.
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
                record.leave_out(_MEDIA, turns[0])
                continue
            conversation = requests.conversation_of(turns[0])
            if not answered:
                if not requests.add(turns, conversation, waits=True)[1]:
                    record.leave_out(DUPLICATE, turns[0])
                continue
            prompt, answers = answered[place]
            if not (prompt and (answers := [answer for answer in answers if len(answer) > 1])):
                record.leave_out(NO_ANSWER, turns[0])
                continue
            number, _ = requests.add(turns, conversation, waits=False)
            for answer in answers:
                if requests.examples.add(conversation, number, prompt, answer):
                    record.recorded += 1
                else:
                    record.leave_out(DUPLICATE, turns[0])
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
            f"The workload has {conversations or 'no'} conversation, and training needs at least "
            f"two, so that one is held out.{reasons} Add requests with different first questions."
        )


def _recorded(
    line: Any, count: int, target: TargetIdentity, others: Counter[str]
) -> list[tuple[list[int], list[list[int]]]] | None:
    """The tokens of each prompt and its answers, if the line is a recording of the target."""
    try:
        name = str(line.get("adapter") or line["target"])
        found = [
            (prompt["token_ids"], [answer["token_ids"] for answer in prompt["answers"]])
            for prompt in line["prompts"]
        ]
    except (AttributeError, KeyError, TypeError):
        return None
    tokens = (one for prompt, answers in found for one in (prompt, *answers))
    if name not in target.names or not all(map(target.has_tokens, tokens)):
        others[name[:100]] += 1
        return None
    return found if len(found) == count else None


def _has_media(prompt: Prompt) -> bool:
    """The trainer can give the target only text."""
    contents = (message.get("content") for message in prompt.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts)
