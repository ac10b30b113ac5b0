"""Read a drafter's checkpoint, hash it, and say whether it can replace another in place."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

import drafters
from drafters.checkpoint.checkpoint import Checkpoint, load_checkpoint
from drafters.checkpoint.source import Broken, Folder, Unreadable
from drafters.fit.heads import tapped_layers
from drafters.fit.native import is_mtp_tensor

from ..errors import DraftgateError

# A checkpoint may leave these out where they are the target's. Only a worker knows if they are.
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_UNUSED_BY_VLLM = ("t2d", "verifier_")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_NUMBERS = ("num_attention_heads", "num_key_value_heads", "block_size", "mask_token_id")


@dataclass(frozen=True)
class Fingerprint:
    """What is remembered of a checkpoint, whose files may change after they were loaded."""

    # As the user gave it.
    name: str
    folder: Path
    hash: str
    # Each tensor's shape, and its type if it is quantized.
    layout: Mapping[str, str]
    # The settings that vLLM built the drafter from. None stands for one that is not given.
    settings: Mapping[str, object]

    def differences(self, running: "Fingerprint") -> Iterator[str]:
        """Why it cannot take the place of `running`, as clauses that follow "because"."""
        for key, value in self.settings.items():
            if None not in (value, other := running.settings[key]) and value != other:
                yield f"its {key} is {value}, and the running drafter's is {other}"
        for name, other in running.layout.items():
            if name in self.layout and self.layout[name] != other:
                yield f"its tensor {name} is {self.layout[name]}, and the running one is {other}"
        ours, theirs = (
            {name for name in one.layout if not name.endswith((EMBEDDING, HEAD))}
            for one in (self, running)
        )
        yield from (f"it lacks the tensor {name}" for name in sorted(theirs - ours))
        yield from (f"the running drafter has no tensor {name}" for name in sorted(ours - theirs))


def fingerprint(name: str, folder: Path, method: str, target_layers: int) -> Fingerprint:
    """This reads every byte of the drafter, so the workers then find it in the page cache."""
    try:
        checkpoint = load_checkpoint(Folder(str(folder)))
        tensors = read_tensors(checkpoint, method)
    except (Broken, Unreadable) as error:
        raise DraftgateError(str(error)) from error
    settings = _settings(checkpoint, method, target_layers)
    digest, layout = hashlib.sha256(), {}
    for key, tensor in sorted(tensors.items()):
        if tensor.dtype in _FLOATS and tensor.numel() and not _is_finite(tensor):
            raise DraftgateError(
                f"The tensor {key} of {name} has a NaN or an infinite value. Train it again."
            )
        digest.update(key.encode())
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy())
        # The authors of EAGLE-3 and `speculators` name the same tensors differently.
        key = key.removeprefix("model.").replace("midlayer.", "layers.0.")
        maps_nothing = key == "d2t" and len(tensor) == checkpoint.get("vocab_size")
        if not (key.startswith(_UNUSED_BY_VLLM) or maps_nothing):
            quantized = tensor.dtype not in _FLOATS and key != "d2t"
            layout[key] = f"{list(tensor.shape)}" + f" of {tensor.dtype}" * quantized
    return Fingerprint(name, folder, digest.hexdigest()[:12], layout, settings)


def read_tensors(checkpoint: Checkpoint, method: str) -> dict[str, torch.Tensor]:
    """The tensors are mapped, not copied. Of a whole model with MTP layers, only those are read."""

    def wanted(name: str) -> bool:
        return (
            method != "mtp" or name.endswith((EMBEDDING, HEAD)) or is_mtp_tensor(checkpoint, name)
        )

    folder = Path(checkpoint.source.name)
    tensors: dict[str, torch.Tensor] = {}
    if any(folder.glob("*.safetensors")):
        files = {folder / file for name, file in checkpoint.tensor_files.items() if wanted(name)}
    elif not (files := set(folder.glob("pytorch_model*.bin"))):
        raise Broken(f"{folder} has no weights. Name a folder that has a safetensors file.")
    for path in sorted(files):
        try:
            if path.suffix == ".bin":
                loaded = torch.load(path, "cpu", weights_only=True, mmap=True)
                tensors |= {name: tensor.detach() for name, tensor in loaded.items()}
                continue
            with safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
        except Exception as error:  # Each format has errors of its own.
            raise Broken(f"{path} is missing, cut off or damaged. Copy it again.") from error
    return tensors


def _is_finite(tensor: torch.Tensor) -> bool:
    return all(end.isfinite() for end in tensor.aminmax())


def _settings(checkpoint: Checkpoint, method: str, target_layers: int) -> dict[str, object]:
    """The same values for a drafter in its authors' format and in that of `speculators`."""
    recognised = drafters.recognise(checkpoint)
    layers = tapped_layers(checkpoint)
    if not layers and method == "eagle3":
        layers = [2, target_layers // 2, target_layers - 3]
    rope = checkpoint.section("rope_parameters").get("rope_theta")
    return {
        "method": recognised and recognised.name,
        "choice of the target's layers": layers,
        "draft vocabulary": checkpoint.get("draft_vocab_size", "vocab_size"),
        "rope_theta": rope or checkpoint.get("rope_theta"),
        **{key: checkpoint.get(key) for key in _NUMBERS},
        **{key: bool(checkpoint.get(key)) for key in _SWITCHES},
    }
