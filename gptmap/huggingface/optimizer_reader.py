"""Reading the state of torch's Adam: finding it, matching it to the model's parameters, and converting its moments."""

from __future__ import annotations

import math
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

from gptmap import limits
from gptmap.architectures import MODEL_TYPES
from gptmap.errors import GptmapError, option, warn
from gptmap.formats.diagnosis import weights_format
from gptmap.formats.documents import read_json
from gptmap.formats.run_listing import refuse_run_folder
from gptmap.formats.sharded import Reader, find_shards, read_shards
from gptmap.formats.sharded.shards import Shards
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import FLOATS, LazyArray, as_stored
from gptmap.huggingface.assembly import assemble
from gptmap.huggingface.state_dict import HfStateDict, TransposedArray, own_layout, zeros
from gptmap.huggingface.tensor_names import names_of
from gptmap.huggingface.weight_files import is_tensor, read_saved
from gptmap.kinds import HasStateDict, PathLike, TorchLike
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.table import Layout, Role
from gptmap.model.unsharded import AdamState, Model
from gptmap.report import Report

OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "latest_optimizer.pt")
TRAINING_FILES = ("training_state.pt", "ckpt.pt")  # which hold an optimizer among other things
TRAINER_STATE = "trainer_state.json"
SEARCH_DEPTH = 3
MOMENTS = ("exp_avg", "exp_avg_sq")
# bitsandbytes has its own names for the moments, and its newer releases keep them in a dict under one key.
BITSANDBYTES_MOMENTS = ("state1", "state2")
BITSANDBYTES_KEY = "__bnb_optimizer_quant_state__"
SUPPORTED = "gptmap carries the state of torch.optim.Adam and AdamW."
Grouping = Mapping[object, str]  # from each key of the optimizer's state to a parameter's name

# The usual ways of exempting parameters from weight decay. transformers' Trainer has the second.
DECAY_EXEMPTIONS: tuple[Callable[[str, TorchParameter], bool], ...] = (
    lambda name, parameter: len(parameter.shape) == 1,
    lambda name, parameter: len(parameter.shape) == 1 or "bias" in name,
    lambda name, parameter: "bias" in name,
)

RATES = ("lr", "initial_lr", "eps", "weight_decay")
LARGEST_STEP = 2**24  # that float32 counts exactly


@dataclass(frozen=True)
class SavedAdam:
    """A saved torch optimizer: its state dict, the files that it was read from, and any `trainer_state.json`."""

    groups: Sequence[Mapping[str, Any]]
    state: Mapping[object, Any]  # by each parameter's number or name
    files: tuple[SourceFile, ...] = ()
    folder: Path | None = None  # if it was given as a run's folder
    trainer_state: Mapping[str, Any] | None = None
    has_own_model: bool = False  # its model is a script's own class, and not transformers'
    moment_keys: tuple[str, str] = MOMENTS  # what its file calls the two moments
    shards: Shards | None = None


