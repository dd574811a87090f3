"""A freshly initialised model as a source."""

from __future__ import annotations

from dataclasses import replace

from gptmap.model.config import ModelConfig
from gptmap.model.conventions import HeadTie
from gptmap.model.dims import matrix_shape
from gptmap.model.layout import Layout
from gptmap.model.logical import Model, Origin
from gptmap.model.rows import Role
from gptmap.tensors.matrix import Full, Leaf, Matrix
from gptmap.tensors.sampling import RandomArray


def initial_model(config: ModelConfig, layout: Layout, seed: int) -> Model:
    """Random matrices, unit gains and zero biases. A score head is left to the family's classifier."""
    model = Model(config, layout, {}, origin=Origin(reading=f"initialised with seed {seed}"))
    is_tied = config.is_tied and config.architecture.conventions.tie is HeadTie.WHILE_EQUAL
    embedding_key = next(weight.key for weight in model.table if weight.role is Role.WORD_EMBEDDING)
    weights: dict[str, Matrix] = {}
    for weight in model.table:
        shape = matrix_shape(weight.dims, config.sizes)
        if weight.role in (Role.SCORE, Role.SCORE_BIAS):
            continue
        if weight.role is Role.HEAD and is_tied:
            weights[weight.key] = weights[embedding_key].T
        elif len(weight.dims) == 2:
            weights[weight.key] = Leaf(RandomArray(weight.key, shape, seed))
        else:
            weights[weight.key] = Full(shape, 1 if weight.role is Role.GAIN else 0)
    return replace(model, weights=weights)
