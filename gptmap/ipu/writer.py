"""From the logical model to a session's variables: padding, offsets, casting and quantising."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Iterator

import numpy as np

from gptmap.errors import GptmapError, warn
from gptmap.formats.stored import ArraySpec
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.shards import pad, split, with_mean_rows
from gptmap.model.logical import Adam, Model
from gptmap.model.table import QKV, WORD_EMBEDDING, Task, Weight
from gptmap.running.steps import Step
from gptmap.tensors import four_bit
from gptmap.tensors.matrix import Full, Matrix, from_array

PAD_ROWS = ("mean", "zero")


def variable_steps(model: Model, sharding: Sharding, pad_rows: str | None) -> list[Step]:
    """Steps for the weights that the model has, and for its optimizer state if the sharding has a place for it."""
    if pad_rows not in (None, *PAD_ROWS):
        raise GptmapError(f"pad_rows is {pad_rows!r}; it must be {' or '.join(PAD_ROWS)}.")
    steps = []
    for weight in sharding.table:
        if weight.key in model.weights:
            steps.append(_weight_step(model, weight, sharding, pad_rows))
            offsets = from_array("offsets", np.array(sharding.offsets(weight), np.int32))
            steps += [Step.plain("(offsets)", offsets, spec, "first rows") for spec in sharding.offset_specs(weight)]
            if model.adam and sharding.moments:
                steps += _optimizer_steps(model.adam, model.names.get(weight.key, "(new)"), weight, sharding)
    return steps


def _weight_step(model: Model, weight: Weight, sharding: Sharding, pad_rows: str | None) -> Step:
    matrix, source = model.weights[weight.key], model.names.get(weight.key, "(new)")
    geometry, targets, quantization = sharding.geometry(weight), sharding.weight_specs(weight), sharding.quantization
    if weight.key == WORD_EMBEDDING:
        end = _end_of_mean_rows(sharding, geometry.rows.padded, pad_rows)
        matrix = with_mean_rows(matrix, max(0, end - matrix.shape[0]), sharding.dtype)
    matrix = pad(matrix, geometry, weight.param.fill)
    if quantization and weight.param.is_linear:
        shards = split(matrix, geometry, quantization.groups_inputs(weight))
        description = f"{geometry.describe()}, 4-bit"
        return Step(
            source, shards, sharding.dtype, targets, description, partial(four_bit.encode, source, quantization.group)
        )
    return Step.plain(source, _shards(matrix, weight, sharding, targets[0]), targets[0], geometry.describe())


def _end_of_mean_rows(sharding: Sharding, padded: int, pad_rows: str | None) -> int:
    """Zero rows beat a trained tied head's logits, so rows that the graph can choose get the mean."""
    if pad_rows:
        return padded if pad_rows == "mean" else 0
    if not sharding.architecture.tied_head:
        return 0
    return {Task.PRETRAINING: padded, Task.GENERATION: sharding.sizes.vocab}.get(sharding.layout.task, 0)


def _shards(padded: Matrix, weight: Weight, sharding: Sharding, target: ArraySpec) -> Matrix:
    return Full(target.flat_shape) if sharding.is_uncorrected(weight) else split(padded, sharding.geometry(weight))


def _optimizer_steps(adam: Adam, source: str, weight: Weight, sharding: Sharding) -> Iterator[Step]:
    *moments, step = sharding.optimizer_specs(weight)
    geometry = sharding.geometry(weight)
    for matrices, target in zip((adam.first, adam.second), moments):
        shards = _shards(pad(matrices[weight.key], geometry, 0), weight, sharding, target)
        yield Step.plain(f"(moment of) {source}", shards, target, geometry.describe())
    yield Step.plain("(step)", Full((1, 1), adam.steps[weight.key]), step)


def check_qkv_bias(model: Model, sharding: Sharding) -> None:
    """Graphcore's 2D graph adds the wrong shard of the QKV bias, which only a zero bias survives."""
    if not sharding.layout.two_dimensional or sharding.mesh == (1, 1):
        return
    biases = (model.weights[weight.key] for weight in sharding.table if weight.param.dims == (QKV,))
    if not any(bias.read("float32").any() for bias in biases):
        return
    correction = "group qkv_bias by tp1, not tp2 (see docs/layouts.md)"
    if sharding.uncorrected_bias:
        raise GptmapError(
            "The session's qkv_bias has the shape of Graphcore's uncorrected 2D graph, "
            f"which cannot hold the model's non-zero QKV bias.\nCorrect the graph: {correction}."
        )
    warn(f"The QKV bias is not zero, and Graphcore's 2D graph adds the wrong shard of it. The graph must {correction}.")


def under_state_names(steps: list[Step], sharding: Sharding) -> list[Step]:
    return [
        replace(step, targets=tuple(replace(spec, name=sharding.state_name(spec.name)) for spec in step.targets))
        for step in steps
    ]
