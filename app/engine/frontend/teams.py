"""Moved to `request_context`."""

from ...request_context import team_of, within

__all__ = ["team_of", "within"]