@contextmanager
def as_adam_state() -> Iterator[None]:
    """Return a context that reports lookup and type errors as "this optimizer is not Adam"."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        if isinstance(error, GptmapError):
            raise
        raise GptmapError(f"The optimizer state is not that of torch.optim.Adam or AdamW ({error!r}).") from error


def open_optimizer(optimizer: TorchLike, source: HfStateDict | None = None) -> SavedAdam:
    """Open an optimizer's state from a file, a folder, a state dict or a live optimizer.

    If the state is in the same file as the model in `source`, that file is not read again.
    """
    if not isinstance(optimizer, (str, os.PathLike)):
        saved = optimizer.state_dict() if isinstance(optimizer, HasStateDict) else optimizer
        return _adam_in(saved, "The optimizer state")
    path = Path(os.path.expanduser(optimizer))
    read_already = source.origin.torch_files if source else ()
    if not path.is_dir():
        return _read_file(SourceFile(path), read_already)
    if sharded := _sharded_optimizer(path):
        shards = (source.read_shards if source else read_shards)(*sharded)
        adam = replace(_adam_in(shards.optimizer(), str(shards.folder)), files=shards.files, shards=shards)
    else:
        adam = _read_file(SourceFile(_file_in(path)), read_already)
    adam = replace(adam, folder=path)
    return _with_trainer_state(adam, path / TRAINER_STATE) if (path / TRAINER_STATE).is_file() else adam


def _sharded_optimizer(folder: Path) -> tuple[Reader, Path] | None:
    has_whole_one = any((folder / name).exists() for name in OPTIMIZER_FILES)
    return None if has_whole_one else find_shards(folder, for_optimizer=True)


def is_sharded(optimizer: PathLike) -> bool:
    """Whether this is the folder of a run whose optimizer is stored in shards."""
    path = Path(os.path.expanduser(optimizer))
    return path.is_dir() and _sharded_optimizer(path) is not None


def number(value: object) -> float:
    """Convert a step count or a learning rate to a Python number. torch may hold it as a tensor."""
    tensor = as_stored("a number", value)
    plain = value if tensor is None or math.prod(tensor.shape) != 1 else tensor.read().item()
    if not isinstance(plain, Real) or not math.isfinite(plain):
        raise GptmapError(f"The optimizer has {str(plain)[:80]} where a step count or a rate should be.\n{SUPPORTED}")
    return float(plain)


def _read_file(file: SourceFile, read_already: Collection[SourceFile]) -> SavedAdam:
    if weights_format(file) != "torch":
        raise GptmapError(f"{file.path} is a safetensors file, which cannot hold an optimizer's state dict.")
    is_read_already = any(file.path.samefile(other.path) for other in read_already)
    return replace(_adam_in(read_saved(file, is_read_already), str(file.path)), files=(file,))


def _with_trainer_state(adam: SavedAdam, path: Path) -> SavedAdam:
    file = SourceFile(path)
    trainer_state = read_json(path, limits.LOG_BYTES)
    steps = trainer_state.get("global_step")
    if type(steps) is not int or steps < 0:
        raise GptmapError(f"global_step in {path} is {steps!r}; it must be a count of steps.")
    return replace(adam, files=(*adam.files, file), trainer_state=trainer_state)


def _file_in(folder: Path) -> Path:
    for name in (*OPTIMIZER_FILES, *TRAINING_FILES):
        if (folder / name).exists():
            return folder / name
    refuse_run_folder(folder)
    raise GptmapError(f"{folder} holds no optimizer: none of {', '.join(OPTIMIZER_FILES)}. Name its file.")


def _state_dicts(saved: object, depth: int = SEARCH_DEPTH) -> Iterator[Mapping[str, Any]]:
    if isinstance(saved, Mapping) and "state" in saved and "param_groups" in saved:
        yield saved
    elif depth and isinstance(saved, (Mapping, list, tuple)):
        for inner in saved.values() if isinstance(saved, Mapping) else saved:
            yield from _state_dicts(inner, depth - 1)


def _only_state_dict(saved: object, where: str) -> Mapping[str, Any]:
    state_dicts = list(_state_dicts(saved))
    if isinstance(saved, Mapping) and len(state_dicts) > 1:  # a scheduler's state may hold the optimizer's again
        state_dicts = list(_state_dicts(saved.get("optimizer"))) or state_dicts
    if not state_dicts:
        raise GptmapError(f"{where} has no `state` and `param_groups`. Save optimizer.state_dict().")
    if len(state_dicts) > 1:
        raise GptmapError(f"{where} holds {len(state_dicts)} optimizers. Save the state dict of the model's own alone.")
    return state_dicts[0]


@as_adam_state()
def _adam_in(saved: object, where: str) -> SavedAdam:
    state_dict = _only_state_dict(saved, where)
    if "ipu_state" in state_dict:
        raise GptmapError(
            f"{where} is PopTorch's optimizer. Its moments are in ipu_state, under names that only its compiled graph "
            "knows, so they cannot be carried over.\nLeave it out, or start with fresh state."
        )
    groups = state_dict["param_groups"]
    state = state_dict["state"]
    if not isinstance(groups, (list, tuple)) or not all(map(_is_group, groups)) or not isinstance(state, Mapping):
        raise GptmapError(f"{where} is not the state dict of torch.optim.Adam or AdamW.")
    _check_variant([group for group in groups if group["params"]])
    state = {key: own and _unwrapped(own) for key, own in state.items()}
    is_bitsandbytes = any(BITSANDBYTES_MOMENTS[1] in own for own in state.values() if own)
    moment_keys = BITSANDBYTES_MOMENTS if is_bitsandbytes else MOMENTS
    usual_key = dict(zip(moment_keys, MOMENTS))
    state = {key: own and {usual_key.get(name, name): own[name] for name in own} for key, own in state.items()}
    _check_no_other_state(state)
    # apex's Adam counts the steps of a whole group.
    shared = {key: {"step": group["step"]} for group in groups if "step" in group for key in group["params"]}
    state = {key: own and {**shared.get(key, {}), **own} for key, own in state.items()}
    embedded = (entry.conventions.embedded_config(saved) for entry in MODEL_TYPES if isinstance(saved, Mapping))
    return SavedAdam(groups, state, has_own_model=any(embedded), moment_keys=moment_keys)


def _unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(state)
    flat.update(flat.pop(BITSANDBYTES_KEY, {}))
    return flat


def _is_group(group: object) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple))


def _check_no_other_state(state: Mapping[object, Any]) -> None:
    """Refuse an optimizer that keeps tensors other than Adam's two moments and its step."""
    for own in filter(None, state.values()):
        others = [str(key) for key, value in own.items() if is_tensor(value) and key not in (*MOMENTS, "step")]
        if others:
            raise GptmapError(f"The optimizer keeps {', '.join(others)}, so it is not Adam or AdamW.\n{SUPPORTED}")


