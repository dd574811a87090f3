"""Naming the parameters of torch's Adam state, which mostly has only numbers for them."""

from __future__ import annotations

from itertools import chain
from typing import Callable, Iterator, Mapping, NamedTuple

from gptmap.errors import GptmapError
from gptmap.huggingface.naming import names_of
from gptmap.huggingface.optimizer_files import SavedAdam
from gptmap.model.architecture import Architecture
from gptmap.model.rows import Role


class Parameter(NamedTuple):
    shape: tuple[int, ...]  # as it is stored
    role: Role


Parameters = Mapping[str, Parameter]  # in the model's order
Grouping = Mapping[object, str]  # from each key of the optimizer's state to a parameter's name

# The usual ways of sparing parameters from weight decay. transformers' Trainer has the second.
SPARED: tuple[Callable[[str, Parameter], bool], ...] = (
    lambda name, parameter: len(parameter.shape) == 1,
    lambda name, parameter: len(parameter.shape) == 1 or "bias" in name,
    lambda name, parameter: "bias" in name,
)


def name_parameters(saved: SavedAdam, parameters: Parameters, architecture: Architecture) -> Grouping:
    return _by_stated_names(saved, parameters, architecture) or _by_position(saved, parameters, architecture)


def _by_stated_names(saved: SavedAdam, parameters: Parameters, architecture: Architecture) -> Grouping:
    """From the state's own keys, as FSDP has them, or from `param_names`. Empty unless they name each one once."""
    stated: dict[object, object] = {key: key for key in saved.state if isinstance(key, str)}
    is_keyed_by_name = bool(stated)
    if not is_keyed_by_name:
        for group in saved.groups:
            stated.update(zip(group["params"], group.get("param_names", group["params"])))
    grouping = {key: _parameter_name(str(name), parameters, architecture) for key, name in stated.items()}
    if sorted(grouping.values()) == sorted(parameters):
        return grouping
    if is_keyed_by_name:
        odd = sorted(set(grouping.values()) ^ set(parameters)) or sorted(grouping.values())
        raise GptmapError(f"The optimizer's state is not that of the model's parameters: they differ in {odd[0]}.")
    return {}


def _parameter_name(stated: str, parameters: Parameters, architecture: Architecture) -> str:
    conventions, split = architecture.conventions, names_of(architecture).split(stated)
    name = conventions.copies.get(split.name, split.name) if split else stated
    is_tied_head = name == conventions.head and name not in parameters
    return architecture.embedding_name if is_tied_head else name


def _by_position(saved: SavedAdam, parameters: Parameters, architecture: Architecture) -> Grouping:
    """The one usual grouping that has groups of these sizes, and moments of these shapes."""
    groups = [group["params"] for group in saved.groups if group["params"]]
    keys, sizes = list(chain(*groups)), [len(group) for group in groups]
    if len(set(keys)) < len(keys):
        raise GptmapError("The optimizer's groups list a parameter twice, so their names are ambiguous.")
    fitting = {tuple(chain(*usual)): None for usual in _usual_groups(parameters) if list(map(len, usual)) == sizes}
    candidates = [dict(zip(keys, names)) for names in fitting]
    if len(candidates) > 1:
        candidates = [grouping for grouping in candidates if _shapes_agree(saved, grouping, parameters)]
    if len(candidates) == 1 or (candidates and not saved.state):
        return candidates[0]
    raise _ambiguous(sizes, parameters, architecture)


def _usual_groups(parameters: Parameters) -> Iterator[list[list[str]]]:
    yield [list(parameters)]
    for is_spared in SPARED:
        spared = [name for name, parameter in parameters.items() if is_spared(name, parameter)]
        decayed = [name for name, parameter in parameters.items() if not is_spared(name, parameter)]
        yield [decayed, spared]
        yield [spared, decayed]


def _ambiguous(sizes: list[int], parameters: Parameters, architecture: Architecture) -> GptmapError:
    matrices = sum(len(parameter.shape) == 2 for parameter in parameters.values())
    message = (
        f"The optimizer's groups hold {sizes} parameters, so their names are ambiguous.\n"
        f"gptmap knows one group of all {len(parameters)} in the model's order, or two: the {matrices} matrices and "
        "the rest, or the biases and the rest."
    )
    if sum(sizes) == len(parameters) - 1 and architecture.conventions.head in parameters:
        message += "\nIf the model ties its head, one Adam state cannot serve the IPU's two variables."
    return GptmapError(message)


def _shapes_agree(saved: SavedAdam, grouping: Grouping, parameters: Parameters) -> bool:
    for key, name in grouping.items():
        state = saved.state.get(key)
        if state and tuple(getattr(state.get("exp_avg"), "shape", ())) != parameters[name].shape:
            return False
    return True
