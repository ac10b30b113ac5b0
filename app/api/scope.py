"""What the middleware reads from a request's scope."""

from starlette.types import Scope

from ..request_context import RequestContext

# They answer at any time, and by default with no key.
PROBES = frozenset({"/health", "/ready", "/metrics"})
ADMIN = "/admin/speculation"
EXCHANGE = "draftgate.ctx"


def route_path(scope: Scope) -> str:
    """The path as the router sees it. A proxy may or may not have taken `--root-path` off."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def exchange_of(scope: Scope) -> RequestContext:
    ctx: RequestContext = scope[EXCHANGE]
    return ctx
