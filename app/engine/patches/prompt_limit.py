"""Moved to `request_checks`."""

from .request_checks import limit_prompt_size

__all__ = ["limit_prompt_size"]
