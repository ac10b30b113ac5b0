"""Rules for the MTP layers inside a target's own checkpoint."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from drafters.checkpoint.checkpoint import Checkpoint, HfConfig
from drafters.checkpoint.source import Unreadable, read_json
from drafters.fit.pair import Findings, Pair

# These families may have MTP layers that their config does not declare.
_UNDECLARED = ("qwen3_next", "longcat", "mimo_v2", "mimov2", "step3p", "minimax_m3", "nemotron_h")
_EXCLUDE_LISTS = re.compile("ignore|exclude|not_convert|skip|dynamic")
_QUANTIZED = re.compile("scale|qweight|packed|absmax")


def declared_layers(checkpoint: HfConfig) -> int | None:
    return checkpoint.number("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")


def may_have_mtp(checkpoint: HfConfig) -> bool:
    return any(mark in checkpoint.marks for mark in ("mtp", "nextn", *_UNDECLARED))


def is_mtp_tensor(checkpoint: Checkpoint, name: str) -> bool:
    """Some families mark these by name. DeepSeek numbers them after the target's last layer."""
    if re.search("mtp|nextn|eh_proj", name):
        return True
    layer = re.fullmatch(r"(?:model\.|language_model\.)*layers\.(\d+)\..*", name)
    return bool(layer and checkpoint.num_layers and int(layer[1]) >= checkpoint.num_layers)


def _mtp_tensors(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.tensor_files if is_mtp_tensor(checkpoint, name)]


def mtp_layers(pair: Pair) -> Findings:
    checkpoint, count = pair.drafter, declared_layers(pair.drafter)
    if count:
        yield "ok", f"The config declares {count} MTP layer{'s' * (count > 1)}."
        return
    if count is None and may_have_mtp(checkpoint):
        yield "not checked", "The config does not say how many MTP layers there are."
        return
    with contextlib.suppress(Unreadable):
        if _mtp_tensors(checkpoint):
            yield "warning", "The weights have MTP layers, but the config declares none."
            return
    hint = f"Choose another method; `draftgate presets {pair.target}` lists those known to fit."
    if "gemma4" in checkpoint.kind:
        hint = "Gemma 4 drafts with a separate assistant model; name it with --spec-model."
    yield "error", f"{checkpoint} has no MTP layers. {hint}"


def mtp_weights(pair: Pair) -> Findings:
    checkpoint = pair.drafter
    if not declared_layers(checkpoint) or not pair.built_in:
        return
    if tensors := _mtp_tensors(checkpoint):
        yield "ok", f"The weights have {len(tensors)} MTP tensors."
    elif apart := [name for name in checkpoint.source.names() if "mtp" in name.lower()]:
        yield (
            "warning",
            f"The weight index lists no MTP tensors. If they are in {apart[0]}, add them.",
        )
    else:
        cause = f"The config of {checkpoint} declares MTP layers, but its weights have none."
        yield "error", f"{cause} An export often drops them; copy them from the original model."


def mtp_quantization(pair: Pair) -> Findings:
    checkpoint = pair.drafter
    quantization = checkpoint.section("quantization_config")
    if not quantization or not declared_layers(checkpoint):
        return
    tensors = _mtp_tensors(checkpoint)
    if not tensors or any(_QUANTIZED.search(name) for name in tensors):
        return
    excluded = _excluded([quantization, read_json(checkpoint.source, "hf_quant_config.json")])
    # The checkpoint's patterns are untrusted, so they are searched as text and never run.
    named = rf"mtp|nextn|layers\W+{checkpoint.num_layers}\b"
    if not any(re.search(named, pattern) for pattern in excluded):
        cause = (
            "The MTP layers are not quantized, and the quantization config does not exclude them."
        )
        yield "warning", f"{cause} vLLM may crash or accept nothing; add them to its exclude list."


def _excluded(node: Any, inside: bool = False) -> Iterator[str]:
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from _excluded(key, inside)
            yield from _excluded(value, inside or bool(_EXCLUDE_LISTS.search(key)))
    elif isinstance(node, list):
        for item in node:
            yield from _excluded(item, inside)
    elif inside and isinstance(node, str):
        yield node
