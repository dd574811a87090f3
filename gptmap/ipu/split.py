"""Turning an unsharded model into a session's variables: padding, sharding, casting and quantising its weights."""

from __future__ import annotations

import math
from functools import partial
from typing import Sequence

import numpy as np

from gptmap.errors import GptmapError, option
from gptmap.execution.steps import Step
from gptmap.formats.stored import LazyArray
from gptmap.ipu.sharding import STOCK, Sharding
from gptmap.model.dims import Geometry, matrix_shape
from gptmap.model.table import Role, Weight
from gptmap.model.unsharded import AdamState, Model
from gptmap.tensors import four_bit
from gptmap.tensors.computed import padded, with_mean_rows
from gptmap.tensors.matrix import ArrayMatrix, ConstantMatrix, DeferredMatrix, Matrix, concat, from_array


def split(padded: Matrix, geometry: Geometry, transposed: bool) -> Matrix:
    """Shard a padded matrix, and return the shards stacked one below another, as a variable stores them."""
    rows = geometry.rows
    columns = geometry.columns

    def shard(row: int, column: int) -> Matrix:
        blocks = [padded[rows.span(0, row), columns.span(block, column)] for block in range(columns.fused)]
        return concat(blocks, axis=1).T if transposed else concat(blocks, axis=1)

    height, width = (columns.per_shard, rows.per_shard) if transposed else (rows.per_shard, columns.per_shard)
    shape = geometry.shards * height, width
    return DeferredMatrix(shape, lambda: concat([shard(*replica) for replica in geometry.replicas]))


def join(variable: Matrix, geometry: Geometry, transposed: bool = False) -> Matrix:
    """Join a variable's stacked shards into the padded matrix. This is the inverse of `split`."""
    rows = geometry.rows
    columns = geometry.columns
    height = columns.per_shard if transposed else rows.per_shard
    shards = {place: variable[n * height : (n + 1) * height, :] for n, place in enumerate(geometry.replicas)}

    def part(row: int, column: int, block: int) -> Matrix:
        shard = shards[row, column].T if transposed else shards[row, column]
        return shard[:, block * columns.part : (block + 1) * columns.part]

    def shard_row(row: int) -> Matrix:
        parts = [part(row, column, block) for block in range(columns.fused) for column in range(columns.shards)]
        return concat(parts, axis=1)

    return concat([shard_row(row) for row in range(rows.shards)])