def _check_variant(groups: Sequence[Mapping[str, Any]]) -> None:
    for group in groups:
        if "betas" not in group:
            raise GptmapError("The optimizer has no betas, so it is not Adam or AdamW.")
        for setting in ("amsgrad", "maximize"):
            if group.get(setting):
                raise GptmapError(f"The optimizer uses {setting}, which the IPU's Adam has no state for.")
    if any(group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in groups):
        warn("The optimizer adds weight decay to the gradient. The IPU's optimizer and the export are AdamW.")


class TorchParameter(NamedTuple):
    shape: tuple[int, ...]  # as it is stored
    role: Role


Parameters = Mapping[str, TorchParameter]  # in the model's order


def name_parameters(saved: SavedAdam, parameters: Parameters, model_type: ModelType) -> Grouping:
    """Find out which parameter each key of the optimizer's state belongs to."""
    return _by_stated_names(saved, parameters, model_type) or _by_position(saved, parameters, model_type)


def _by_stated_names(saved: SavedAdam, parameters: Parameters, model_type: ModelType) -> Grouping:
    """Name the parameters from the optimizer's own keys or its `param_names`. Return {} if it has no usable names."""
    stated: dict[object, object] = {key: key for key in saved.state if isinstance(key, str)}
    is_keyed_by_name = bool(stated)
    if not is_keyed_by_name:
        for group in saved.groups:
            stated.update(zip(group["params"], group.get("param_names", group["params"])))
    grouping = {key: _parameter_name(str(name), parameters, model_type) for key, name in stated.items()}
    if sorted(grouping.values()) == sorted(parameters):
        return grouping
    if is_keyed_by_name:
        odd = sorted(set(grouping.values()) ^ set(parameters)) or sorted(grouping.values())
        advice = f"\n{_frozen()}" if set(grouping.values()) < set(parameters) else ""
        raise GptmapError(
            f"The optimizer's state is not that of the model's parameters: they differ in {odd[0]}.{advice}"
        )
    return {}


def _parameter_name(stated: str, parameters: Parameters, model_type: ModelType) -> str:
    conventions = model_type.conventions
    split = names_of(model_type).split(stated)
    name = conventions.copies.get(split.name, split.name) if split else stated
    is_tied_head = name == conventions.head and name not in parameters
    return model_type.embedding_name if is_tied_head else name


def _by_position(saved: SavedAdam, parameters: Parameters, model_type: ModelType) -> Grouping:
    """Work out which parameter each entry of an optimizer's state belongs to, when the entries are only numbered.

    The usual ways to form parameter groups are tried, and exactly one must match the saved sizes and shapes.
    """
    groups = [group["params"] for group in saved.groups if group["params"]]
    keys = list(chain(*groups))
    sizes = [len(group) for group in groups]
    if len(set(keys)) < len(keys):
        raise GptmapError("The optimizer's groups list a parameter twice, so their names are ambiguous.")
    orders = model_type.conventions.parameter_orders(list(parameters))
    usual_groups = (usual for order in orders for usual in _usual_groups({name: parameters[name] for name in order}))
    fitting = {tuple(chain(*usual)): None for usual in usual_groups if list(map(len, usual)) == sizes}
    candidates = [dict(zip(keys, names)) for names in fitting]
    if len(candidates) > 1:
        candidates = [grouping for grouping in candidates if _shapes_agree(saved, grouping, parameters)]
    if len(candidates) == 1 or (candidates and not saved.state):
        return candidates[0]
    raise _ambiguous(sizes, parameters, model_type)


