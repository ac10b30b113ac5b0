"""The target's hidden states, computed as they are needed and kept in a cache of a fixed size."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from speculators.utils.loading import load_model_layers
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from ...errors import UsageError
from .batches import Batch
from .job import Models

STORED = torch.bfloat16


def text_config(models: Models) -> PretrainedConfig:
    config = AutoConfig.from_pretrained(models.target, trust_remote_code=models.trust_remote_code)
    return config.get_text_config()


def output_head(models: Models) -> torch.Tensor:
    """The weight that turns the target's last hidden state into its logits."""
    weights = load_model_layers(["embed_tokens.weight", "lm_head.weight"], str(models.target))
    config = AutoConfig.from_pretrained(models.target, trust_remote_code=models.trust_remote_code)
    tied = any(getattr(one, "tie_word_embeddings", 0) for one in (config, config.get_text_config()))
    # A packed weight has another name.
    found = "embed_tokens.weight" in weights and (tied or "lm_head.weight" in weights)
    if not found or any(
        not w.is_floating_point() or w.element_size() < 2 for w in weights.values()
    ):
        raise UsageError(
            f"The embedding or the output head of {models.target_name} is quantized, or has a name "
            "that the trainer does not know. Use a checkpoint that quantizes only the layers."
        )
    return weights.get("lm_head.weight", weights["embed_tokens.weight"])


def target_bytes(models: Models, device: torch.device) -> int:
    """This also checks, without loading weights, that transformers can run the target."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            text_config(models), trust_remote_code=models.trust_remote_code
        )
    _decoder_of(model)
    if device.type == "cpu":
        return int(model.num_parameters()) * 4
    stored = sum(file.stat().st_size for file in models.target.glob("*.safetensors"))
    return stored or int(model.num_parameters()) * 2


class Target:
    def __init__(
        self, models: Models, layers: Sequence[int], device: torch.device, spread: bool
    ) -> None:
        """As in vLLM, `layers` are the layers whose inputs the drafter reads."""
        model = AutoModelForCausalLM.from_pretrained(
            models.target,
            # Most CPUs emulate bfloat16.
            dtype=torch.float32 if device.type == "cpu" else "auto",
            device_map="auto" if spread else device,
            trust_remote_code=models.trust_remote_code,
        )
        self._decoder, self._layers, self._device = _decoder_of(model), layers, device
        self._inputs: dict[int, torch.Tensor] = {}
        readers = [*self._decoder.layers, self._decoder.norm]
        for layer in layers:
            readers[layer].register_forward_pre_hook(self._keeper(layer), with_kwargs=True)

    def hidden_states(self, batch: Batch) -> torch.Tensor:
        """For each token: the layers' inputs side by side, and then what the output head reads."""
        with torch.no_grad():
            last = self._decoder(input_ids=batch.padded(), use_cache=False).last_hidden_state
        parts = [*(self._inputs[layer] for layer in self._layers), last]
        states = torch.cat([part.to(self._device, STORED) for part in parts], dim=-1)
        self._inputs.clear()
        return torch.cat([row[:length] for row, length in zip(states, batch.lengths, strict=True)])

    def _keeper(self, layer: int) -> Callable[..., None]:
        def keep(_: object, args: Sequence[torch.Tensor], kwargs: dict[str, torch.Tensor]) -> None:
            self._inputs[layer] = args[0] if args else kwargs["hidden_states"]

        return keep


class HiddenStateCache:
    """It keeps the first batches that fit. An epoch reads them all, so eviction gains nothing."""

    def __init__(self, target: Target, folder: Path, max_bytes: int, processes: int) -> None:
        folder.mkdir(exist_ok=True)
        self._target, self._folder = target, folder
        self._room = (max_bytes - sum(file.stat().st_size for file in folder.iterdir())) / processes

    def get(self, name: str, batch: Batch) -> torch.Tensor:
        path = self._folder / f"{name}.pt"
        if path.exists():
            return torch.load(path, map_location=batch.device)
        states = self._target.hidden_states(batch)
        if states.nbytes <= self._room:
            self._room -= states.nbytes
            save(states, path)
        return states


def save(value: object, path: Path) -> None:
    """Replace the file atomically, since a rank may be killed, and two may write the same file."""
    partial = path.with_suffix(f".{torch.distributed.get_node_local_rank(0)}.partial")
    with partial.open("wb") as file:  # Given a path, torch hides the cause of a failed write.
        torch.save(value, file)
    partial.replace(path)


def _decoder_of(model: torch.nn.Module) -> torch.nn.Module:
    decoder = model.get_decoder()
    if not (hasattr(decoder, "layers") and hasattr(decoder, "norm")):
        raise UsageError(
            f"The trainer cannot find the layers of a {type(model).__name__}. "
            "Use --method draft-model, which does not read them."
        )
    return decoder
