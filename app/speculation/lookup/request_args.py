"""Put what our workers need of a request in its sampling parameters. No client may do that."""

import copy
import hashlib
import secrets
from typing import TYPE_CHECKING, Any, NamedTuple

from ...request_context import RequestContext, team_of
from ..settings import LookupSettings
from .messages import REQUEST_ARGS, RequestArgs

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

# Scopes are keyed hashes, so that no client can search for a cache_salt with another team's scope.
_SECRET = secrets.token_bytes(32)
_LEAD_IN = 7


class Capture(NamedTuple):
    """What `--learn` or a recent swap wants of a request."""

    # As `RequestArgs.capture_team`.
    team: int
    # A token from the prefix cache has no hidden states, and may have an older drafter's KV.
    recomputes_prompt: bool


def with_request_args(
    params: "SamplingParams",
    prompt: Any,
    adapter: "LoRARequest | None",
    ctx: RequestContext | None,
    lookup: LookupSettings | None,
    suffix: bool = False,
    capture: Capture | None = None,
) -> "SamplingParams":
    """Returns a copy if anything changes, because several prompts may share `params`."""
    prediction, is_hinted, scope = [], False, 0
    # Beam search asks for one token at a time, and then nothing is drafted.
    if ctx is not None and lookup is not None and params.max_tokens != 1:
        if ctx.prediction:
            prediction = _end_of(prompt) + ctx.prediction
        elif ctx.hints:
            prediction, is_hinted = ctx.hints, True
    if ctx is not None and (suffix or (lookup is not None and lookup.shared)):
        scope = _scope(ctx, prompt, adapter)
    extra_args = dict(params.extra_args or {})
    if prediction or scope or capture:
        team = capture.team if capture else 0
        extra_args[REQUEST_ARGS] = RequestArgs(prediction, scope, team, is_hinted)
    elif REQUEST_ARGS in extra_args:
        del extra_args[REQUEST_ARGS]
    else:
        return params
    params = copy.copy(params)
    params.extra_args = extra_args or None
    if capture and capture.recomputes_prompt:
        params.skip_reading_prefix_cache = True
    return params


def _end_of(prompt: Any) -> list[int]:
    """These tokens go before the prediction, so an answer that begins as predicted matches."""
    tokens = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None
    return list(tokens[-_LEAD_IN:]) if tokens else []


def _scope(ctx: RequestContext, prompt: Any, adapter: "LoRARequest | None") -> int:
    # vLLM does not carry the body's salt into every prompt that it makes from a request.
    salt = (prompt.get("cache_salt") if isinstance(prompt, dict) else None) or ctx.cache_salt
    lora = adapter and (adapter.lora_name, adapter.lora_int_id, adapter.lora_path)
    parts = ascii((team_of(ctx), salt or None, lora)).encode()
    return 1 + int.from_bytes(hashlib.blake2b(parts, key=_SECRET, digest_size=8).digest()) % 2**62
