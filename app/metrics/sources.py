"""Moved to `counts`."""

from .counts import Sources

__all__ = ["Sources"]
