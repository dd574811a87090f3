"""Writing optimizer.pt for an AdamW over two groups: the matrices, then biases and layer norms."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from gptmap.errors import GptmapError, warn
from gptmap.formats.torch_writer import TorchContainer
from gptmap.huggingface.table import hf_shapes
from gptmap.huggingface.writer import tensor_steps
from gptmap.model.logical import Adam, Model
from gptmap.running.steps import FolderPlan

ASSUMED = {"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
SWITCHES = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}


def plan_optimizer(model: Model, given: Mapping[str, Any]) -> FolderPlan:
    """`given` holds the hyperparameters that the user chose."""
    adam = model.adam
    if adam is None:
        raise GptmapError("The checkpoint has no optimizer state. Leave out --optimizer.")
    shapes, groups = hf_shapes(model.config, model.layout), _groups(adam, given)
    first = tensor_steps(model, adam.first, "float32", ".exp_avg")
    second = tensor_steps(model, adam.second, "float32", ".exp_avg_sq")
    arrays = {name: (a.targets[0], b.targets[0]) for name, a, b in zip(shapes, first, second)}
    counts = {name: adam.steps[weight.key] for weight in model.table for name in weight.hf}
    members = [[name for name, shape in shapes.items() if len(shape) == rank] for rank in (2, 1)]
    numbers = {name: number for number, name in enumerate(members[0] + members[1])}

    state = {}
    for name, number in numbers.items():
        exp_avg, exp_avg_sq = arrays[name]
        state[number] = {"step": np.array(counts[name], np.float32), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    listed = [{**group, "params": [numbers[name] for name in names]} for group, names in zip(groups, members)]
    return FolderPlan(first + second, [TorchContainer("optimizer.pt", {"state": state, "param_groups": listed})])


def _groups(adam: Adam, given: Mapping[str, Any]) -> Sequence[dict[str, Any]]:
    """load_state_dict overwrites an optimizer's hyperparameters, so they must all be there."""
    if not all(value >= 0 for key, value in given.items() if key != "betas"):
        raise GptmapError("--lr, --eps and --weight-decay cannot be negative.")
    if "betas" in given and not (len(given["betas"]) == 2 and all(0 <= beta < 1 for beta in given["betas"])):
        raise GptmapError("--betas takes two numbers from 0 up to, but not including, 1.")
    kept = adam.groups or [{}, {"weight_decay": 0.0}]
    assumed = {key: value for key, value in ASSUMED.items() if key not in given and key not in kept[0]}
    if assumed:
        values = ", ".join(f"{key} = {value}" for key, value in assumed.items())
        warn(f"The checkpoint records no hyperparameters. Assumed {values}; see --lr, --betas, --eps, --weight-decay.")
    groups = [{**SWITCHES, **ASSUMED, **own, **given} for own in kept]
    groups[1]["weight_decay"] = kept[1].get("weight_decay", 0.0)
    for group in groups:
        group["betas"] = tuple(group["betas"])
        if "lr" in given and "initial_lr" in group:
            group["initial_lr"] = given["lr"]
    return groups
