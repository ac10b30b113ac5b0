"""Text that an answer is likely to repeat, but that the prompt lacks or spells in another way.

The lookup searches a request's hints as it would a prediction. `skeletons` come from its schemas,
and `respelling` from its messages, and `requests` attaches them.
A hint changes only the speed, so it may be wrong.
"""

from collections.abc import Callable, Mapping
from typing import Any

from .respelling import respelt
from .skeletons import MAX_SKELETON_CHARACTERS, skeletons

# Hints are tokenized before the request starts, so this bounds what they add to its TTFT.
MAX_CHARACTERS = 32_000


def hints_for(body: Mapping[str, Any], render: Callable[[list[dict[str, Any]]], str]) -> str:
    """`body` is a chat request, and `render` applies the model's chat template to messages."""
    text = skeletons(body, render)[:MAX_SKELETON_CHARACTERS]
    for piece in respelt(body, MAX_CHARACTERS - len(text)):
        text += f"\n{piece}"
        if len(text) >= MAX_CHARACTERS:
            break
    return text[:MAX_CHARACTERS]
