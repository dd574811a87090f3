"""Writing the state dict of torch's AdamW."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from gptmap.errors import GptmapError, command, option, warn
from gptmap.execution.steps import FolderPlan
from gptmap.formats.torch_writer import TorchContainer
from gptmap.huggingface.assembly import tensor_steps
from gptmap.huggingface.optimizer_reader import MOMENTS, Grouping, parameters_of
from gptmap.model.unsharded import AdamState, Model

OPTIMIZER_FILE = "optimizer.pt"
ASSUMED = {"betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
SWITCHES = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}


@dataclass(frozen=True)
class Hyperparameters:
    """The optimizer settings that the user gave for an export. None means that a setting was not given."""

    lr: float | None = None
    betas: Sequence[float] | None = None
    eps: float | None = None
    weight_decay: float | None = None

    def given(self) -> dict[str, object]:
        """Validate the settings that were given, and return them under torch's keys."""
        numbers = {"lr": self.lr, "eps": self.eps, "weight_decay": self.weight_decay}
        given: dict[str, object] = {name: _checked(name, value) for name, value in numbers.items() if value is not None}
        if self.betas is not None:
            if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
                raise GptmapError(f"{option('betas')} takes two numbers from 0 up to, but not including, 1.")
            given["betas"] = tuple(map(float, self.betas))
        return given


def _checked(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise GptmapError(f"{option(name)} must be a number, and cannot be negative.")
    return float(value)


class OptimizerForm(NamedTuple):
    """Everything about a saved optimizer except its tensors, such as its parameter groups and their settings."""

    grouping: Grouping
    groups: Sequence[Mapping[str, object]]
    file: str = OPTIMIZER_FILE
    has_int_steps: bool = False  # as older optimizers have, in place of tensors
    moment_keys: tuple[str, str] = MOMENTS


def adam_of(model: Model) -> AdamState:
    if model.adam is None:
        raise GptmapError(
            f"The checkpoint has no optimizer state. Leave out {option('optimizer', True)} and {option('like')}."
        )
    if not all(0 <= step < math.inf for step in model.adam.steps.values()):
        raise GptmapError(f"The checkpoint has a step count that is negative or not finite. See {command('inspect')}.")
    return model.adam


def trained_with(model: Model, settings: Mapping[str, object]) -> Model:
    """Copy the betas and the weight decay of the IPU run's preset into the model's optimizer settings."""
    adam = adam_of(model)
    matrices, vectors = adam.groups or [{}, {"weight_decay": 0.0}]
    common = {"eps": ASSUMED["eps"]}
    groups = [{**common, **matrices, **settings}, {**common, **vectors, "betas": settings["betas"]}]
    return replace(model, adam=replace(adam, groups=groups))


def plan_usual_optimizer(model: Model, chosen: Hyperparameters) -> FolderPlan:
    """Describe an optimizer.pt with two parameter groups: the matrices first, then the biases and norms."""
    matrix_settings, vector_settings = _usual_settings(adam_of(model), chosen.given())
    parameters = parameters_of(model.config, model.layout)
    matrices = [name for name, parameter in parameters.items() if len(parameter.shape) == 2]
    vectors = [name for name, parameter in parameters.items() if len(parameter.shape) == 1]
    groups = [
        {**matrix_settings, "params": list(range(len(matrices)))},
        {**vector_settings, "params": list(range(len(matrices), len(parameters)))},
    ]
    return plan_optimizer(model, OptimizerForm(dict(enumerate(matrices + vectors)), groups))


def plan_optimizer(model: Model, form: OptimizerForm) -> FolderPlan:
    adam = adam_of(model)
    first = tensor_steps(model, adam.first, "float32", ".exp_avg")
    second = tensor_steps(model, adam.second, "float32", ".exp_avg_sq")
    counts = {name: adam.steps[weight.key] for weight in model.table for name in weight.hf}
    state = {
        key: {
            "step": int(counts[name]) if form.has_int_steps else np.array(counts[name], np.float32),
            form.moment_keys[0]: first[name].targets[0],
            form.moment_keys[1]: second[name].targets[0],
        }
        for key, name in form.grouping.items()
    }
    container = TorchContainer(form.file, {"state": state, "param_groups": list(form.groups)})
    return FolderPlan(form.file, [*first.values(), *second.values()], [container])


def _usual_settings(adam: AdamState, given: Mapping[str, object]) -> Sequence[dict[str, Any]]:
    """Return all of Adam's settings for an export, once for the weight matrices and once for everything else.

    They must be complete, because `load_state_dict` replaces all of the user's settings.
    """
    kept: Sequence[Mapping[str, object]] = adam.groups or [{}, {"weight_decay": 0.0}]
    if "lr" not in given and not all("lr" in group for group in kept):
        raise GptmapError(
            f"Loading {OPTIMIZER_FILE} replaces your optimizer's learning rate, and the checkpoint records none.\n"
            f"Give it with {option('lr')}, or name the run that it continues with {option('like')}."
        )
    assumed = {key: value for key, value in ASSUMED.items() if key not in given and key not in kept[0]}
    if assumed:
        values = ", ".join(f"{key} = {value}" for key, value in assumed.items())
        warn(f"The checkpoint records no hyperparameters. Assumed {values}; see {', '.join(map(option, assumed))}.")
    groups: list[dict[str, Any]] = [{**SWITCHES, **ASSUMED, **own, **given} for own in kept]
    groups[1]["weight_decay"] = kept[1].get("weight_decay", 0.0)
    for group in groups:
        group["betas"] = tuple(group["betas"])
        if "lr" in given and "initial_lr" in group:
            group["initial_lr"] = given["lr"]
    return groups
