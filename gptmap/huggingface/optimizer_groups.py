"""Naming the parameters of torch's Adam state, which mostly has only numbers for them."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple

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
    by_name = _stated_names(saved, parameters, architecture)
    if by_name:
        return by_name
    groups = [group["params"] for group in saved.groups if group["params"]]
    keys, sizes = [key for group in groups for key in group], [len(group) for group in groups]
    orders = [[list(parameters)]]
    for is_spared in SPARED:
        spared = [name for name, parameter in parameters.items() if is_spared(name, parameter)]
        decayed = [name for name, parameter in parameters.items() if not is_spared(name, parameter)]
        orders += [[decayed, spared], [spared, decayed]]
    candidates: list[Grouping] = []
    for order in orders:
        grouping = dict(zip(keys, (name for names in order for name in names)))
        if [len(names) for names in order] == sizes and grouping not in candidates:
            candidates.append(grouping)
    if len(candidates) > 1:
        candidates = [grouping for grouping in candidates if _shapes_agree(saved, grouping, parameters)]
    if len(candidates) == 1 or (candidates and not saved.state):
        return candidates[0]
    matrices = sum(len(parameter.shape) == 2 for parameter in parameters.values())
    may_be_tied = len(keys) == len(parameters) - 1 and architecture.conventions.head in parameters
    raise GptmapError(
        f"The optimizer's groups hold {sizes} parameters, so their names are ambiguous.\n"
        f"gptmap knows one group of all {len(parameters)} in the model's order, or two: the {matrices} matrices and "
        "the rest, or the biases and the rest."
        + ("\nIf the model ties its head, one Adam state cannot serve the IPU's two variables." if may_be_tied else "")
    )


def _stated_names(saved: SavedAdam, parameters: Parameters, architecture: Architecture) -> Grouping:
    """From the state's own keys, as FSDP has them, or from `param_names`. Empty unless they name each one once."""
    stated: dict[object, object] = {key: key for key in saved.state if isinstance(key, str)}
    if not stated:
        for group in saved.groups:
            stated.update(zip(group["params"], group.get("param_names", group["params"])))
    conventions, grouping = architecture.conventions, {}
    for key, name in stated.items():
        parts = names_of(architecture).split(str(name))
        own = conventions.copies.get(parts[1], parts[1]) if parts else str(name)
        is_tied_head = own == conventions.head and own not in parameters
        grouping[key] = architecture.embedding_name if is_tied_head else own
    if sorted(grouping.values()) == sorted(parameters):
        return grouping
    if any(isinstance(key, str) for key in saved.state):
        odd = sorted(set(grouping.values()) ^ set(parameters)) or sorted(grouping.values())
        raise GptmapError(f"The optimizer's state is not that of the model's parameters: they differ in {odd[0]}.")
    return {}


def _shapes_agree(saved: SavedAdam, grouping: Grouping, parameters: Parameters) -> bool:
    for key, name in grouping.items():
        state = saved.state.get(key)
        if state and tuple(getattr(state.get("exp_avg"), "shape", ())) != parameters[name].shape:
            return False
    return True
