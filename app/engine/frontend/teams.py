"""Whose a request is. A team is the keys of one name, or one key that has no name."""

import hashlib
from typing import Any

from ... import request_context
from ...keys.file import UNNAMED
from ...request_context import RequestContext

Team = str | bytes | None


def team_of(ctx: RequestContext | None) -> Team:
    """None on a gateway with no keys, and for the gateway's own requests."""
    if ctx is None:
        return None
    return ctx.key_digest if ctx.key_name == UNNAMED else ctx.key_name


def current_team() -> Team:
    return team_of(request_context.current.get())


def within(team: Team, name: Any) -> str:
    """The team's own form of a name that a caller chose. No caller can make another team's.

    It is the same on every replica, so those that share a KV store still find each other's blocks.
    """
    return hashlib.sha256(ascii((team, name)).encode()).hexdigest()
