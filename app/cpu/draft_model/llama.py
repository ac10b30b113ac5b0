"""Runs the short passes of vLLM's `LlamaForCausalLM` in `kernels`, and leaves it the long ones."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from ...speculation.vocabulary.rows import KeptRows
from .kernels import ROWS, QuantizedWeight, add_and_norm, gemm, rotate, silu_and_multiply

# With more tokens, the overhead of calling operators is small, and vLLM's GEMM is faster.
_MAX_TOKENS = 24


class _LlamaLayer(NamedTuple):
    input_norm: np.ndarray
    qkv: QuantizedWeight
    attention: torch.nn.Module
    output: QuantizedWeight
    mlp_norm: np.ndarray
    gate_up: QuantizedWeight
    down: QuantizedWeight


class _Weights(NamedTuple):
    layers: list[_LlamaLayer]
    norm: np.ndarray
    head: QuantizedWeight


class QuickLlama:
    def __init__(
        self, model: torch.nn.Module, weights: Mapping[torch.nn.Module, torch.Tensor]
    ) -> None:
        """`weights` are those of each linear layer, as they were before vLLM packed them."""
        self._model = body = model.model
        self._forward, self._compute_logits = model.forward, model.compute_logits
        self._epsilon, self._vocabulary = float(body.norm.variance_epsilon), model.config.vocab_size
        first = body.layers[0].self_attn
        self._rotary, self._sizes = first.rotary_emb, (first.q_size, first.kv_size, first.kv_size)
        plain = self._rotary.cos_sin_cache.shape[1] == first.head_dim and self._rotary.is_neox_style
        if not plain or hasattr(model.config, "logit_scale"):
            raise ValueError("The 8-bit kernels lack this Llama's rotary embedding or logit scale.")
        self._head_layer = model.lm_head
        self.weights = self.quantize(weights)
        # With a draft vocabulary, these rows of the head take its place.
        self.kept_rows: KeptRows | None = None

    def quantize(self, weights: Mapping[torch.nn.Module, torch.Tensor]) -> _Weights:
        """A norm that `weights` does not have gives its own weight."""

        def norm(module: torch.nn.Module) -> np.ndarray:
            return _floats(weights.get(module, module.weight)).copy()

        layers = [
            _LlamaLayer(
                norm(layer.input_layernorm),
                _quantized(weights[layer.self_attn.qkv_proj]),
                layer.self_attn.attn,
                _quantized(weights[layer.self_attn.o_proj]),
                norm(layer.post_attention_layernorm),
                _quantized(weights[layer.mlp.gate_up_proj]),
                _quantized(weights[layer.mlp.down_proj]),
            )
            for layer in self._model.layers
        ]
        return _Weights(layers, norm(self._model.norm), _quantized(weights[self._head_layer]))

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, **others: object
    ) -> torch.Tensor:
        if len(positions) > _MAX_TOKENS or any(one is not None for one in others.values()):
            return self._forward(input_ids, positions, **others)
        embedded = self._model.embed_input_ids(input_ids)
        added, cos_sin = _floats(embedded), _floats(self._rotary.cos_sin_cache[positions])
        residual, epsilon = np.zeros_like(added), self._epsilon
        qkv = embedded.new_empty(len(positions), sum(self._sizes))
        query, key, value = qkv.split(self._sizes, dim=-1)
        for layer in self.weights.layers:
            x = gemm(add_and_norm(residual, added, layer.input_norm, epsilon), *layer.qkv)
            rotate(x, cos_sin, sum(self._sizes[:2]))
            qkv.copy_(torch.from_numpy(x))
            added = gemm(layer.attention(query, key, value).float().numpy(), *layer.output)
            x = gemm(add_and_norm(residual, added, layer.mlp_norm, epsilon), *layer.gate_up)
            added = gemm(silu_and_multiply(x), *layer.down)
        hidden = add_and_norm(residual, added, self.weights.norm, epsilon)
        return torch.from_numpy(hidden).to(embedded.dtype)

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if len(hidden) > _MAX_TOKENS:
            return self._compute_logits(hidden)
        kept = self.kept_rows
        head = [tensor.numpy() for tensor in kept.tensors] if kept else self.weights.head
        logits = torch.from_numpy(gemm(_floats(hidden), *head))
        return (kept.spread(logits) if kept else logits)[:, : self._vocabulary]


def _floats(tensor: torch.Tensor) -> np.ndarray:
    array: np.ndarray = tensor.detach().float().contiguous().numpy()
    return array


def _quantized(weight: torch.Tensor) -> QuantizedWeight:
    if len(weight) % ROWS:
        raise ValueError(f"A matrix has {len(weight)} rows, which is not a multiple of {ROWS}.")
    weight = weight.float()
    scales = weight.abs().amax(dim=1).clamp(min=1e-12) / 127
    return QuantizedWeight(
        (weight / scales[:, None]).round().to(torch.int8).numpy(), scales.numpy()
    )
