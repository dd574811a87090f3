"""A freshly initialised model as a source."""

from __future__ import annotations

from gptmap.engine.matrix import Full, Leaf, Matrix
from gptmap.engine.model import Model, Origin
from gptmap.engine.sampling import RandomArray
from gptmap.models.config import ModelConfig
from gptmap.models.table import CLASSES, Layout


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
