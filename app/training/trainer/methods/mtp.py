"""The target's own MTP layer. The result holds only that layer, so the target stays as it is."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from speculators import MTPDraftModel
from speculators.cli.stitch import stitch
from speculators.convert.mtp import MTPConverter

from ....errors import UsageError
from ..batches import Batch
from ..examples import Example
from ..job import Models
from . import activation_bytes
from .heads import Head

_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# vLLM's MTP models load these beside their own weights, and then share the target's.
_SHARED = ("embed_tokens.weight", "lm_head.weight")


class MtpHead(Head):
    def __init__(self, models: Models, examples: Iterable[Example] | None) -> None:
        super().__init__(models, examples)
        self.target_layers = []

    def shape(self) -> dict[str, object]:
        return {"num_speculative_steps": self.positions}

    def build(self, examples: Iterable[Example] | None) -> torch.nn.Module:
        if self._target.model_type not in _FAMILIES:
            raise UsageError(
                "speculators trains the MTP layers of Qwen3-Next and Qwen3.5 only, and this is "
                f"a {self._target.model_type} model. Use --method eagle3."
            )
        model = MTPDraftModel.from_training_args(self._target, **self._settings)
        source = self._models.start_from or self._models.target
        weights = MTPConverter().convert_to_state_dict(source)
        missing, unexpected = model.load_state_dict(weights, strict=False)
        if odd := [*unexpected, *(name for name in missing if name.startswith("mtp_layers."))]:
            raise UsageError(
                f"speculators cannot train this MTP layer, because of its tensor {odd[0]}. "
                "Use an unquantized checkpoint, or --method eagle3."
            )
        return model

    def inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        inputs = super().inputs(batch)
        return inputs | {"hidden_states": inputs["verifier_last_hidden_states"]}

    def evaluate(self, batch: Batch) -> tuple[float, torch.Tensor]:
        logits, loss, _ = self.model(**self.inputs(batch), **self.arguments)
        # A row of the model belongs to a hidden state, which is one before the last known token.
        return float(loss), torch.cat([step.argmax(-1) for step in logits]).T.roll(1, dims=0)

    def export(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            trained, original = Path(scratch, "trained"), Path(scratch, "original")
            super().export(trained)
            original.mkdir()
            shutil.copyfile(self._models.target / "config.json", original / "config.json")
            save_file(self._original_weights(), original / "model.safetensors", {"format": "pt"})
            stitch(trained, original, folder)

    def activation_bytes(self, tokens: int) -> int:
        return activation_bytes(self._target, tokens * self.positions, self._target.vocab_size, 1)

    def _original_weights(self) -> dict[str, torch.Tensor]:
        weights: dict[str, torch.Tensor] = {}
        for path in self._models.target.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                names = file.keys()
                weights |= {name: file.get_tensor(name) for name in names if name.endswith(_SHARED)}
        return weights
