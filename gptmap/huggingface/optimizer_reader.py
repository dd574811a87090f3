"""Reading torch's Adam state, which has numbers where it should have names."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from gptmap.errors import GptmapError, warn
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import FLOATS, MemoryArray, Stored
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.files import OPTIMIZER_KEYS, load_torch
from gptmap.huggingface.names import HEAD, HEAD_BIAS, SCORE, Flipped, bare
from gptmap.huggingface.source import Source
from gptmap.huggingface.table import assemble, hf_shapes
from gptmap.model.logical import Adam, Model
from gptmap.model.table import Task
from gptmap.report import Report

HYPERPARAMETERS = ("lr", "initial_lr", "betas", "eps", "weight_decay")
MOMENTS = ("exp_avg", "exp_avg_sq")


def with_optimizer(model: Model, source: Source, optimizer: Any) -> Model:
    """`optimizer` is a path, a state dict or a live optimizer."""
    if isinstance(optimizer, (str, os.PathLike)):
        file = SourceFile(Path(os.path.expanduser(optimizer)))
        optimizer, origin = load_torch(file), replace(model.origin, files=(*model.origin.files, file))
    else:
        origin = replace(model.origin, in_memory=True)
    saved = _unwrap(optimizer.state_dict() if hasattr(optimizer, "state_dict") else optimizer)
    try:
        return replace(model, adam=_read_adam(saved, model, source), origin=origin)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise GptmapError(f"The optimizer state is not that of torch.optim.Adam or AdamW ({error!r}).") from error


def _unwrap(saved: Any) -> Mapping[str, Any]:
    if isinstance(saved, Mapping):
        for candidate in (saved, *(saved.get(key) for key in OPTIMIZER_KEYS)):
            if isinstance(candidate, Mapping) and {"state", "param_groups"} <= set(candidate):
                return candidate
    raise GptmapError("The optimizer state has no `state` and `param_groups`. Save optimizer.state_dict().")


def _read_adam(saved: Mapping[str, Any], model: Model, source: Source) -> Adam:
    groups, shapes = [group for group in saved["param_groups"] if group["params"]], _parameter_shapes(source)
    _check_variant(groups)
    names = _names(groups, saved["state"], shapes)
    settings = _hyperparameters(groups, names, shapes)
    if not saved["state"]:
        return replace(Adam.fresh(model.weights), groups=settings)
    numbers = {name: number for group, own in zip(groups, names) for number, name in zip(group["params"], own)}
    states = {name: saved["state"].get(number) for name, number in numbers.items()}
    report = Report(missing=[name for name in shapes if not states.get(name)])
    moments = [_moments(kind, states, shapes, source, report) for kind in MOMENTS]
    report.raise_any("The optimizer state does not fit the model's parameters.")

    table, steps = [weight for weight in model.table if weight.key in model.weights], {}
    for weight in table:
        counts = {float(_value(states[name]["step"])) if name in states else 0.0 for name in weight.hf}
        if len(counts) > 1 or not 0 <= min(counts) <= 2**24:
            raise GptmapError(f"The step count of {', '.join(weight.hf)} is {sorted(counts)}: no float32 holds that.")
        steps[weight.key] = counts.pop()
    first, second = ({weight.key: assemble(weight, tensors) for weight in table} for tensors in moments)
    return Adam(first, second, steps, groups=settings)


def _value(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_value, value))
    return value.read() if isinstance(value, Stored) else value


def _check_variant(groups: Sequence[Mapping[str, Any]]) -> None:
    for group in groups:
        if "betas" not in group:
            raise GptmapError("The optimizer has no betas, so it is not Adam or AdamW.")
        for option in ("amsgrad", "maximize"):
            if group.get(option):
                raise GptmapError(f"The optimizer uses {option}, which the IPU's Adam has no state for.")
    if any(group.get("decoupled_weight_decay") is False and group["weight_decay"] for group in groups):
        warn("The optimizer adds weight decay to the gradient. The IPU's optimizer and the export are AdamW.")


def _parameter_shapes(source: Source) -> dict[str, tuple[int, ...]]:
    """The source's own parameters, in order and as they are stored."""
    config = source.config
    body = config.architecture.layout_for(Task.BARE)
    is_tied = config.fields.get("tie_word_embeddings", config.architecture.tied_head) or HEAD in source.implied
    if is_tied and HEAD in source.tensors and not config.architecture.tied_head:
        raise GptmapError("The model ties its head and the IPU does not, so one Adam state cannot serve both.")
    heads = [name for name in (HEAD, HEAD_BIAS, SCORE) if name in source.tensors and not (name == HEAD and is_tied)]
    shapes = {name: source.tensors[name].shape for name in (*hf_shapes(config, body), *heads)}
    own = {name: shape for name, shape in shapes.items() if name not in source.implied}
    return {name: shape[::-1] if name in source.flipped else shape for name, shape in own.items()}


def _names(
    groups: Sequence[Mapping[str, Any]], state: Mapping[int, Any], shapes: Mapping[str, tuple[int, ...]]
) -> list[list[str]]:
    """The parameters of each group."""
    if groups and all("param_names" in group for group in groups):
        named = [[bare(name) for name in group["param_names"]] for group in groups]
        if sorted(name for names in named for name in names) == sorted(shapes):
            return named
    decayed, rest = ([name for name, shape in shapes.items() if len(shape) == rank] for rank in (2, 1))
    sizes = [len(group["params"]) for group in groups]
    fitting = [order for order in ([list(shapes)], [decayed, rest], [rest, decayed]) if sizes == list(map(len, order))]
    if len(fitting) == 2 and state:  # both groups are of one size
        first = state.get(groups[0]["params"][0], {}).get("exp_avg")
        del fitting[1 if len(getattr(first, "shape", "io")) == 2 else 0]
    if len(fitting) != 1:
        raise GptmapError(
            f"The optimizer's groups hold {sizes} parameters, so their names are ambiguous.\n"
            f"gptmap knows one group of all {len(shapes)} in the model's order, or two: "
            f"the {len(decayed)} matrices, and the {len(rest)} biases and layer norms."
        )
    return fitting[0]


def _hyperparameters(
    groups: Sequence[Mapping[str, Any]], names: Sequence[Sequence[str]], shapes: Mapping[str, tuple[int, ...]]
) -> list[dict[str, Any]]:
    """Of the matrices, then of the rest. Empty if named groups divide the parameters some other way."""
    settings = [
        {key: np.asarray(_value(g[key]), float).tolist() for key in HYPERPARAMETERS if key in g} for g in groups
    ]
    result = []
    for rank in (2, 1):
        used = [entry for entry, own in zip(settings, names) if any(len(shapes[name]) == rank for name in own)]
        if any(entry != used[0] for entry in used):
            warn("The optimizer's groups are not the usual two, so its hyperparameters are not kept.")
            return []
        result.append(used[0])
    return result


def _moments(
    kind: str, states: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], source: Source, report: Report
) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {
        name: MemoryArray(name, np.zeros(source.tensors[name].shape, np.float32)) for name in source.implied
    }
    for name, state in states.items():
        if state:
            moment = as_stored(f"{kind} of {name}", state[kind])
            if moment is None or moment.dtype not in FLOATS:
                raise TypeError(f"{kind} of {name} is no tensor of floats")
            report.compare(moment.name, moment.shape, shapes[name])
            tensors[name] = Flipped(moment) if name in source.flipped else moment
    return tensors
