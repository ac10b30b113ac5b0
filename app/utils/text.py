"""Spelling suggestions, and other people's text made safe for a terminal."""

import difflib
from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    match = nearest(word, choices)
    return f"Did you mean {match!r}?" if match else otherwise


def printable(text: str) -> str:
    """Put untrusted text on one line, with no control character that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in text)
