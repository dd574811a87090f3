"""Giving GPT-2 more heads without changing its function.

The head size stays, so the residual stream grows from h to H. With c = sqrt(H/h), a vector x of the stream becomes
c·[x, mean(x), …, mean(x)]. That keeps its variance, and a layer norm sends the new features to zero.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gptmap.model.dims import QKV, matrix_shape
from gptmap.model.logical import Model
from gptmap.model.table import Weight
from gptmap.tensors.computed import Computed, as_float64
from gptmap.tensors.matrix import Matrix, concat
from gptmap.tensors.padding import padded

WRITE_THE_STREAM = (
    *("embeddings.word.weight", "embeddings.positional.weight"),
    *("attention.output.weight", "attention.bias", "feed_forward.output.weight", "feed_forward.bias"),
)
# The final norm also makes up for the tied head, which grows by c.
POWERS_OF_C = {
    "attention.ln_1.weight": -1,
    "feed_forward.ln_2.weight": -1,
    "ln_f.weight": -2,
    "ln_f.bias": -1,
    "score.weight": 1,
}


def widen(model: Model, degree: int) -> Model:
    """The model with the next head count that the degree divides."""
    sizes = model.config.sizes
    heads = _rounded_up(sizes["heads"], degree)
    hidden = heads * sizes["hidden"] // sizes["heads"]
    inner = _rounded_up(max(sizes["inner"], 4 * hidden), degree)
    config = model.config.updated(n_head=heads, n_embd=hidden, n_inner=inner).settled("the widened config")
    c = math.sqrt(hidden / sizes["hidden"])
    weights = {
        weight.key: _widened(weight, model.weights[weight.key], matrix_shape(weight.dims, config.sizes), c)
        for weight in model.table
        if weight.key in model.weights
    }
    return replace(model, config=config, weights=weights)


def _rounded_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit


def _widened(weight: Weight, matrix: Matrix, shape: tuple[int, int], c: float) -> Matrix:
    if weight.param.ipu in WRITE_THE_STREAM:
        matrix = _extended_with_means(weight.key, matrix, shape[1], c)
    elif weight.param.ipu in POWERS_OF_C:
        matrix = _scaled(weight.key, matrix, c ** POWERS_OF_C[weight.param.ipu])
    elif QKV in weight.dims:
        old, new = matrix.shape[1] // 3, shape[1] // 3
        thirds = [matrix[:, third * old : (third + 1) * old] for third in range(3)]
        matrix = concat([padded(third, (matrix.shape[0], new)) for third in thirds], axis=1)
    return padded(matrix, shape)


def _extended_with_means(name: str, matrix: Matrix, width: int, c: float) -> Matrix:
    def compute(rows: slice, columns: slice) -> np.ndarray:
        values = as_float64(matrix[rows, :])
        means = np.repeat(values.mean(axis=1, keepdims=True), width - values.shape[1], axis=1)
        return np.asarray(c * np.hstack([values, means])[:, columns])

    return Computed(name, (matrix.shape[0], width), compute)


def _scaled(name: str, matrix: Matrix, factor: float) -> Matrix:
    return Computed(name, matrix.shape, lambda rows, columns: factor * as_float64(matrix[rows, columns]))
