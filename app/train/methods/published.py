"""Convert a drafter in its authors' own format to that of `speculators`."""

import json
from pathlib import Path
from typing import Any

from speculators import (
    DFlashSpeculatorConfig,
    DSparkDraftModel,
    DSparkSpeculatorConfig,
    SpeculatorsConfig,
    VerifierConfig,
)
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.convert.utils import load_checkpoint_weights
from speculators.models.dflash import DFlashDraftModel
from speculators.proposals.greedy import GreedyTokenProposalConfig

from drafters.checkpoint.checkpoint import Checkpoint, load_checkpoint
from drafters.checkpoint.source import Folder

from ...errors import UsageError
from ..job import Job

_DSPARK_KEYS = (
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
)
_NOT_OF_THE_LAYERS = ("architectures", "auto_map", "dflash_config", "block_size", *_DSPARK_KEYS)


def in_speculators_format(folder: Path, job: Job, scratch: Path) -> Path:
    checkpoint = load_checkpoint(Folder(str(folder)))
    if checkpoint.is_speculators:
        return folder
    if job.options.method == "eagle3":
        _convert_eagle3(checkpoint, folder, job, scratch)
    else:
        _convert_block_drafter(checkpoint, folder, job, scratch)
    return scratch


def _convert_eagle3(checkpoint: Checkpoint, folder: Path, job: Job, scratch: Path) -> None:
    Eagle3Converter().convert(
        folder,
        scratch,
        str(job.target),
        validate=False,
        norm_before_residual=bool(checkpoint.get("norm_before_residual")),
        eagle_aux_hidden_state_layer_ids=checkpoint.get("eagle_aux_hidden_state_layer_ids"),
    )
    # The converter reads only the keys that transformers 4 wrote for RoPE.
    if rope := checkpoint.get("rope_parameters"):
        config = json.loads((scratch / "config.json").read_text())
        config["transformer_layer_config"]["rope_parameters"] = rope
        (scratch / "config.json").write_text(json.dumps(config))


def _convert_block_drafter(checkpoint: Checkpoint, folder: Path, job: Job, scratch: Path) -> None:
    """`speculators` has no converter for DSpark, and that for DFlash drops a layer that it reads.

    Their tensors have its names already, so only the config changes.
    """
    dspark, block = job.options.method == "dspark", checkpoint.number("block_size") or 0
    layers = {k: v for k, v in checkpoint.config.items() if k not in _NOT_OF_THE_LAYERS}
    settings: dict[str, Any] = {
        "transformer_layer_config": layers,
        "draft_vocab_size": checkpoint.number("draft_vocab_size", "vocab_size"),
        "block_size": block,
        "mask_token_id": checkpoint.get("mask_token_id"),
        # The authors number a layer by its output.
        "aux_hidden_state_layer_ids": [one + 1 for one in checkpoint.items("target_layer_ids")],
        "speculators_config": SpeculatorsConfig(
            algorithm=job.options.method,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=block - (not dspark))],
            default_proposal_method="greedy",
            verifier=VerifierConfig.from_pretrained(str(job.target)),
        ),
    }
    if dspark:
        stated = {key: checkpoint.config[key] for key in _DSPARK_KEYS if key in checkpoint.config}
        model = DSparkDraftModel(DSparkSpeculatorConfig(**settings, **stated))
    else:
        model = DFlashDraftModel(DFlashSpeculatorConfig(**settings))
    missing, unexpected = model.load_state_dict(load_checkpoint_weights(folder), strict=False)
    own = [name for name in missing if name not in model._keys_to_ignore_on_load_missing]
    if odd := [*unexpected, *own]:
        raise UsageError(
            f"{job.options.start_from} is not a drafter that speculators can train ({odd[0]}). "
            "Leave out --from to train a new one."
        )
    model.save_pretrained(scratch)
