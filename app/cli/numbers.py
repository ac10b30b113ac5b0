"""Argparse types for numbers, factors, durations and times."""

import argparse
import contextlib
import math
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple


def at_least(least: float, kind: type[int] | type[float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        number = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {number} of at least {least}")

    return convert


def several(convert: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda text: [convert(part) for part in text.split(",")]


def factor(text: str) -> float:
    """Read a factor such as 2 or 2x."""
    return at_least(0.001, float)(text.strip().rstrip("xX\N{MULTIPLICATION SIGN}"))


def duration(text: str) -> float:
    """Read a duration such as 45m, and return it in seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 45m or 1.5h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0]]


class Moment(NamedTuple):
    text: str
    # Unix time.
    seconds: float


def moment(text: str) -> Moment:
    """Read a time ago, such as 6h or 2d, or an ISO date, which is local unless it has a zone."""
    with contextlib.suppress(ValueError, OverflowError, argparse.ArgumentTypeError):
        if days := re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?d", text.strip().lower()):
            return Moment(text, time.time() - 86400 * float(days[1]))
        if text.strip()[-1:].lower() in ("s", "m", "n", "h"):
            return Moment(text, max(0, time.time() - duration(text)))
        return Moment(text, datetime.fromisoformat(text.strip().upper()).timestamp())
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a time ago, such as 6h or 2d, or a date such as 2027-01-31 or "
        "2027-01-31T09:00"
    )
