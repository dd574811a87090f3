"""Converting GPT-2 for Graphcore's published two-dimensional graph, which adds the QKV bias to the wrong heads.

The IPUs form a grid. The one in row i and column j computes the i-th group of heads, but adds row j of `qkv_bias`. So
every group of heads gets the same bias, and the j-th block of the attention's output is computed with row j.

The *fold* rewrites a layer so that all of its heads have the same bias. The key bias cancels in the softmax, and the
value bias moves into the output's. Each head's queries are then reflected and scaled until all elements of their bias
are equal. Its keys get the inverse transform, which keeps every score.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np

from gptmap.errors import GptmapError, option, warn
from gptmap.model.dims import Mesh
from gptmap.model.unsharded import Model
from gptmap.tensors.computed import ComputedMatrix, as_float64, computed_whole, vector_times
from gptmap.tensors.matrix import ConstantMatrix, DeferredMatrix, Matrix, concat, from_array

QKV_WEIGHT = "attention.heads.qkv.weight"
QKV_BIAS = "attention.heads.qkv.bias"
OUTPUT_WEIGHT = "attention.output.weight"
OUTPUT_BIAS = "attention.bias"
NORM_WEIGHT = "attention.ln_1.weight"
NORM_BIAS = "attention.ln_1.bias"
CHANGED = (NORM_BIAS, QKV_WEIGHT, QKV_BIAS, OUTPUT_BIAS)
WIDEST_RATIO = 64  # of the longest query bias to the shortest; it keeps every scale between 1/12 and 12


class _HeadTransform(NamedTuple):
    """A Householder reflection and a scale for each attention head, which the fold applies to its queries or keys.

    A head whose reflection has a normal vector of zero is only scaled.
    """

    normals: np.ndarray
    scales: np.ndarray

    def applied(self, name: str, matrix: Matrix) -> Matrix:
        size = self.normals.shape[1]

        def compute(rows: slice, columns: slice) -> np.ndarray:
            heads = slice(columns.start // size, math.ceil(columns.stop / size))
            left = heads.start * size
            values = as_float64(matrix[rows, left : heads.stop * size])
            by_head = values.reshape(len(values), -1, size)
            normals = self.normals[heads]
            by_head -= 2 * (by_head * normals).sum(axis=-1, keepdims=True) * normals
            by_head *= self.scales[heads, None]
            return values[:, columns.start - left : columns.stop - left]

        return ComputedMatrix(name, matrix.shape, compute)

    def sensitivity(self, magnitudes: Matrix, bias_change: np.ndarray) -> Matrix:
        """Estimate how much rounding the weights can change the transformed matrix, as a bound for each element."""
        normals = np.abs(self.normals)
        scale_change = np.linalg.norm(bias_change, axis=1, keepdims=True)
        # A mirror's normal is the unit bias plus another unit vector, divided by a length of at least √2.
        normal_change = bias_change + 2 * scale_change * normals + scale_change / math.sqrt(normals.shape[1])

        def compute(rows: slice, columns: slice) -> np.ndarray:
            values = as_float64(magnitudes[rows, :])
            by_head = values.reshape(len(values), *normals.shape)
            along = (by_head * normals).sum(axis=-1, keepdims=True)
            along_change = (by_head * normal_change).sum(axis=-1, keepdims=True)
            of_values = (by_head + 2 * along * normals) * (1 + scale_change)
            of_mirror = 2 * (along * normal_change + along_change * normals)
            bounds = (of_values + of_mirror) * np.abs(self.scales)[:, None]
            return np.asarray(bounds.reshape(len(values), -1)[:, columns])

        return ComputedMatrix("the fold's sensitivity", magnitudes.shape, compute)


def fold_layer(layer: Mapping[str, Matrix], number: int, heads: int) -> dict[str, Matrix]:
    """Rewrite one layer so that all heads share one QKV bias, and return the four tensors that change."""
    weight = layer[QKV_WEIGHT]
    hidden = weight.shape[0]
    bias, lift, live = _lifted_bias(layer, heads)
    norm_bias = as_float64(layer[NORM_BIAS])[0]
    if lift.any():
        norm_bias += lift
    query_bias, _, value_bias = bias.reshape(3, hidden)
    short_head = _too_short_head(query_bias, live)
    if short_head is not None:
        raise GptmapError(
            f"The QKV bias of layer {number} cannot be folded: head {short_head}'s query bias is under "
            f"1/{WIDEST_RATIO} of the longest.\nUse {option('graph', 'corrected')}, and correct the graph."
        )
    output_bias = as_float64(layer[OUTPUT_BIAS])[0] + vector_times(value_bias, layer[OUTPUT_WEIGHT])
    common, query_transform, key_transform = _head_transforms(query_bias.reshape(heads, -1), live)

    name = f"The folded attention of layer {number}"
    queries, keys, values = (weight[:, third * hidden : (third + 1) * hidden] for third in range(3))
    folded_bias = np.repeat([common, 0.0, 0.0], hidden)
    return {
        NORM_BIAS: computed_whole(name, (1, hidden), lambda: norm_bias),
        QKV_WEIGHT: concat([query_transform.applied(name, queries), key_transform.applied(name, keys), values], axis=1),
        QKV_BIAS: computed_whole(name, (1, 3 * hidden), lambda: folded_bias),
        OUTPUT_BIAS: computed_whole(name, (1, hidden), lambda: output_bias),
    }


def _lifted_bias(layer: Mapping[str, Matrix], heads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Make sure that no head's query bias is close to zero, since the fold divides by its length.

    If one is, part of the layer norm's bias is moved into the QKV bias. Return the new QKV bias, the shift of the
    norm's bias, and a mask of the heads that are in use.
    """
    weight = layer[QKV_WEIGHT]
    hidden = weight.shape[0]
    bias = as_float64(layer[QKV_BIAS])[0]
    live = _live_heads(weight, bias[:hidden].reshape(heads, -1))
    if _too_short_head(bias[:hidden], live) is None:
        return bias, np.zeros(hidden), live
    # No reflection sends zero to another vector, so some of the norm's bias is traded for the layer's.
    lift = as_float64(layer[NORM_WEIGHT])[0] / 4
    return bias - vector_times(lift, weight), lift, live


