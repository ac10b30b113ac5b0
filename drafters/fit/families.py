"""Families of models that vLLM treats apart, by the names in their configs."""

from drafters.checkpoint.checkpoint import Checkpoint

# vLLM gives these targets attention kernels that are sized or chosen by K, as it does with MLA.
KERNELS_FOLLOW_K = (
    *("deepseekv4", "minimaxm3", "step5", "hyv4", "inkling", "musespark", "mistrallarge4"),
    "qwen4exp",
)
# Parts of the keys and layer types that only a model with recurrent layers has.
_RECURRENT = ("mamba", "linear_attention", "linear_attn", "linear_conv", "conv_l_cache", "ssm_")


def is_one_of(kind: str, names: tuple[str, ...]) -> bool:
    """`names` are parts of a model's name, in lower case and without `_`."""
    plain = kind.lower().replace("_", "")
    return any(name in plain for name in names)


def is_recurrent(model: Checkpoint) -> bool:
    layers = " ".join([model.marks, *map(str, model.items("layer_types"))]).lower()
    return any(word in layers for word in _RECURRENT)


def has_own_attention(model: Checkpoint) -> bool:
    """Whether vLLM chooses its attention backend by the model, and not by the platform's order."""
    latent_or_sparse = model.get("kv_lora_rank", "index_topk")
    return bool(latent_or_sparse) or is_one_of(model.kind, (*KERNELS_FOLLOW_K, "gemma4"))
