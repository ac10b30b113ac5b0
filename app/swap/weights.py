"""Write new values into a loaded drafter's own tensors, and never into the target's."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import layerwise

from ..errors import DraftgateError
from ..patching.tools import replaced
from .checkpoint import EMBEDDING

# A module, and the name of one of its attributes.
Place = tuple[nn.Module, str]
Snapshot = Mapping[Place, torch.Tensor]

# A checkpoint's copy of the target's embedding or head is compared with it in this many rows.
_COMPARED_ROWS = 256


class DrafterWeights:
    def __init__(self, drafter: nn.Module, target: nn.Module, config: ModelConfig) -> None:
        self._drafter, self._config = drafter, config
        theirs = set(target.modules())
        self.modules = [module for module in drafter.modules() if module not in theirs]
        # The places where the drafter holds a module of the target's, such as its embedding.
        self._shared = {
            (module, name): child
            for module in self.modules
            for name, child in module._modules.items()
            if child in theirs
        }
        own = dict(_tensors(self.modules))
        foreign = {_storage(tensor) for _, tensor in _tensors(list(theirs))}
        foreign |= {_storage(tensor) for (_, name), tensor in own.items() if name == "kv_cache"}
        self._tensors = {place: one for place, one in own.items() if _storage(one) not in foreign}
        for (module, name), tensor in own.items():
            if isinstance(tensor, nn.Parameter) and tensor.numel() and _storage(tensor) in foreign:
                raise DraftgateError(
                    f"The drafter's {type(module).__name__}.{name} is in the target's own memory, "
                    "so a swap would change the target. Restart the gateway with the checkpoint."
                )

    def snapshot(self) -> Snapshot:
        """A copy in host memory of this rank's share of the drafter, as its kernels read it."""
        copies: dict[int, torch.Tensor] = {}
        for tensor in self._tensors.values():
            if id(tensor) not in copies:  # A tied embedding is in two places.
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
        return {place: copies[id(tensor)] for place, tensor in self._tensors.items()}

    def restore(self, snapshot: Snapshot) -> None:
        for place, tensor in self._tensors.items():
            tensor.data.copy_(snapshot[place])

    def load(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """After an error the values are a mixture of old and new, so call `restore`."""
        held = [(one, dict(one._parameters), dict(one._buffers)) for one in self.modules]
        try:
            self._reload(tensors)
            # vLLM builds some tensors anew from the weights, but a CUDA graph reads the old ones.
            for (module, name), tensor in self._tensors.items():
                if (rebuilt := getattr(module, name)) is not tensor:
                    tensor.data.copy_(rebuilt)
        finally:
            for module, parameters, buffers in held:
                layerwise.get_layerwise_info(module).reset()
                module._parameters, module._buffers = parameters, buffers
            for (module, name), tensor in self._tensors.items():
                if name in vars(module):
                    vars(module)[name] = tensor

    def _reload(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """vLLM's own reload would write into every module that the drafter holds."""
        drafter = self._drafter
        with _holding(dict.fromkeys(self._shared)):
            layerwise.initialize_layerwise_reload(drafter)
        stand_ins = {
            place: _StandIn(shared)
            for place, shared in self._shared.items()
            if any(True for _ in shared.parameters())
        }
        with (
            _holding(stand_ins),
            contextlib.ExitStack() as flags,
        ):
            # An EAGLE-style drafter sets these as it loads a copy that it would use at a start.
            for flag in ("has_own_embed_tokens", "has_own_lm_head"):
                if hasattr(drafter, flag):
                    flags.enter_context(replaced(drafter, flag, False))
            drafter.load_weights(iter(tensors.items()))
            self._load_tied_head(tensors)
            for (_, name), stand_in in stand_ins.items():
                if stand_in.differs and getattr(drafter, f"has_own_{name}", False):
                    raise DraftgateError(
                        f"It has its own {name}, and the running drafter uses the target's. "
                        "Restart the gateway with it."
                    )
            layerwise.finalize_layerwise_reload(drafter, self._config)
        # Before 0.34, DFlash joins its layers' weights while some tensors are not yet in place.
        for module in self.modules:
            if hasattr(module, "_build_fused_kv_buffers"):
                module._build_fused_kv_buffers()

    def _load_tied_head(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """The reload unties a head from its embedding, and would leave either one as it was."""
        tied = getattr(self._config.hf_config, "tie_word_embeddings", False)
        embedding = next((one for name, one in tensors.items() if name.endswith(EMBEDDING)), None)
        for name, module in self._drafter.named_modules():
            info = layerwise.get_layerwise_info(module)
            if (
                isinstance(module, VocabParallelEmbedding)
                and info.can_load()
                and not info.load_numel
            ):
                if not (tied and isinstance(module, ParallelLMHead)) or embedding is None:
                    raise DraftgateError(
                        f"It lacks {name}, of which the running drafter has its own. "
                        "Restart the gateway with it."
                    )
                module.weight.weight_loader(module.weight, embedding)


class _StandIn(nn.Module):  # type: ignore[misc]
    """Takes a checkpoint's copy of one of the target's modules, and only compares the two."""

    def __init__(self, shared: nn.Module) -> None:
        super().__init__()
        self.differs = False
        weight = getattr(shared, "weight", None)
        shard = getattr(shared, "shard_indices", None)

        def compare(_: torch.Tensor, loaded: torch.Tensor, *__: object) -> None:
            if weight is None or shard is None or weight.shape[1:] != loaded.shape[1:]:
                return  # The target's is quantized or packed.
            rows = loaded[shard.org_vocab_start_index : shard.org_vocab_end_index][:_COMPARED_ROWS]
            theirs = weight[: len(rows)].float().cpu()
            self.differs |= not torch.allclose(rows.float(), theirs, rtol=0.01, atol=1e-4)

        for name in {"weight", *shared._parameters}:
            parameter = nn.Parameter(torch.empty(0), requires_grad=False)
            parameter.weight_loader = compare
            self.register_parameter(name, parameter)


@contextlib.contextmanager
def _holding(modules: Mapping[Place, nn.Module | None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (parent, name), module in modules.items():
            stack.enter_context(replaced(parent, name, module))
        yield


def _tensors(modules: list[nn.Module]) -> Iterator[tuple[Place, torch.Tensor]]:
    """Parameters and buffers, and the plain attributes that hold what is derived from them."""
    for module in modules:
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, torch.Tensor) and not value.is_meta:
                yield (module, name), value


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
