"""Graphcore's two-dimensional graph as it is published.

Replica (i, j) computes head group i, but adds entry j of `qkv_bias`. So every head group gets the same bias, and
block j of the attention's output is computed with entry j.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Callable, Mapping, Sequence

import numpy as np

from gptmap.architectures.gpt2.fold import CHANGED, OUTPUT_BIAS, OUTPUT_WEIGHT, QKV_BIAS, fold_layer
from gptmap.errors import GptmapError, warn
from gptmap.model.dims import Mesh
from gptmap.model.logical import Model
from gptmap.model.table import Weight
from gptmap.spelling import option
from gptmap.tensors.computed import as_float64, computed_whole, vector_times
from gptmap.tensors.matrix import Deferred, Matrix


class Stock2DGraph:
    def has_entries(self, weight: Weight) -> bool:
        return weight.param.ipu == QKV_BIAS

    def with_entries(self, model: Model, mesh: Mesh) -> Model:
        layers = [_Folded(model, number, mesh) for number in range(model.config.sizes["layers"])]
        folded = model.with_weights({key: matrix for layer in layers for key, matrix in layer.weights().items()})
        converted = _with_biases(folded, partial(_as_entries, mesh=mesh))
        return converted.with_check(partial(_announce_fold, model, layers))

    def without_entries(self, model: Model, mesh: Mesh) -> Model:
        scopes = _scopes(model)
        output_biases = {scope + OUTPUT_BIAS: _merged_output_bias(model.weights, scope, mesh) for scope in scopes}
        converted = _with_biases(model.with_weights(output_biases), partial(_from_entries, mesh=mesh))
        entries = [model.weights[scope + QKV_BIAS] for scope in scopes]
        return converted.with_check(partial(_warn_if_queries_differ, entries))


def _scopes(model: Model) -> list[str]:
    return [f"decoder.{number}." for number in range(model.config.sizes["layers"])]


def _with_biases(model: Model, convert: Callable[[Matrix], Matrix]) -> Model:
    """Convert every QKV bias, and its moments alike."""
    keys = [scope + QKV_BIAS for scope in _scopes(model)]

    def converted(matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
        return {**matrices, **{key: convert(matrices[key]) for key in keys}}

    adam = model.adam
    if adam:
        adam = replace(adam, first=converted(adam.first), second=converted(adam.second))
    return replace(model, weights=converted(model.weights), adam=adam)


def _head_groups(bias: Matrix, mesh: Mesh) -> np.ndarray:
    """Indexed by head group, third and feature."""
    return as_float64(bias).reshape(3, mesh.tp, -1).swapaxes(0, 1)


def _groups_differ(bias: Matrix, mesh: Mesh) -> bool:
    groups = _head_groups(bias, mesh)
    return bool((groups != groups[0]).any())


def _thirds(entries: Matrix) -> np.ndarray:
    """Indexed by entry, third and feature."""
    return as_float64(entries).reshape(entries.shape[0], 3, -1)


def _mean(rows: np.ndarray) -> np.ndarray:
    """Equal rows keep their bits, the sign of a zero included."""
    return np.asarray(np.where((rows == rows[0]).all(axis=0), rows[0], rows.mean(axis=0)))


def _as_entries(bias: Matrix, mesh: Mesh) -> Matrix:
    def compute() -> np.ndarray:
        return np.tile(_mean(_head_groups(bias, mesh)).ravel(), mesh.tp2)

    return computed_whole("qkv_bias", (mesh.tp2, bias.shape[1] // mesh.tp), compute)


def _from_entries(entries: Matrix, mesh: Mesh) -> Matrix:
    def compute() -> np.ndarray:
        return np.tile(_mean(_thirds(entries)), mesh.tp)

    return computed_whole("qkv_bias", (1, entries.shape[1] * mesh.tp), compute)


class _Folded:
    """A layer that is folded when it is first read, unless its head groups have the same bias already."""

    def __init__(self, model: Model, number: int, mesh: Mesh) -> None:
        self._scope, self._number, self._mesh = f"decoder.{number}.", number, mesh
        self._model = model

    @cached_property
    def needs_fold(self) -> bool:
        return _groups_differ(self._model.weights[self._scope + QKV_BIAS], self._mesh)

    @cached_property
    def result(self) -> Mapping[str, Matrix]:
        weights, scope = self._model.weights, self._scope
        layer = {key[len(scope) :]: matrix for key, matrix in weights.items() if key.startswith(scope)}
        return fold_layer(layer, self._number, self._model.config.sizes["heads"]) if self.needs_fold else layer

    def weights(self) -> dict[str, Matrix]:
        def deferred(name: str) -> Matrix:
            return Deferred(self._model.weights[self._scope + name].shape, lambda: self.result[name])

        return {self._scope + name: deferred(name) for name in CHANGED}


def _announce_fold(model: Model, layers: Sequence[_Folded]) -> None:
    if not any(layer.needs_fold for layer in layers):
        return
    if _has_trained_moments(model):
        raise GptmapError(
            "The stock graph needs the QKV bias folded, and Adam's state does not survive that: the fold mixes "
            "columns, and their second moments cannot be derived from those of the columns.\n"
            f"Start with {option('optimizer', 'fresh')}, reshard with {option('drop_optimizer', True)}, "
            f"or keep the state with {option('graph', 'corrected')}."
        )
    folded = sum(1 for layer in layers if layer.needs_fold and layer.result)  # refusals come before any writing
    warn(
        f"The QKV bias of {folded} layers is folded for the stock graph. The model computes the same, but the fold "
        "is not undone: an export has other numbers in c_attn, c_proj.bias and perhaps ln_1.bias."
    )


def _has_trained_moments(model: Model) -> bool:
    adam = model.adam
    if adam is None:
        return False
    return adam.step > 0 or any(as_float64(adam.second[scope + QKV_BIAS]).any() for scope in _scopes(model))


def _merged_output_bias(weights: Mapping[str, Matrix], scope: str, mesh: Mesh) -> Matrix:
    """Block j of the output bias takes over what entry j's value bias has beyond the mean."""
    bias, output = weights[scope + OUTPUT_BIAS], weights[scope + OUTPUT_WEIGHT]

    def compute() -> np.ndarray:
        values = _thirds(weights[scope + QKV_BIAS])[:, 2]
        blocks = as_float64(bias).reshape(mesh.tp2, -1)
        width = blocks.shape[1]
        for j, excess in enumerate(values - _mean(values)):
            if excess.any():
                blocks[j] += vector_times(np.tile(excess, mesh.tp), output[:, j * width : (j + 1) * width])
        return blocks

    return computed_whole(scope + OUTPUT_BIAS, bias.shape, compute)


def _warn_if_queries_differ(entries: Sequence[Matrix]) -> None:
    spreads = [float(np.ptp(_thirds(layer)[:, 0], axis=0).max()) for layer in entries]
    if max(spreads):
        warn(
            "The export is approximate: training the stock graph has pulled the query parts of qkv_bias's entries "
            "apart, which no GPT-2 expresses, so their mean is taken. "
            f"The largest difference is {max(spreads):.3g}, in layer {spreads.index(max(spreads))}."
        )
