"""Moved to `teams`."""

from .teams import divide_caches

__all__ = ["divide_caches"]
