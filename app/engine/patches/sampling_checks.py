"""Moved to `request_checks`."""

from .request_checks import allow_with_a_drafter, refuse_what_would_fail

__all__ = ["allow_with_a_drafter", "refuse_what_would_fail"]
