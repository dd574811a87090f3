"""A freshly initialised model as a source."""

from __future__ import annotations

from gptmap.model.config import ModelConfig
from gptmap.model.logical import Model, Origin
from gptmap.model.table import CLASSES, Layout
from gptmap.tensors.matrix import Full, Leaf, Matrix
from gptmap.tensors.sampling import RandomArray


def initial_model(config: ModelConfig, layout: Layout, seed: int) -> Model:
    """Random matrices, unit layer norms and zero biases. A score head is left to `as_classifier`."""
    weights: dict[str, Matrix] = {}
    for weight in config.architecture.weights(layout, config.sizes.layers):
        if CLASSES in weight.param.dims:
            continue
        shape = config.sizes.shape(weight.param.dims)
        if len(shape) == 2:
            weights[weight.key] = Leaf(RandomArray(weight.key, shape, seed))
        else:
            weights[weight.key] = Full((1, shape[0]), 1 if weight.key.endswith(".weight") else 0)
    return Model(config, layout, weights, origin=Origin(reading=f"initialised with seed {seed}"))
