"""Moved to `teams`."""

from .teams import divide_responses

__all__ = ["divide_responses"]
