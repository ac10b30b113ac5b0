"""Errors meant for the user. `app.cli.main` is the one place that shows them."""

import difflib
from collections.abc import Iterable

INTERRUPTED = 130  # The exit code after Ctrl-C.


class DraftgateError(Exception):
    """The run failed. The message is one sentence of cause and one of cure."""

    exit_code = 1


class UsageError(DraftgateError):
    """The command line, the environment or a file is wrong."""

    exit_code = 2


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    match = nearest(word, choices)
    return f"Did you mean {match!r}?" if match else otherwise


def printable(text: str) -> str:
    """Someone else's words on one line, with nothing in them that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in text)
