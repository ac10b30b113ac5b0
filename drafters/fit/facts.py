"""The one description of a deployment, from which `features.decide` works.

`model_facts` reads the checkpoints' configs, for `check` and for the engine alike. The engine reads
`EngineFacts` from vLLM's config, and `check`, which has no vLLM, predicts them from the options.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit import architecture
from drafters.fit.hybrid import DraftStates
from drafters.fit.pair import Lengths, Settings
from drafters.releases import Release

# vLLM sizes or chooses the attention kernels of these targets by K, as it does for MLA.
_KERNELS_FOLLOW_K = (
    *("deepseekv4", "minimaxm3", "step5", "hyv4", "inkling", "musespark", "mistrallarge4"),
    "qwen4exp",
)
# These block drafters can draft fewer tokens than vLLM's `num_speculative_tokens`. Most others
# size themselves by it, so one that is not listed is taken to do so.
_BLOCKS_AT_ANY_K = (
    *("DFlashDraftModel", "DFlashLagunaForCausalLM", "DFlashMuseGlimmerAssistantModel"),
    *("Qwen3DSparkModel", "Gemma4DSparkModel", "DSparkDraftModel", "DFlash2DraftModel"),
)
# These drafters size themselves by it too, although they draft no block.
_SIZED_BY_K = ("inkling", "musespark", "mistrallarge4")
# Only a family with recurrent layers has these words in its names, keys or layer types.
_RECURRENT = (
    *("mamba", "ssm_", "conv_l_cache", "bailing_hybrid"),
    *("linear_attention", "linear_attn", "linear_conv"),
)
_EXPERTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")


@dataclass(frozen=True)
class ModelFacts:
    has_experts: bool
    # Whether the target or the drafter has recurrent layers, such as Mamba or linear attention.
    recurrent: bool
    # Whether the target is a Qwen3.5 or a Qwen3-Next: see `Release.has_cpu_state_fault`.
    has_gated_delta_net: bool
    kernels_follow_k: bool
    drafter_sized_by_k: bool
    # Whether vLLM runs a separate MTP layer for each draft position.
    has_several_mtp_layers: bool
    # As in `Lengths`.
    multiple_of: int


class LoraBudget(NamedTuple):
    """With LoRA, vLLM starts only if one step has room for a whole draft of every request."""

    max_num_batched_tokens: int
    max_num_seqs: int

    @property
    def max_width(self) -> int:
        return max(1, self.max_num_batched_tokens // self.max_num_seqs - 1)

    @property
    def why(self) -> str:
        return (
            f"with LoRA, a draft of each of {self.max_num_seqs} requests (--max-num-seqs) must fit "
            f"in {self.max_num_batched_tokens} tokens (--max-num-batched-tokens)"
        )


@dataclass(frozen=True)
class EngineFacts:
    release: Release
    # vLLM's speculative config.
    options: Mapping[str, Any]
    cpu: bool
    v1_runner: bool
    async_scheduling: bool
    data_parallel: bool
    pipeline_parallel: bool
    custom_scheduler: bool
    replays_ssm: bool
    watermarked: bool
    # The most tokens that one request may have in a step, if that is known.
    token_budget: int | None
    lora: LoraBudget | None


@dataclass(frozen=True)
class Setup:
    method: Method
    settings: Settings
    # The K that vLLM's config is first built with.
    start_k: int
    # None if the fit check did not read the drafter's checkpoint.
    lengths: Lengths | None
    models: ModelFacts
    engine: EngineFacts
    # Whether the admin route, which can change a fixed K, is served.
    admin: bool = False
    # The defaults with which a first start failed: `auto`, `lookup` or `admin`.
    failed: Collection[str] = ()
    states: DraftStates = field(default_factory=DraftStates)

    @property
    def corrupts_state(self) -> bool:
        """Whether a step that verifies fewer than K tokens corrupts the target's state."""
        faulty = self.engine.cpu and self.engine.release.has_cpu_state_fault
        return faulty and self.models.has_gated_delta_net


def model_facts(method: Method, target: HfConfig, drafter: HfConfig) -> ModelFacts:
    """For a method with no checkpoint of its own, `drafter` is the target's config."""
    multiple_of = method.lengths(drafter).multiple_of
    sized_by_k = method.checkpoint != "never" and _is_one_of(drafter, _SIZED_BY_K)
    if method.drafts_a_block:
        sized_by_k |= architecture.resolved(drafter, method.vllm_name) not in _BLOCKS_AT_ANY_K
    # vLLM's `use_multi_module_mtp` reads this key, and no other count of MTP layers.
    nextn_layers = drafter.number("num_nextn_predict_layers") or 1
    block_types = [b.get("block_type") for b in target.items("block_configs") if type(b) is dict]
    return ModelFacts(
        has_experts=bool(target.get(*_EXPERTS)) or "moe" in block_types,
        recurrent=is_recurrent(target) or is_recurrent(drafter),
        has_gated_delta_net=_is_one_of(target, ("qwen35", "qwen3next")),
        kernels_follow_k=bool(target.get("kv_lora_rank")) or _is_one_of(target, _KERNELS_FOLLOW_K),
        drafter_sized_by_k=sized_by_k,
        has_several_mtp_layers=multiple_of > 1 and nextn_layers > 1,
        multiple_of=multiple_of,
    )


def is_recurrent(model: HfConfig) -> bool:
    layer_types = [str(kind) for kind in model.items("layer_types")]
    # A member of a hybrid family may have attention layers only, as granite-4.0-micro does.
    if layer_types and set(layer_types) <= {"attention", "full_attention"}:
        return False
    words = " ".join([model.marks, *layer_types]).lower()
    return any(word in words for word in _RECURRENT)


def has_own_attention(model: HfConfig) -> bool:
    """Whether vLLM picks the attention backend for this model, and not the platform's default."""
    latent_or_sparse = model.get("kv_lora_rank", "index_topk")
    return bool(latent_or_sparse) or _is_one_of(model, (*_KERNELS_FOLLOW_K, "gemma4"))


def _is_one_of(model: HfConfig, families: tuple[str, ...]) -> bool:
    """Each family is a part of a model's name, in lower case and without underscores."""
    return any(family in model.kind.replace("_", "") for family in families)
