"""Put a request's prediction and scope in its sampling parameters. No client may do that itself."""

import copy
import hashlib
import secrets
from typing import Any

from ...engine.frontend.teams import team_of
from ...request_context import RequestContext
from .. import messages as wire

# Scopes are keyed hashes, so that no client can search for a cache_salt with another team's scope.
_SECRET = secrets.token_bytes(32)
_OURS = frozenset({wire.PREDICTION, wire.SCOPE, wire.SUFFIX_SCOPE})
_LEAD_IN = 7


def with_lookup_args(
    params: Any,
    prompt: Any,
    adapter: Any,
    ctx: RequestContext | None,
    lookup: wire.LookupSettings | None,
    suffix: bool = False,
) -> Any:
    """Returns a copy if anything changes, because several prompts may share `params`."""
    ours: dict[str, Any] = {}
    if lookup is not None and ctx is not None:
        # Beam search asks for one token at a time, and then nothing is drafted.
        if ctx.prediction and params.max_tokens != 1:
            ours[wire.PREDICTION] = _end_of(prompt) + ctx.prediction
        if lookup.shared:
            ours[wire.SCOPE] = _scope(ctx, prompt, adapter)
    if suffix and ctx is not None:
        ours[wire.SUFFIX_SCOPE] = _scope(ctx, prompt, adapter)
    given = wire.extra_args(params)
    if not ours and _OURS.isdisjoint(given):
        return params
    params = copy.copy(params)
    params.extra_args = {k: v for k, v in given.items() if k not in _OURS} | ours or None
    return params


def _end_of(prompt: Any) -> list[int]:
    """These tokens go before the prediction, so an answer that begins as predicted matches."""
    tokens = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None
    return list(tokens[-_LEAD_IN:]) if tokens else []


def _scope(ctx: RequestContext, prompt: Any, adapter: Any) -> int:
    # vLLM does not carry the body's salt into every prompt that it makes from a request.
    salt = (prompt.get("cache_salt") if isinstance(prompt, dict) else None) or ctx.cache_salt
    lora = adapter and (adapter.lora_name, adapter.lora_int_id, adapter.lora_path)
    parts = ascii((team_of(ctx), salt or None, lora)).encode()
    return 1 + int.from_bytes(hashlib.blake2b(parts, key=_SECRET, digest_size=8).digest()) % 2**62
