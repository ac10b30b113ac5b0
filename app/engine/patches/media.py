"""Moved to `request_checks`."""

from .request_checks import restrict_media

__all__ = ["restrict_media"]
