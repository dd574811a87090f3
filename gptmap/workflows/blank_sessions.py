"""The variables of a session before any weights are loaded."""

from __future__ import annotations

import numpy as np

from gptmap.huggingface.configs import FoundConfig
from gptmap.huggingface.tokenizer import with_counted_tokens
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.splitting import constant_steps, offset_steps
from gptmap.ipu.target import Target
from gptmap.model.arithmetic import check_possible
from gptmap.model.logical import Model
from gptmap.model.rows import Role
from gptmap.running.executor import Executor
from gptmap.tensors.sampling import DEFAULT_SEED


def blank_variables(found: FoundConfig, target: Target, with_optimizer: bool) -> tuple[Sharding, dict[str, np.ndarray]]:
    """Weights are zero, but for a score head, which the application draws. The names are the state's."""
    config, classifier = found.config, found.config.architecture.classifier
    layout = target.choose_layout(config, config.default_layout)
    check_possible(config.departures(layout))
    model = Model(config, layout, {})
    if classifier and layout.classifies:
        model = Model(with_counted_tokens(config, found.companions), layout, {})
        model = classifier.from_model(model, target.filling.classes, DEFAULT_SEED)
    sharding = target.sharding(model.config, layout, ("float32", "float32") if with_optimizer else None)
    arrays = {name: np.zeros(spec.shape, spec.dtype) for name, spec in sharding.variables().items()}
    offsets = [step for weight in sharding.table for step in offset_steps(weight, sharding)]
    arrays.update(Executor().to_arrays(offsets + constant_steps(sharding)))
    for weight in sharding.table:
        if weight.role is Role.SCORE:
            arrays[weight.variable] = model.weights[weight.key].read(sharding.dtype)
    return sharding, {sharding.state_name(name): array for name, array in arrays.items()}
