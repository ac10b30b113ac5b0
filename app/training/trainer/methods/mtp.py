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
from ..job import MTP_FAMILIES, Models
from ..sizes import activation_bytes
from . import distillation_loss
from .heads import Head

# vLLM's MTP models load these beside their own weights, and then share the target's.
_SHARED = ("embed_tokens.weight", "lm_head.weight")


class MtpHead(Head):
    def __init__(self, models: Models, examples: Iterable[Example] | None) -> None:
        super().__init__(models, examples)
        self.target_layers = []

    def shape(self) -> dict[str, object]:
        return {"num_speculative_steps": self.positions}

    def build(self, examples: Iterable[Example] | None) -> torch.nn.Module:
        if self._target.model_type not in MTP_FAMILIES:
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

    def loss(self, batch: Batch) -> torch.Tensor:
        return self._forward(batch)[0]

    def evaluate(self, batch: Batch) -> tuple[float, torch.Tensor]:
        loss, logits = self._forward(batch)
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
        rows, vocabulary = tokens * self.positions, 2 * self._target.vocab_size
        return activation_bytes(self._target.to_dict(), rows, vocabulary, layers=1)

    def _forward(self, batch: Batch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The loss of `speculators` is on the target's tokens. This is on its distribution."""
        inputs = self.inputs(batch)
        logits, _, _ = self.model(**inputs, **self.arguments)
        in_answer = inputs["loss_mask"][0]
        with torch.no_grad():
            target_logits = self.model.lm_head(inputs["hidden_states"][0])
        losses = []
        for step, (ours, weight) in enumerate(
            zip(logits, self.arguments["step_weights"], strict=True)
        ):
            # At this step, row t predicts token t + step + 2. The target did so a row earlier.
            rows = in_answer[step + 2 :][: ours.shape[1]].nonzero()[:, 0]
            losses.append(weight * distillation_loss(ours[0, rows], target_logits[rows + step + 1]))
        return torch.stack(losses).sum(), logits

    def _original_weights(self) -> dict[str, torch.Tensor]:
        weights: dict[str, torch.Tensor] = {}
        for path in self._models.target.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                names = file.keys()
                weights |= {name: file.get_tensor(name) for name in names if name.endswith(_SHARED)}
        return weights
