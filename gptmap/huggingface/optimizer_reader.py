"""From torch's Adam state to the logical model's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Mapping, NamedTuple, Sequence

from gptmap.errors import GptmapError, warn
from gptmap.formats.stored import FLOATS, Stored
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.assembling import assemble
from gptmap.huggingface.key_check import own_layout
from gptmap.huggingface.optimizer_files import MOMENTS, SavedAdam, as_adam_state, number, open_optimizer
from gptmap.huggingface.optimizer_groups import Grouping, Parameter, Parameters, name_parameters
from gptmap.huggingface.regularising import Flipped, Source, zeros
from gptmap.kinds import TorchLike
from gptmap.model.config import ModelConfig
from gptmap.model.layout import Layout
from gptmap.model.logical import Adam, Model
from gptmap.model.rows import Role
from gptmap.report import Report

RATES = ("lr", "initial_lr", "eps", "weight_decay")
LARGEST_STEP = 2**24  # that float32 counts exactly


class ParameterState(NamedTuple):
    """The moments lie as the source's tensor of that name does."""

    exp_avg: Stored
    exp_avg_sq: Stored
    step: float

    def flipped(self) -> ParameterState:
        return ParameterState(Flipped(self.exp_avg), Flipped(self.exp_avg_sq), self.step)


@dataclass(frozen=True)
class NamedAdam:
    saved: SavedAdam
    states: Mapping[str, ParameterState]  # empty if the optimizer has made no step
    groups: Sequence[Mapping[str, object]]  # see Adam


def parameters_of(config: ModelConfig, layout: Layout) -> dict[str, Parameter]:
    table = config.architecture.table
    roles = {name: weight.role for weight in table.weights(layout, config.sizes["layers"]) for name in weight.hf}
    return {name: Parameter(shape, roles[name]) for name, shape in table.hf_shapes(layout, config.sizes).items()}


def read_named_adam(source: Source, layout: Layout, optimizer: TorchLike) -> NamedAdam:
    """The state of each of the source's parameters. `layout` is the destination's."""
    parameters, saved = _own_parameters(source, layout), open_optimizer(optimizer, source.torch_files)
    with as_adam_state():
        grouping = name_parameters(saved, parameters, source.config.architecture)
        states = _states(saved, grouping, parameters, source) if saved.state else {}
        return NamedAdam(saved, states, _hyperparameters(saved, grouping, parameters))


def with_optimizer(model: Model, source: Source, optimizer: TorchLike) -> Model:
    named = read_named_adam(source, model.layout, optimizer)
    adam = _assembled(named.states, model) if named.states else Adam.fresh(model.weights)
    run_steps = named.saved.trainer_state["global_step"] if named.saved.trainer_state else None
    origin = model.origin.including(*named.saved.files) if named.saved.files else replace(model.origin, in_memory=True)
    return replace(model, adam=replace(adam, groups=named.groups, run_steps=run_steps), origin=origin)


def _own_parameters(source: Source, layout: Layout) -> Parameters:
    """Those that the source was trained with, in the shapes in which it stores them."""
    config, architecture = source.config, source.config.architecture
    head = architecture.conventions.head
    parameters = parameters_of(config, own_layout(source))
    if config.is_tied or head in source.implied:
        if layout.predicts_tokens and not architecture.head_is_tied:
            raise GptmapError("The model ties its head and the IPU does not, so one Adam state cannot serve both.")
        parameters.pop(head, None)
    elif architecture.head_is_tied and head in source.tensors:
        parameters[head] = Parameter(source.tensors[head].shape, Role.HEAD)
    for name in source.flipped:
        parameters[name] = parameters[name]._replace(shape=parameters[name].shape[::-1])
    return {name: parameter for name, parameter in parameters.items() if name not in source.implied}


def _states(saved: SavedAdam, grouping: Grouping, parameters: Parameters, source: Source) -> dict[str, ParameterState]:
    report, states = Report(), {name: _unmoved(name, source.tensors[name].shape) for name in source.implied}
    for key, name in grouping.items():
        if not saved.state.get(key):
            report.missing.append(name)
            continue
        state = _parameter_state(name, saved.state[key])
        for moment in (state.exp_avg, state.exp_avg_sq):
            report.compare(moment.name, moment.shape, parameters[name].shape)
        states[name] = state.flipped() if name in source.flipped else state
    report.raise_any("The optimizer state does not fit the model's parameters.")
    return states


def _unmoved(name: str, shape: tuple[int, ...]) -> ParameterState:
    return ParameterState(zeros(name, shape), zeros(name, shape), step=0.0)


def _parameter_state(name: str, state: Mapping[str, object]) -> ParameterState:
    first, second = (_moment(f"{kind} of {name}", state[kind]) for kind in MOMENTS)
    return ParameterState(first, second, number(state["step"]))


def _moment(name: str, value: object) -> Stored:
    moment = as_stored(name, value)
    if moment is None or moment.dtype not in FLOATS:
        raise GptmapError(f"{name} is no dense tensor of floats. Gather the optimizer's state, and save it again.")
    return moment


def _assembled(states: Mapping[str, ParameterState], model: Model) -> Adam:
    first, second, steps, sizes = {}, {}, {}, model.config.sizes
    for weight in model.table:
        if weight.key in model.weights:
            own = {name: states[name] for name in weight.hf}
            steps[weight.key] = _shared_step(own)
            first[weight.key] = assemble(weight, {name: state.exp_avg for name, state in own.items()}, sizes)
            second[weight.key] = assemble(weight, {name: state.exp_avg_sq for name, state in own.items()}, sizes)
    return Adam(first, second, steps)


def _shared_step(states: Mapping[str, ParameterState]) -> float:
    """Of the parameters that make one variable."""
    names, counts = ", ".join(states), sorted({state.step for state in states.values()})
    if len(counts) > 1:
        raise GptmapError(f"{names} are one variable on the IPU, but their step counts differ: {counts}.")
    if not 0 <= counts[0] <= LARGEST_STEP:
        raise GptmapError(
            f"The step count of {names} is {counts[0]}; the IPU's float32 counts from 0 to {LARGEST_STEP:,}."
        )
    return counts[0]


def _hyperparameters(saved: SavedAdam, grouping: Grouping, parameters: Parameters) -> list[dict[str, object]]:
    """Of the matrices, then of the biases or, without any, of the norms. Empty if groups divide either."""
    roles = {parameter.role for parameter in parameters.values()}
    result = []
    for role in (Role.MATRIX, Role.BIAS if Role.BIAS in roles else Role.GAIN):
        keys = {key for key, name in grouping.items() if parameters[name].role is role}
        groups = [group for group in saved.groups if keys.intersection(group["params"])] or saved.groups
        settings = [_settings(group) for group in groups]
        if not settings or any(entry != settings[0] for entry in settings):
            warn("The optimizer's groups are not the usual two, so its hyperparameters are not kept.")
            return []
        result.append(settings[0])
    return result


def _settings(group: Mapping[str, Any]) -> dict[str, object]:
    first, second = group["betas"]
    rates = {key: number(group[key]) for key in RATES if key in group}
    return {**rates, "betas": [number(first), number(second)]}
