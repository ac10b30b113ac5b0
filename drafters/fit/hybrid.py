"""A hybrid model's layers: those with a KV cache, and the state that each of the others keeps.

To be able to take a draft back, vLLM keeps that state once more for each draft token of each
request. It sets that aside for max K, whatever a step's K is.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.pair import is_on, whole_number

# This stands in for vLLM's default --max-num-seqs, which such a model has no memory for.
ASSUMED_REQUESTS = 64
# `auto` keeps the drafts' states within this on each GPU, but never lowers max K below 3 for that.
_BUDGET_BYTES, _LOWEST_MAX_K = 24 << 30, 3


class DraftStates(NamedTuple):
    # For one draft token of one request, summed over all GPUs. It is 0 for other models.
    bytes_per_token: int = 0
    requests: int = ASSUMED_REQUESTS
    gpus: int = 1

    def bytes_at(self, k: int) -> int:
        return self.bytes_per_token * self.requests * k

    def max_k(self, usual: int) -> int:
        fitting = _BUDGET_BYTES * self.gpus // self.bytes_at(1) if self.bytes_per_token else usual
        return min(usual, max(fitting, _LOWEST_MAX_K))


def draft_states(target: HfConfig, engine: Mapping[str, Any]) -> DraftStates:
    """`engine` has vLLM's options, as the deployment gives them."""
    if is_on(engine.get("use_replayssm")):  # vLLM then computes a state again, and keeps no copy.
        return DraftStates()
    asked = (engine.get(name) for name in ("mamba_ssm_cache_dtype", "mamba_cache_dtype"))
    own = target.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") or engine.get("dtype")
    dtype = next((one for one in asked if one not in (None, "auto")), own)
    size = 4 if dtype in ("float32", "float") or target.get("linear_attn_config") else 2
    return DraftStates(
        _layers(target)[1] * _state_values(target) * size,
        whole_number(engine.get("max_num_seqs")) or ASSUMED_REQUESTS,
        whole_number(engine.get("tensor_parallel_size")) or 1,
    )


def attention_layers(model: HfConfig) -> int:
    return _layers(model)[0]


def _layers(model: HfConfig) -> tuple[int, int]:
    """How many layers have a KV cache, and how many a state. Each family has keys of its own."""
    total = model.num_layers or 0
    if isinstance(pattern := model.get("hybrid_override_pattern"), str):
        return pattern.count("*"), pattern.count("M")
    if kinds := [str(kind) for kind in model.items("layer_types", "layers_block_type")]:
        cached = sum(
            kind == "hybrid" or ("attention" in kind and "linear" not in kind) for kind in kinds
        )
        states = sum(kind == "hybrid" or "mamba" in kind or "linear" in kind for kind in kinds)
        return (cached, states) if cached or states else (total, 0)
    if period := model.number("full_attention_interval", "attn_layer_period"):
        return total // period, total - total // period
    if isinstance(linear := model.section("linear_attn_config").get("kda_layers"), list):
        return total - len(linear), len(linear)
    if indices := model.items("attn_layer_indices"):
        return len(indices), total - len(indices)
    return total, total  # As in Falcon-H1, whose layers have both. Others have no state's size.


def _state_values(model: HfConfig) -> int:
    """The values of one layer's state, without the short window of its convolution."""
    if heads := model.number("linear_num_value_heads"):  # Gated DeltaNet
        keys, values = (model.number(f"linear_{part}_head_dim") or 0 for part in ("key", "value"))
        return heads * keys * values
    linear = HfConfig(model.section("linear_attn_config"))
    if heads := linear.number("num_heads"):  # Kimi Delta Attention
        return heads * (linear.number("head_dim") or 0) ** 2
    width = (model.number("mamba_expand", "expand") or 0) * (model.hidden_size or 0)
    if heads := model.number("mamba_num_heads", "mamba_n_heads"):
        width = heads * (model.number("mamba_head_dim", "mamba_d_head") or 0) or width
    return width * (model.number("ssm_state_size", "mamba_d_state", "state_size") or 0)