def fold_sensitivity(layer: Mapping[str, Matrix], heads: int) -> dict[str, Matrix]:
    """Return a bound, for each element of a folded layer, on how much the fold magnifies rounding errors.

    If every weight has a relative error u, an element's error is at most u times its bound, to first order.
    """
    weight = _magnitudes(layer[QKV_WEIGHT])
    hidden = weight.shape[0]
    bias, lift, live = _lifted_bias(layer, heads)
    bias_change = np.abs(as_float64(layer[QKV_BIAS])[0])
    if lift.any():
        bias_change += 2 * vector_times(np.abs(lift), weight)
    query_biases = bias[:hidden].reshape(heads, -1)
    _, query_transform, key_transform = _head_transforms(query_biases, live)
    lengths = np.linalg.norm(query_biases, axis=1, keepdims=True)
    relative_change = bias_change[:hidden].reshape(heads, -1) / np.where(lengths > 0, lengths, np.inf)
    thirds = [
        query_transform.sensitivity(weight[:, :hidden], relative_change),
        key_transform.sensitivity(weight[:, hidden : 2 * hidden], relative_change),
        ConstantMatrix((hidden, hidden)),  # the fold leaves the values as they are
    ]
    value_change = np.abs(bias[2 * hidden :]) + bias_change[2 * hidden :]
    output_bias = np.abs(as_float64(layer[OUTPUT_BIAS])) + vector_times(value_change, _magnitudes(layer[OUTPUT_WEIGHT]))
    norm_bias = (np.abs(as_float64(layer[NORM_BIAS])) + np.abs(lift)) * lift.any()
    return {
        NORM_BIAS: from_array(NORM_BIAS, norm_bias),
        QKV_WEIGHT: concat(thirds, axis=1),
        QKV_BIAS: ConstantMatrix((1, 3 * hidden)),
        OUTPUT_BIAS: from_array(OUTPUT_BIAS, output_bias),
    }


def _magnitudes(matrix: Matrix) -> Matrix:
    return ComputedMatrix("magnitudes", matrix.shape, lambda rows, columns: np.abs(as_float64(matrix[rows, columns])))


