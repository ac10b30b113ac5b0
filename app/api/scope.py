"""What the middleware reads from a request's scope."""

from starlette.types import Scope

from ..request_context import RequestContext

# These routes answer in every phase, and by default need no key.
PROBES = frozenset({"/health", "/ready", "/metrics"})
ADMIN = "/admin/speculation"
CONTEXT_KEY = "draftgate.ctx"


def route_path(scope: Scope) -> str:
    """The path without `--root-path`, whether or not a proxy has already stripped it."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def context_of(scope: Scope) -> RequestContext:
    ctx: RequestContext = scope[CONTEXT_KEY]
    return ctx
