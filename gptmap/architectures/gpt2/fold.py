"""Rewriting one attention layer so that all of its heads have the same bias, and it computes the same.

The key bias cancels in the softmax, and the value bias moves into the output's. Each head's queries are then
reflected and scaled until their bias is (c, …, c), and its keys inversely, which keeps every score.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Mapping

import numpy as np

from gptmap.errors import GptmapError
from gptmap.spelling import option
from gptmap.tensors.computed import Computed, as_float64, computed_whole, vector_times
from gptmap.tensors.matrix import Matrix, concat

QKV_WEIGHT, QKV_BIAS = "attention.heads.qkv.weight", "attention.heads.qkv.bias"
OUTPUT_WEIGHT, OUTPUT_BIAS = "attention.output.weight", "attention.bias"
NORM_WEIGHT, NORM_BIAS = "attention.ln_1.weight", "attention.ln_1.bias"
CHANGED = (NORM_BIAS, QKV_WEIGHT, QKV_BIAS, OUTPUT_BIAS)
WIDEST_RATIO = 64  # of the longest query bias to the shortest; it keeps every scale between 1/12 and 12


@dataclass(frozen=True)
class _Turn:
    """For each head, the unit normal of its mirror (zero for none) and the scale that follows."""

    normals: np.ndarray
    scales: np.ndarray

    def applied(self, name: str, matrix: Matrix) -> Matrix:
        size = self.normals.shape[1]

        def compute(rows: slice, columns: slice) -> np.ndarray:
            heads = slice(columns.start // size, math.ceil(columns.stop / size))
            left = heads.start * size
            values = as_float64(matrix[rows, left : heads.stop * size])
            by_head, normals = values.reshape(len(values), -1, size), self.normals[heads]
            by_head -= 2 * (by_head * normals).sum(axis=-1, keepdims=True) * normals
            by_head *= self.scales[heads, None]
            return values[:, columns.start - left : columns.stop - left]

        return Computed(name, matrix.shape, compute)


def fold_layer(layer: Mapping[str, Matrix], number: int, heads: int) -> dict[str, Matrix]:
    """The layer's CHANGED weights. This reads its biases and the matrices that they pass through."""
    weight, hidden = layer[QKV_WEIGHT], layer[QKV_WEIGHT].shape[0]
    bias, norm_bias = as_float64(layer[QKV_BIAS])[0], as_float64(layer[NORM_BIAS])[0]
    live = _live_heads(weight, bias[:hidden].reshape(heads, -1))
    if _too_short_head(bias[:hidden], live) is not None:
        # No reflection sends zero to another vector, so some of the norm's bias is traded for the layer's.
        lift = as_float64(layer[NORM_WEIGHT])[0] / 4
        norm_bias, bias = norm_bias + lift, bias - vector_times(lift, weight)
    query_bias, _, value_bias = bias.reshape(3, hidden)
    short_head = _too_short_head(query_bias, live)
    if short_head is not None:
        raise GptmapError(
            f"The QKV bias of layer {number} cannot be folded: head {short_head}'s query bias is under "
            f"1/{WIDEST_RATIO} of the longest.\nUse {option('graph', 'corrected')}, and correct the graph."
        )
    output_bias = as_float64(layer[OUTPUT_BIAS])[0] + vector_times(value_bias, layer[OUTPUT_WEIGHT])
    common, query_turn, key_turn = _turns(query_bias.reshape(heads, -1), live)

    name = f"The folded attention of layer {number}"
    queries, keys, values = (weight[:, third * hidden : (third + 1) * hidden] for third in range(3))
    folded_bias = np.repeat([common, 0.0, 0.0], hidden)
    return {
        NORM_BIAS: computed_whole(name, (1, hidden), lambda: norm_bias),
        QKV_WEIGHT: concat([query_turn.applied(name, queries), key_turn.applied(name, keys), values], axis=1),
        QKV_BIAS: computed_whole(name, (1, 3 * hidden), lambda: folded_bias),
        OUTPUT_BIAS: computed_whole(name, (1, hidden), lambda: output_bias),
    }


def _live_heads(weight: Matrix, query_biases: np.ndarray) -> np.ndarray:
    """A head is dead if its queries are always zero, as a widened model's new heads are."""
    live, size = np.asarray(query_biases.any(axis=1)), query_biases.shape[1]
    for head in np.flatnonzero(~live).tolist():
        live[head] = weight[:, head * size : (head + 1) * size].read("float32").any()
    return live


def _too_short_head(query_bias: np.ndarray, live: np.ndarray) -> int | None:
    lengths = np.linalg.norm(query_bias.reshape(len(live), -1), axis=1)
    shortest = int(np.where(live, lengths, np.inf).argmin())
    return shortest if lengths[shortest] < lengths.max() / WIDEST_RATIO else None


def _turns(query_biases: np.ndarray, live: np.ndarray) -> tuple[float, _Turn, _Turn]:
    """The common bias c, and the turns of the queries and of the keys. A dead head's keys become zero."""
    normals, scales, common = np.zeros_like(query_biases), np.ones(len(live)), 0.0
    if query_biases.any():
        biases, root = query_biases[live], math.sqrt(query_biases.shape[1])
        lengths = np.linalg.norm(biases, axis=1)
        middle = math.sqrt(lengths.min() * lengths.max()) / root
        common = 2.0 ** round(math.log2(middle))  # a power of two is exact in float16
        signs = np.where(biases.sum(axis=1) >= 0, 1.0, -1.0)
        mirrors = biases / lengths[:, None] + signs[:, None] / root
        normals[live] = mirrors / np.linalg.norm(mirrors, axis=1, keepdims=True)
        scales[live] = -signs * common * root / lengths
    return common, _Turn(normals, scales), _Turn(normals, live / scales)
