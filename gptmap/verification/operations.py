"""The graphs' arithmetic, shard by shard, with the sums where the IPU has them. Activations are (batch, token, h)."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from gptmap.verification.variables import Variables

EPSILON = 1e-5
ROTARY_BASE = 10000


def look_up(variables: Variables, table: str, ids: np.ndarray) -> np.ndarray:
    height, offsets = variables.table_height(table), variables.stored.get(f"{table}.offset")
    total = np.zeros((len(ids), variables.hidden), np.float32)
    for i in range(variables.a):
        offset = int(offsets.read().flat[i]) if offsets else i * height
        for token, row in enumerate((ids - offset).tolist()):
            if 0 <= row < height:
                total[token] += variables.table_rows(table, i, row, row + 1)[0]
    return total


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    normal: np.ndarray = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + np.float32(EPSILON))
    return np.asarray(normal * weight + bias)


def norm(variables: Variables, name: str, x: np.ndarray) -> np.ndarray:
    return layer_norm(x, variables.whole(f"{name}.weight"), variables.whole(f"{name}.bias"))


def column_parallel(variables: Variables, name: str, x: np.ndarray, bias: np.ndarray | None = None) -> list[np.ndarray]:
    """The output of each shard i, summed over j."""
    parts = np.split(x, variables.b, axis=-1)
    outputs = [
        np.add.reduce([part @ variables.matrix(name, i, j) for j, part in enumerate(parts)]) for i in range(variables.a)
    ]
    if bias is None or not bias.any():  # the uncorrected 2D graph's zero bias has another shape
        return outputs
    return [output + own for output, own in zip(outputs, np.split(bias, variables.a))]


def row_parallel(variables: Variables, name: str, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The sum over the shards i."""
    sums = [np.add.reduce([x @ variables.matrix(name, i, j) for i, x in enumerate(inputs)]) for j in range(variables.b)]
    return np.concatenate(sums, axis=-1)


def attend(qkv: np.ndarray, heads: int, rotary_dim: int = 0) -> np.ndarray:
    """One shard's whole heads."""
    batch, tokens, _ = qkv.shape
    query, key, value = (part.reshape(batch, tokens, heads, -1).swapaxes(1, 2) for part in np.split(qkv, 3, axis=-1))
    if rotary_dim:
        query, key = _rotate(query, rotary_dim), _rotate(key, rotary_dim)
    scores = query @ key.swapaxes(2, 3) / np.float32(math.sqrt(query.shape[-1]))
    scores[..., ~np.tri(tokens, dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray((weights / weights.sum(-1, keepdims=True)) @ value).swapaxes(1, 2).reshape(batch, tokens, -1)


def _rotate(x: np.ndarray, rotary_dim: int) -> np.ndarray:
    angles = np.outer(np.arange(x.shape[-2]), float(ROTARY_BASE) ** (-np.arange(0, rotary_dim, 2) / rotary_dim))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    even, odd, rotated = x[..., 0:rotary_dim:2], x[..., 1:rotary_dim:2], x.copy()
    rotated[..., 0:rotary_dim:2] = even * cos - odd * sin
    rotated[..., 1:rotary_dim:2] = odd * cos + even * sin
    return rotated


def feed_forward(variables: Variables, scope: str, x: np.ndarray) -> np.ndarray:
    bias = variables.whole(f"{scope}.intermediate.bias", f"{scope}.intermediate_bias")
    hidden = [_gelu(part) for part in column_parallel(variables, f"{scope}.intermediate.weight", x, bias)]
    output = row_parallel(variables, f"{scope}.output.weight", hidden)
    return np.asarray(output + variables.whole(f"{scope}.bias", f"{scope}.output_bias"))


def _gelu(x: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
