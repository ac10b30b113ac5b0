"""What the middleware reads from a request's scope, and from the start of its response."""

from starlette.types import Message, Scope

from ..request_context import RequestContext

# These routes answer in every phase, and by default need no key.
PROBES = frozenset({"/health", "/ready", "/metrics"})
ADMIN = "/admin/speculation"
ADAPTERS = frozenset({"/v1/load_lora_adapter", "/v1/unload_lora_adapter"})
# The routes that generate, and the fields that may hold several prompts.
PROMPT_FIELDS = {
    "/v1/completions": ("prompt", "prompt_embeds"),
    "/v1/chat/completions": (),
    "/v1/chat/completions/batch": ("messages",),
    "/v1/responses": (),
    "/v1/messages": (),
}
CONTEXT_KEY = "draftgate.ctx"
# The caller's `Key`, and its `Share` if the key has limits.
API_KEY = "draftgate.key"
SHARE_KEY = "draftgate.share"


def route_path(scope: Scope) -> str:
    """The path without `--root-path`, whether or not a proxy has already stripped it."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def takes_a_slot(scope: Scope) -> bool:
    """An operator needs the admin route most when the queue is full."""
    return scope["method"] not in ("GET", "HEAD") and route_path(scope) != ADMIN


def is_stream(start: Message) -> bool:
    kinds = (value for name, value in start["headers"] if name == b"content-type")
    return next(kinds, b"").startswith(b"text/event-stream")


def context_of(scope: Scope) -> RequestContext:
    ctx: RequestContext = scope[CONTEXT_KEY]
    return ctx