def _live_heads(weight: Matrix, query_biases: np.ndarray) -> np.ndarray:
    """Return which heads are in use. A head is unused if its queries are always zero, like those that `widen` adds."""
    live = np.asarray(query_biases.any(axis=1))
    size = query_biases.shape[1]
    for head in np.flatnonzero(~live).tolist():
        live[head] = weight[:, head * size : (head + 1) * size].read("float32").any()
    return live


def _too_short_head(query_bias: np.ndarray, live: np.ndarray) -> int | None:
    lengths = np.linalg.norm(query_bias.reshape(len(live), -1), axis=1)
    shortest = int(np.where(live, lengths, np.inf).argmin())
    return shortest if lengths[shortest] < lengths.max() / WIDEST_RATIO else None


def _head_transforms(query_biases: np.ndarray, live: np.ndarray) -> tuple[float, _HeadTransform, _HeadTransform]:
    """Work out the fold for one layer.

    Return the query bias that all heads will share, the transform for the queries, and its inverse for the keys.
    """
    normals = np.zeros_like(query_biases)
    scales = np.ones(len(live))
    common = 0.0
    if query_biases.any():
        biases = query_biases[live]
        root = math.sqrt(query_biases.shape[1])
        lengths = np.linalg.norm(biases, axis=1)
        middle = math.sqrt(lengths.min() * lengths.max()) / root
        common = 2.0 ** round(math.log2(middle))  # a power of two is exact in float16
        signs = np.where(biases.sum(axis=1) >= 0, 1.0, -1.0)
        mirrors = biases / lengths[:, None] + signs[:, None] / root
        normals[live] = mirrors / np.linalg.norm(mirrors, axis=1, keepdims=True)
        scales[live] = -signs * common * root / lengths
    return common, _HeadTransform(normals, scales), _HeadTransform(normals, live / scales)


class Stock2DGraph:
    """Converts GPT-2's QKV biases to and from the form that the stock two-dimensional graph stores."""

    def with_bias_rows(self, model: Model, mesh: Mesh) -> Model:
        layers = [_FoldedLayer(model, number, mesh) for number in range(model.config.sizes["layers"])]
        folded = model.with_weights({key: matrix for layer in layers for key, matrix in layer.weights().items()})
        converted = _with_biases(folded, partial(_as_bias_rows, mesh=mesh))
        return converted.with_check(partial(_announce_fold, model, layers))

    def without_bias_rows(self, model: Model, mesh: Mesh) -> Model:
        scopes = _scopes(model)
        output_biases = {scope + OUTPUT_BIAS: _merged_output_bias(model.weights, scope, mesh) for scope in scopes}
        converted = _with_biases(model.with_weights(output_biases), partial(_from_bias_rows, mesh=mesh))
        bias_rows = [model.weights[scope + QKV_BIAS] for scope in scopes]
        return converted.with_check(partial(_warn_if_queries_differ, bias_rows))

    def fold_sensitivity(self, model: Model, mesh: Mesh) -> dict[str, Matrix]:
        hf_names = {weight.key: weight.hf[0] for weight in model.table if weight.hf}
        bounds = {}
        for scope in _scopes(model):
            if _groups_differ(model.weights[scope + QKV_BIAS], mesh):
                own = fold_sensitivity(_layer_of(model, scope), model.config.sizes["heads"])
                bounds.update({hf_names[scope + name]: bound for name, bound in own.items()})
        return bounds

    def unequal_biases(self, model: Model, mesh: Mesh) -> dict[str, Matrix]:
        biases = {}
        for weight in model.table:
            if weight.param.ipu == QKV_BIAS:
                thirds = _thirds(model.weights[weight.key])
                if np.ptp(thirds[:, 0], axis=0).any():
                    thirds[:, 1:] = _mean(thirds)[1:]  # an export keeps the effect of these, so they do not count
                    biases[weight.hf[0]] = from_array(weight.key, np.tile(thirds, mesh.tp).reshape(mesh.tp2, -1))
        return biases


def _scopes(model: Model) -> list[str]:
    return [f"decoder.{number}." for number in range(model.config.sizes["layers"])]


def _layer_of(model: Model, scope: str) -> dict[str, Matrix]:
    return {key[len(scope) :]: matrix for key, matrix in model.weights.items() if key.startswith(scope)}


