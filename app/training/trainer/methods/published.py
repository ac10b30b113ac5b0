"""Load a trained head, in the format of `speculators` or in its authors' own.

The authors' tensors have the names that `speculators` uses, so only a config is converted. Its own
converters lack DSpark, drop a layer that some DFlash drafters read, and miss EAGLE-3's RoPE
settings as transformers 5 writes them.
"""

from pathlib import Path
from typing import Any

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig, VerifierConfig
from speculators.models.utils import resolve_target_layer_ids
from transformers.modeling_utils import load_state_dict

from drafters.checkpoint.checkpoint import Checkpoint, load_checkpoint
from drafters.checkpoint.source import Folder

from ....errors import UsageError
from ..job import Models

_COMMON_KEYS = ("draft_vocab_size",)
_BLOCK_KEYS = (*_COMMON_KEYS, "block_size", "mask_token_id", "sample_from_anchor")
# The keys of the authors' configs that describe the method, and not its transformer layers.
_OWN_KEYS = {
    "eagle3": (
        *_COMMON_KEYS,
        "eagle_aux_hidden_state_layer_ids",
        "norm_before_residual",
        "norm_before_fc",
        "fc_norm",
        "norm_output",
    ),
    "dflash": _BLOCK_KEYS,
    "dspark": (
        *_BLOCK_KEYS,
        "markov_rank",
        "markov_head_type",
        "enable_confidence_head",
        "confidence_head_with_markov",
    ),
}
_OTHER_KEYS = ("architectures", "auto_map", "dflash_config", "eagle_config")
_FROM_THE_TARGET = ("embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm")


def load_head(folder: Path, models: Models) -> torch.nn.Module:
    checkpoint, method = load_checkpoint(Folder(str(folder))), models.method
    settings = checkpoint.config if checkpoint.is_speculators else _converted(checkpoint, method)
    config = SpeculatorModelConfig.from_dict(settings)
    # The checkpoint names the model that it was made for, and ours may be a fine-tune of that.
    config.speculators_config.verifier = VerifierConfig.from_pretrained(str(models.target))
    config.transformer_layer_config._attn_implementation = "sdpa"
    if method == "eagle3":
        config.eagle_aux_hidden_state_layer_ids = resolve_target_layer_ids(
            config.eagle_aux_hidden_state_layer_ids, str(models.target), models.trust_remote_code
        )
    model = SpeculatorModel.registry[method](config)

    files = [*folder.glob("*.safetensors")] or folder.glob("pytorch_model*.bin")
    weights = {
        name.replace("midlayer.", "layers.0."): tensor
        for file in files
        for name, tensor in load_state_dict(str(file)).items()
    }
    weights.pop("t2d", None)  # vLLM reads only d2t, so some checkpoints leave this out.
    if (d2t := weights.pop("d2t", None)) is not None and model.use_draft_vocab:
        weights["d2t"] = d2t
        weights["t2d"] = model.t2d.index_fill(0, d2t + torch.arange(len(d2t)), True)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if odd := [*unexpected, *(name for name in missing if not name.startswith(_FROM_THE_TARGET))]:
        raise UsageError(
            f"{models.start_name} is not a drafter that speculators can train (tensor {odd[0]}). "
            "Leave out --from to train a new one."
        )
    model.load_verifier_weights()
    return model


def _converted(checkpoint: Checkpoint, method: str) -> dict[str, Any]:
    own, not_layers = _OWN_KEYS[method], (*_OWN_KEYS[method], *_OTHER_KEYS)
    settings = {"draft_vocab_size": checkpoint.get("vocab_size")}
    settings |= {key: value for key in own if (value := checkpoint.get(key)) is not None}
    tokens = 3
    if method != "eagle3":
        # The authors number a layer by its output.
        layers = [layer + 1 for layer in checkpoint.items("target_layer_ids")]
        settings["aux_hidden_state_layer_ids"] = layers
        from_anchor = settings.get("sample_from_anchor", method == "dspark")
        tokens = settings["block_size"] - (not from_anchor)
    return settings | {
        "speculators_model_type": method,
        "transformer_layer_config": {
            key: value for key, value in checkpoint.config.items() if key not in not_layers
        },
        "speculators_config": {
            "algorithm": method,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": tokens}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": None, "architectures": []},
        },
    }