def _usual_groups(parameters: Parameters) -> Iterator[list[list[str]]]:
    yield [list(parameters)]
    for is_exempt in DECAY_EXEMPTIONS:
        exempt = [name for name, parameter in parameters.items() if is_exempt(name, parameter)]
        decayed = [name for name, parameter in parameters.items() if not is_exempt(name, parameter)]
        yield [decayed, exempt]
        yield [exempt, decayed]


def _frozen() -> str:
    return (
        "If the run had frozen parameters, its state cannot go on, since the IPU's scripts train every weight. "
        f"Leave out {option('optimizer')}, or pass {option('optimizer', 'fresh')}."
    )


def _ambiguous(sizes: list[int], parameters: Parameters, model_type: ModelType) -> GptmapError:
    matrices = sum(len(parameter.shape) == 2 for parameter in parameters.values())
    message = (
        f"The optimizer's groups hold {sizes} parameters, so their names are ambiguous.\n"
        f"gptmap knows one group of all {len(parameters)} in the model's order, or two: the {matrices} matrices and "
        "the rest, or the biases and the rest."
    )
    if sum(sizes) == len(parameters) - 1 and model_type.conventions.head in parameters:
        message += "\nIf the model ties its head, one Adam state cannot serve the IPU's two variables."
    if sum(sizes) < len(parameters):
        message += f"\n{_frozen()}"
    return GptmapError(message)


def _shapes_agree(saved: SavedAdam, grouping: Grouping, parameters: Parameters) -> bool:
    for key, name in grouping.items():
        state = saved.state.get(key)
        if state and tuple(getattr(state.get("exp_avg"), "shape", ())) != parameters[name].shape:
            return False
    return True


class ParameterState(NamedTuple):
    """Adam's two moments and its step count for one parameter. The moments have the parameter's shape."""

    exp_avg: LazyArray
    exp_avg_sq: LazyArray
    step: float

    def flipped(self) -> ParameterState:
        return ParameterState(TransposedArray(self.exp_avg), TransposedArray(self.exp_avg_sq), self.step)


class NamedAdam(NamedTuple):
    saved: SavedAdam
    states: Mapping[str, ParameterState]  # empty if the optimizer has made no step
    groups: Sequence[Mapping[str, object]]  # as in AdamState


def parameters_of(config: ModelConfig, layout: Layout) -> dict[str, TorchParameter]:
    table = config.model_type.table
    roles = {name: weight.role for weight in table.weights(layout, config.sizes["layers"]) for name in weight.hf}
    shapes = table.hf_shapes(layout, config.sizes)
    order = config.model_type.conventions.parameter_orders(list(shapes))[0]
    return {name: TorchParameter(shapes[name], roles[name]) for name in order}


def read_named_adam(source: HfStateDict, layout: Layout, optimizer: TorchLike) -> NamedAdam:
    """Read Adam's state for each of the source's parameters, and check that this layout can hold it."""
    parameters = _own_parameters(source, layout)
    saved = open_optimizer(optimizer, source)
    with as_adam_state():
        grouping = name_parameters(saved, parameters, source.config.model_type)
        states = _states(saved, grouping, parameters, source) if saved.state else {}
        return NamedAdam(saved, states, _hyperparameters(saved, grouping, parameters))


def with_optimizer(model: Model, source: HfStateDict, optimizer: TorchLike) -> Model:
    """Return the model with a torch optimizer's state added to it."""
    named = read_named_adam(source, model.layout, optimizer)
    adam = _assembled(named.states, model) if named.states else AdamState.fresh(model.weights)
    run_steps = named.saved.trainer_state["global_step"] if named.saved.trainer_state else None
    origin = model.origin.including(*named.saved.files) if named.saved.files else replace(model.origin, in_memory=True)
    return replace(model, adam=replace(adam, groups=named.groups, run_steps=run_steps), origin=origin)