def _with_biases(model: Model, convert: Callable[[Matrix], Matrix]) -> Model:
    """Apply a function to every layer's QKV bias, and to that bias's Adam moments."""
    keys = [scope + QKV_BIAS for scope in _scopes(model)]

    def converted(matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
        return {**matrices, **{key: convert(matrices[key]) for key in keys}}

    adam = model.adam
    if adam:
        adam = replace(adam, first=converted(adam.first), second=converted(adam.second))
    return replace(model, weights=converted(model.weights), adam=adam)


def _head_groups(bias: Matrix, mesh: Mesh) -> np.ndarray:
    """Reshape a QKV bias to (shard, Q or K or V, feature)."""
    return as_float64(bias).reshape(3, mesh.tp, -1).swapaxes(0, 1)


def _groups_differ(bias: Matrix, mesh: Mesh) -> bool:
    groups = _head_groups(bias, mesh)
    return bool((groups != groups[0]).any())


def _thirds(bias_rows: Matrix) -> np.ndarray:
    """Reshape a stock-graph QKV bias, which is stored in several copies, to (copy, Q or K or V, feature)."""
    return as_float64(bias_rows).reshape(bias_rows.shape[0], 3, -1)


def _mean(rows: np.ndarray) -> np.ndarray:
    """Average a matrix's rows. Where all rows are equal, their exact bits are kept, including the sign of a zero."""
    return np.asarray(np.where((rows == rows[0]).all(axis=0), rows[0], rows.mean(axis=0)))


def _as_bias_rows(bias: Matrix, mesh: Mesh) -> Matrix:
    def compute() -> np.ndarray:
        return np.tile(_mean(_head_groups(bias, mesh)).ravel(), mesh.tp2)

    return computed_whole("qkv_bias", (mesh.tp2, bias.shape[1] // mesh.tp), compute)


def _from_bias_rows(bias_rows: Matrix, mesh: Mesh) -> Matrix:
    def compute() -> np.ndarray:
        return np.tile(_mean(_thirds(bias_rows)), mesh.tp)

    return computed_whole("qkv_bias", (1, bias_rows.shape[1] * mesh.tp), compute)


class _FoldedLayer:
    """One layer's weights after the fold, which are computed only when they are first read."""

    def __init__(self, model: Model, number: int, mesh: Mesh) -> None:
        self._scope = f"decoder.{number}."
        self._number = number
        self._mesh = mesh
        self._model = model

    @cached_property
    def needs_fold(self) -> bool:
        return _groups_differ(self._model.weights[self._scope + QKV_BIAS], self._mesh)

    @cached_property
    def result(self) -> Mapping[str, Matrix]:
        layer = _layer_of(self._model, self._scope)
        return fold_layer(layer, self._number, self._model.config.sizes["heads"]) if self.needs_fold else layer

    def weights(self) -> dict[str, Matrix]:
        def deferred(name: str) -> Matrix:
            return DeferredMatrix(self._model.weights[self._scope + name].shape, lambda: self.result[name])

        return {self._scope + name: deferred(name) for name in CHANGED}


def _announce_fold(model: Model, layers: Sequence[_FoldedLayer]) -> None:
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
    """Compute the attention's output bias for an export from the stock graph.

    That graph has several copies of the value bias, and an export keeps only their mean. The output bias is adjusted so
    that the layer's output stays as it was.
    """
    bias = weights[scope + OUTPUT_BIAS]
    output = weights[scope + OUTPUT_WEIGHT]

    def compute() -> np.ndarray:
        values = _thirds(weights[scope + QKV_BIAS])[:, 2]
        blocks = as_float64(bias).reshape(mesh.tp2, -1)
        width = blocks.shape[1]
        for j, excess in enumerate(values - _mean(values)):
            if excess.any():
                blocks[j] += vector_times(np.tile(excess, mesh.tp), output[:, j * width : (j + 1) * width])
        return blocks

    return computed_whole(scope + OUTPUT_BIAS, bias.shape, compute)


def _warn_if_queries_differ(bias_rows: Sequence[Matrix]) -> None:
    spreads = [float(np.ptp(_thirds(layer)[:, 0], axis=0).max()) for layer in bias_rows]
    if max(spreads):
        warn(
            "The result is approximate: training the stock graph has made the query parts of qkv_bias's rows "
            "unequal, which no GPT-2 can express, so their mean is taken. "
            f"The largest difference is {max(spreads):.3g}, in layer {spreads.index(max(spreads))}."
        )