class CodedMatrix(Matrix):
    """A decoded 4-bit weight that keeps its codes, so that resharding can move them without loss.

    Any edit of the weight makes another matrix, which has no codes.
    """

    def __init__(self, decoded: Matrix, parts: Sequence[LazyArray], sharding: Sharding) -> None:
        """Keep a dequantised weight with `parts`: its 4-bit codes, scales and biases, as `sharding` stores them."""
        self.shape = decoded.shape
        self.parts = parts
        self.sharding = sharding
        self._decoded = decoded

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        self._decoded.copy_to(out, top, left)

    def fits(self, weight: Weight, new: Sharding) -> bool:
        """Whether a 4-bit weight can be resharded without being quantised again.

        The quantisation settings and the dtype must be unchanged, and every group must stay within one shard.
        """
        quantization = self.sharding.quantization
        if quantization is None or (new.quantization, new.dtype) != (quantization, self.sharding.dtype):
            return False
        geometries = self.sharding.geometry(weight), new.geometry(weight)
        old_split, new_split = (own.rows if quantization.groups_inputs(weight) else own.columns for own in geometries)
        return old_split == new_split or not (
            old_split.part % quantization.group or new_split.part % quantization.group
        )

    def moved(self, weight: Weight, new: Sharding) -> list[Matrix]:
        """Return the weight's 4-bit codes, scales and biases, rearranged for the sharding `new`."""
        assert new.quantization
        groups_inputs = new.quantization.groups_inputs(weight)
        moved = []
        for part in self.parts:
            lines = ArrayMatrix(part.reshaped((math.prod(part.shape[:-2]), math.prod(part.shape[-2:]))))
            old_geometry, new_geometry = (
                own.geometry(weight).shrunk(groups_inputs, new.quantization.group // part.shape[-1])
                for own in (self.sharding, new)
            )
            whole = join(lines, old_geometry, groups_inputs)
            # Padding is all zeros, in its codes too.
            shape = new_geometry.rows.padded, new_geometry.columns.padded
            moved.append(split(padded(whole[: shape[0], : shape[1]], shape), new_geometry, groups_inputs))
        return moved


def for_graph(model: Model, sharding: Sharding) -> Model:
    """Fold the model's QKV bias if the destination is the stock two-dimensional graph.

    Otherwise return it unchanged.
    """
    stock_graph = model.edits.stock_graph
    if stock_graph and sharding.graph == STOCK and not model.has_trained_bias_rows:
        return stock_graph.with_bias_rows(model, sharding.mesh)
    return model


def check_requantize(model: Model, sharding: Sharding, requantize: bool) -> None:
    """Refuse to decode 4-bit weights and lose precision, unless the user has accepted that."""
    coded = [(weight, model.weights.get(weight.key)) for weight in sharding.table]
    if not requantize and any(
        isinstance(matrix, CodedMatrix) and not matrix.fits(weight, sharding) for weight, matrix in coded
    ):
        raise GptmapError(
            "The weights are quantised, and their groups do not stay whole in this form. Decoding and quantising them "
            "again loses more precision.\n"
            f"Convert the original model afresh, or accept the loss with {option('requantize', True)}."
        )


def variable_steps(model: Model, sharding: Sharding, pad_rows: str | None) -> list[Step]:
    """Return the instructions for writing each of the model's variables, including any optimizer state."""
    adam = model.adam if sharding.moments else None
    steps = []
    for weight in sharding.table:
        if weight.role is Role.UNUSED:  # a session starts from uninitialised memory
            source = "(zeros)"
            matrix = ConstantMatrix(matrix_shape(weight.dims, sharding.sizes))
            steps += _weight_steps(source, matrix, weight, sharding)
        elif weight.key in model.weights:
            source = model.names.get(weight.key, "(new)")
            steps += _weight_steps(source, _with_mean_tokens(model, weight, sharding, pad_rows), weight, sharding)
        elif adam and weight.key in adam.first:  # a session keeps its own head, and starts its state afresh
            source = "(new)"
        else:
            continue
        steps += offset_steps(weight, sharding)
        if adam:
            steps += _optimizer_steps(source, adam, weight, sharding)
    return steps + constant_steps(sharding)


def offset_steps(weight: Weight, sharding: Sharding) -> list[Step]:
    offsets = from_array("offsets", np.array(sharding.offsets(weight), np.int32))
    return [Step.plain("(offsets)", offsets, spec, "first rows") for spec in sharding.offset_specs(weight)]


def constant_steps(sharding: Sharding) -> list[Step]:
    steps = []
    for name, constant in sharding.constants.items():
        values = constant.make(sharding.sizes, sharding.dtype)
        steps.append(Step.plain("(constant)", values, sharding.constant_spec(name), "computed"))
    return steps


def _with_mean_tokens(model: Model, weight: Weight, sharding: Sharding, pad_rows: str | None) -> Matrix:
    """Pad the head, or a tied embedding, with its mean row.

    Rows of zeros would give higher logits than a trained model's real tokens.
    """
    matrix = model.weights[weight.key]
    layout = sharding.layout
    geometry = sharding.geometry(weight)
    if weight.role is Role.WORD_EMBEDDING:
        by_token = matrix
        all_tokens = geometry.rows.padded
        gives_logits = sharding.model_type.head_is_tied and layout.predicts_tokens
    elif weight.role is Role.HEAD and not any(param.role is Role.HEAD_BIAS for param in layout.head):
        by_token = matrix.T
        all_tokens = geometry.columns.padded
        gives_logits = True
    else:
        return matrix
    if pad_rows == "zero" or not (pad_rows or gives_logits):
        return matrix
    grown = with_mean_rows(by_token, all_tokens, sharding.dtype)
    return grown.T if weight.role is Role.HEAD else grown


def _shards(matrix: Matrix, weight: Weight, sharding: Sharding, fill: float = 0, transposed: bool = False) -> Matrix:
    if sharding.has_bias_rows(weight):
        return matrix
    geometry = sharding.geometry(weight)
    return split(padded(matrix, (geometry.rows.padded, geometry.columns.padded), fill), geometry, transposed)


def _description(weight: Weight, sharding: Sharding) -> str:
    return "one row for each index of tp2" if sharding.has_bias_rows(weight) else sharding.geometry(weight).describe()


def _weight_steps(source: str, matrix: Matrix, weight: Weight, sharding: Sharding) -> list[Step]:
    targets = sharding.weight_specs(weight)
    description = _description(weight, sharding)
    quantization = sharding.quantization_of(weight)
    if isinstance(matrix, CodedMatrix) and matrix.fits(weight, sharding):
        parts = zip(matrix.moved(weight, sharding), targets)
        return [Step.plain(source, part, target, f"{description}, 4-bit") for part, target in parts]
    if quantization:
        shards = _shards(matrix, weight, sharding, transposed=quantization.groups_inputs(weight))
        encode = partial(four_bit.encode, source, quantization.group)
        return [Step(source, shards, "float16", targets, f"{description}, 4-bit", encode)]
    shards = _shards(matrix, weight, sharding, weight.param.fill)
    width = targets[0].shape[-1]
    if len(targets) == 1:
        return [Step.plain(source, shards, targets[0], description)]
    pieces = (shards[:, index * width : (index + 1) * width] for index in range(len(targets)))
    return [Step.plain(source, piece, target, description) for piece, target in zip(pieces, targets)]


def _optimizer_steps(source: str, adam: AdamState, weight: Weight, sharding: Sharding) -> list[Step]:
    *targets, step_target = sharding.optimizer_specs(weight)
    steps = []
    for moments, target in zip((adam.first, adam.second), targets):
        if weight.role is Role.UNUSED:
            matrix: Matrix = ConstantMatrix(target.flat_shape)
        else:
            matrix = concat([_shards(moments[weight.key], weight, sharding)] * sharding.moment_copies(weight))
        steps.append(Step.plain(f"(moment of) {source}", matrix, target, _description(weight, sharding)))
    count = ConstantMatrix((1, 1), adam.steps.get(weight.key, adam.step))
    return [*steps, Step.plain("(step)", count, step_target)]
