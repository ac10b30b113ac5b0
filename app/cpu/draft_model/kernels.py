"""Numba kernels that run all of a Llama layer except its attention, for a few tokens at a time.

The weights are 8-bit integers, and the sums are float32.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

# `gemm` is unrolled over this many of a matrix's rows.
ROWS = 4


class QuantizedWeight(NamedTuple):
    weights: np.ndarray
    # Each row has its own scale.
    scales: np.ndarray


@njit(parallel=True, fastmath=True)
def gemm(x: np.ndarray, weights: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Converting a weight to float is most of the work, so each is converted for two tokens."""
    tokens, size = x.shape
    out = np.empty((tokens, len(weights)), np.float32)
    zero = np.float32(0)
    for block in prange(len(weights) // ROWS):
        row = block * ROWS
        w0, w1, w2, w3 = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
        for token in range(0, tokens - 1, 2):
            x0, x1 = x[token], x[token + 1]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
            for k in range(size):
                v0, v1 = np.float32(w0[k]), np.float32(w1[k])
                v2, v3 = np.float32(w2[k]), np.float32(w3[k])
                a0, a1, a2, a3 = a0 + v0 * x0[k], a1 + v1 * x0[k], a2 + v2 * x0[k], a3 + v3 * x0[k]
                b0, b1, b2, b3 = b0 + v0 * x1[k], b1 + v1 * x1[k], b2 + v2 * x1[k], b3 + v3 * x1[k]
            for n, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                out[token, row + n] = a * scales[row + n]
                out[token + 1, row + n] = b * scales[row + n]
        if tokens % 2:
            x0 = x[tokens - 1]
            a0 = a1 = a2 = a3 = zero
            for k in range(size):
                a0, a1 = a0 + np.float32(w0[k]) * x0[k], a1 + np.float32(w1[k]) * x0[k]
                a2, a3 = a2 + np.float32(w2[k]) * x0[k], a3 + np.float32(w3[k]) * x0[k]
            for n, a in enumerate((a0, a1, a2, a3)):
                out[tokens - 1, row + n] = a * scales[row + n]
    return out


@njit(fastmath=True)
def add_and_norm(
    residual: np.ndarray, added: np.ndarray, weight: np.ndarray, epsilon: float
) -> np.ndarray:
    """Add to `residual` in place, and return its RMS norm."""
    tokens, size = residual.shape
    out = np.empty((tokens, size), np.float32)
    for token in range(tokens):
        squares = np.float32(0)
        for k in range(size):
            residual[token, k] += added[token, k]
            squares += residual[token, k] * residual[token, k]
        scale = np.float32(1 / np.sqrt(squares / size + epsilon))
        for k in range(size):
            out[token, k] = residual[token, k] * scale * weight[k]
    return out


@njit(fastmath=True)
def silu_and_multiply(x: np.ndarray) -> np.ndarray:
    tokens, size = len(x), x.shape[1] // 2
    out = np.empty((tokens, size), np.float32)
    for token in range(tokens):
        for k in range(size):
            gate = x[token, k]
            falling = np.exp(min(-gate, np.float32(80)))  # fastmath allows no infinity.
            out[token, k] = gate / (np.float32(1) + falling) * x[token, size + k]
    return out


@njit(fastmath=True)
def rotate(qkv: np.ndarray, cos_sin: np.ndarray, end: int) -> None:
    """NeoX's rotary embedding, in place, on the heads in the first `end` columns."""
    half = cos_sin.shape[1] // 2
    for token in range(len(qkv)):
        for head in range(0, end, 2 * half):
            for k in range(half):
                cos, sin = cos_sin[token, k], cos_sin[token, half + k]
                a, b = qkv[token, head + k], qkv[token, head + half + k]
                qkv[token, head + k] = a * cos - b * sin
                qkv[token, head + half + k] = b * cos + a * sin