def _own_parameters(source: HfStateDict, layout: Layout) -> Parameters:
    """Return the source model's trainable tensors, with the shapes that they have in its files."""
    config = source.config
    model_type = source.config.model_type
    head = model_type.conventions.head
    parameters = parameters_of(config, own_layout(source))
    if config.is_tied or head in source.implied:
        if layout.predicts_tokens and not model_type.head_is_tied:
            raise GptmapError("The model ties its head and the IPU does not, so one Adam state cannot serve both.")
        parameters.pop(head, None)
    elif model_type.head_is_tied and head in source.tensors:
        parameters[head] = TorchParameter(source.tensors[head].shape, Role.HEAD)
    for name in source.flipped:
        parameters[name] = parameters[name]._replace(shape=parameters[name].shape[::-1])
    return {name: parameter for name, parameter in parameters.items() if name not in source.implied}


def _states(
    saved: SavedAdam, grouping: Grouping, parameters: Parameters, source: HfStateDict
) -> dict[str, ParameterState]:
    report = Report()
    states = {name: zero_state(name, source.tensors[name].shape) for name in source.implied}
    for key, name in grouping.items():
        if not saved.state.get(key):
            report.missing.append(name)
            continue
        state = _parameter_state(name, saved.state[key])
        for moment in (state.exp_avg, state.exp_avg_sq):
            report.compare(moment.name, moment.shape, parameters[name].shape)
        states[name] = state.flipped() if name in source.flipped else state
    report.raise_any("The optimizer state does not fit the model's parameters.", _frozen() if report.missing else "")
    return states


def zero_state(name: str, shape: tuple[int, ...]) -> ParameterState:
    return ParameterState(zeros(name, shape), zeros(name, shape), step=0.0)


def _parameter_state(name: str, state: Mapping[str, object]) -> ParameterState:
    first, second = (_moment(f"{kind} of {name}", state[kind]) for kind in MOMENTS)
    return ParameterState(first, second, number(state["step"]))


def _moment(name: str, value: object) -> LazyArray:
    moment = as_stored(name, value)
    if moment is None or moment.dtype not in FLOATS:
        raise GptmapError(f"{name} is no dense tensor of floats. Gather the optimizer's state, and save it again.")
    return moment


def _assembled(states: Mapping[str, ParameterState], model: Model) -> AdamState:
    first = {}
    second = {}
    steps = {}
    sizes = model.config.sizes
    for weight in model.table:
        if weight.key in model.weights:
            own = {name: states[name] for name in weight.hf}
            steps[weight.key] = _shared_step(own)
            first[weight.key] = assemble(weight, {name: state.exp_avg for name, state in own.items()}, sizes)
            second[weight.key] = assemble(weight, {name: state.exp_avg_sq for name, state in own.items()}, sizes)
    return AdamState(first, second, steps)


def _shared_step(states: Mapping[str, ParameterState]) -> float:
    """Return the step count of parameters that the IPU fuses into one variable. They must all have the same one."""
    names = ", ".join(states)
    counts = sorted({state.step for state in states.values()})
    if len(counts) > 1:
        raise GptmapError(f"{names} are one variable on the IPU, but their step counts differ: {counts}.")
    if not 0 <= counts[0] <= LARGEST_STEP:
        raise GptmapError(
            f"The step count of {names} is {counts[0]}; the IPU's float32 counts from 0 to {LARGEST_STEP:,}."
        )
    return counts[0]


def _hyperparameters(saved: SavedAdam, grouping: Grouping, parameters: Parameters) -> list[dict[str, object]]:
    """Return two sets of optimizer settings: those for the model's weight matrices, and those for its biases.

    Return [] if the settings vary within either kind.
    """
    roles = {parameter.role for parameter in parameters.values()}
    result = []
    for role in (Role.MATRIX, Role.BIAS if Role.BIAS in roles else Role.GAIN):
        keys = {key for key, name in grouping.items() if parameters[name].role is role}
        groups = [group for group in saved.groups if keys.intersection(group["params"])] or saved.groups
        settings = [group_settings(group) for group in groups]
        if not settings or any(entry != settings[0] for entry in settings):
            warn("The optimizer's groups are not the usual two, so its hyperparameters are not kept.")
            return []
        result.append(settings[0])
    return result


def group_settings(group: Mapping[str, Any]) -> dict[str, object]:
    first, second = group["betas"]
    rates = {key: number(group[key]) for key in RATES if key in group}
    return {**rates, "betas": [number(first), number(second)]}
