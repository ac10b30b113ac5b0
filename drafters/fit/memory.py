"""An estimate of the memory that a drafter adds, summed over all GPUs."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.checkpoint.source import Unreadable
from drafters.fit import heads, hybrid, native
from drafters.fit.pair import Pair


@dataclass(frozen=True)
class Memory:
    weights_bytes: int = 0
    weights_from: str = "headers"
    cache_bytes_per_token: int = 0
    # The drafter's share of each token's KV cache, which comes out of the target's room.
    cache_share: float = 0
    # A hybrid target's states for the drafts: of one token, and of each request's widest draft.
    state_bytes_per_token: int = 0
    state_requests: int = 0
    state_bytes: int = 0

    def with_states(self, states: hybrid.DraftStates, max_width: int) -> "Memory":
        return replace(
            self,
            state_bytes_per_token=states.bytes_per_token,
            state_requests=states.requests if states.bytes_per_token else 0,
            state_bytes=states.bytes_at(max_width),
        )


def memory_of(pair: Pair, method: Method) -> Memory | None:
    drafter, engine, is_head = pair.drafter, pair.plan.engine, method.is_head
    inside_a_model = pair.built_in or (is_head and native.declared_layers(drafter))
    layers = (native.declared_layers(drafter) or 1) if inside_a_model else drafter.num_layers
    if not layers or not drafter.hidden_size:
        return None
    # vLLM runs the drafter in the target's dtype, and takes 16 bits unless told otherwise.
    size = 4 if engine.get("dtype") in ("float32", "float") else 2
    cache_dtype = pair.plan.options.get("kv_cache_dtype") or engine.get("kv_cache_dtype")
    cache_size = 1 if "8" in str(cache_dtype) else size
    cache = layers * _cache_values(drafter) * cache_size if method.has_cache else 0
    target_size = 1 if "8" in str(engine.get("kv_cache_dtype")) else size
    target_cache = hybrid.attention_layers(pair.target) * _cache_values(pair.target) * target_size
    share = round(cache / (cache + target_cache), 3) if cache else 0

    with contextlib.suppress(Unreadable):
        if inside_a_model:
            stored = drafter.weight_bytes(partial(native.is_mtp_tensor, drafter))
        else:
            stored = drafter.weight_bytes()
        stored_size = 4 if drafter.get("dtype", "torch_dtype") == "float32" else 2
        if stored:
            return Memory(stored * size // stored_size, "headers", cache, share)
    values = layers * layer_values(drafter) + _outer_values(pair, drafter.hidden_size, is_head)
    quantized = drafter.section("quantization_config")
    return Memory(values * (1 if quantized else size), "config", cache, share)


def _cache_values(checkpoint: HfConfig) -> int:
    """The KV cache's values for one token in one layer. MLA keeps one short vector."""
    if rank := checkpoint.number("kv_lora_rank"):
        return rank + (checkpoint.number("qk_rope_head_dim") or 0)
    count = checkpoint.number("num_key_value_heads", "num_attention_heads") or 1
    return 2 * count * checkpoint.head_size


def layer_values(checkpoint: HfConfig) -> int:
    queries = (checkpoint.number("num_attention_heads") or 1) * checkpoint.head_size
    experts = checkpoint.number("n_routed_experts", "num_experts", "num_local_experts")
    inner = checkpoint.number("intermediate_size") or 0
    if experts:
        inner = experts * (checkpoint.number("moe_intermediate_size") or inner)
    return (checkpoint.hidden_size or 0) * (2 * queries + _cache_values(checkpoint) + 3 * inner)


def _outer_values(pair: Pair, width: int, is_head: bool) -> int:
    """The weights outside the layers. A head shares the target's embeddings where it can."""
    drafter = pair.drafter
    tokens = drafter.number("vocab_size") or 0
    if not is_head:
        return tokens * width * (1 if drafter.get("tie_word_embeddings") else 2)
    target_width = pair.target.hidden_size or width
    own_tokens = drafter.number("draft_vocab_size") or (tokens if width != target_width else 0)
    inputs = len(heads.tapped_layers(drafter)) or (2 if pair.built_in else 3)
    return width * (inputs * target_width + own_tokens)
