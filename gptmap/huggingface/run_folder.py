"""Writing the rest of a training run's folder like an earlier one, moved on by the steps that the IPU has made."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Dict, Mapping

from gptmap.errors import GptmapError, warn
from gptmap.formats.documents import json_bytes
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import Stored
from gptmap.formats.torch_reader import Placeholder, read_torch
from gptmap.formats.torch_writer import torch_bytes
from gptmap.huggingface.optimizer_files import OPTIMIZER_FILES, TRAINER_STATE, SavedAdam, as_adam_state, number
from gptmap.huggingface.optimizer_groups import Grouping, Parameters, name_parameters
from gptmap.huggingface.optimizer_reader import parameters_of
from gptmap.huggingface.optimizer_writer import FILE, Hyperparameters, OptimizerForm, adam_of, plan_optimizer
from gptmap.huggingface.schedules import ARGUMENTS, read_schedule
from gptmap.model.logical import Model
from gptmap.model.rows import Role
from gptmap.report import Report
from gptmap.running.steps import FolderPlan
from gptmap.spelling import option

SCHEDULER_FILES = ("scheduler.pt", "scheduler.bin", "latest_scheduler.pt")
COPIED_FILES = (ARGUMENTS, "rng_state*.pth", "random_states_*.pkl", "scaler.pt")

Group = Dict[str, Any]  # one of an optimizer's param_groups


def plan_like(model: Model, like: SavedAdam, chosen: Hyperparameters) -> FolderPlan:
    step, parameters = adam_of(model).step, parameters_of(model.config, model.layout)
    with as_adam_state():
        grouping = name_parameters(like, parameters, model.config.architecture)
        _check_shapes(like, grouping, parameters)
        old_steps = [state["step"] for state in like.state.values() if state]
        steps_made = _steps_between(int(max(map(number, old_steps), default=0)), step)
        matrices = {key for key, name in grouping.items() if parameters[name].role is Role.MATRIX}
        groups = [_with_given(group, chosen, not matrices.isdisjoint(group["params"])) for group in like.groups]

    documents = _run_documents(like, steps_made)
    scheduler = _scheduler_file(like)
    if scheduler and (steps_made or chosen.lr is not None):
        documents[scheduler.name] = _scheduler_moved_on(scheduler, like, groups, steps_made)
    elif scheduler:
        documents[scheduler.name] = scheduler
    elif steps_made and any("initial_lr" in group for group in groups):
        _warn_of_unknown_rate(steps_made)

    has_int_steps = any(isinstance(step, int) for step in old_steps)
    optimizer = plan_optimizer(model, OptimizerForm(grouping, groups, _optimizer_file(like), has_int_steps))
    return FolderPlan(optimizer.steps, optimizer.containers, documents)


def _check_shapes(like: SavedAdam, grouping: Grouping, parameters: Parameters) -> None:
    report = Report()
    for key, name in grouping.items():
        if like.state.get(key):
            report.compare(f"exp_avg of {name}", like.state[key]["exp_avg"].shape, parameters[name].shape)
    report.raise_any(f"The optimizer that {option('like')} names is another model's.")


def _steps_between(old_step: int, step: int) -> int:
    if step < old_step:
        raise GptmapError(
            f"The checkpoint is at step {step}, which is {old_step - step} before the run that "
            f"{option('like')} names. Name the run that the checkpoint's optimizer state came from."
        )
    return step - old_step


def _optimizer_file(like: SavedAdam) -> str:
    name = like.files[0].path.name
    return name if like.folder and name in OPTIMIZER_FILES else FILE


def _scheduler_file(like: SavedAdam) -> Path | None:
    paths = [like.folder / name for name in SCHEDULER_FILES] if like.folder else []
    return next((path for path in paths if path.is_file()), None)


def _writable(value: Any, where: str) -> Any:
    """A copy of what a torch file held, which can be written again."""
    if isinstance(value, Placeholder):
        raise GptmapError(f"{where} hold a {value.name}, which gptmap cannot write again without running its code.")
    if isinstance(value, dict):
        return {key: _writable(item, where) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_writable(item, where) for item in value)
    return value.read() if isinstance(value, Stored) else value


def _with_given(old: Mapping[str, object], chosen: Hyperparameters, has_matrices: bool) -> Group:
    """A given rate is the schedule's full one, and a given weight decay is the matrices'."""
    given = chosen.given()
    if not has_matrices:
        given.pop("weight_decay", None)
    if chosen.lr is not None and old.get("initial_lr"):
        share = number(old["lr"]) / number(old["initial_lr"])
        given.update(initial_lr=chosen.lr, lr=chosen.lr * share)
    return {**_writable(old, "The optimizer's settings"), **given}


def _run_documents(like: SavedAdam, steps_made: int) -> dict[str, bytes | Path]:
    if like.folder is None:
        return {}
    documents: dict[str, bytes | Path] = {}
    for pattern in COPIED_FILES:
        documents.update({path.name: path for path in sorted(like.folder.glob(pattern))})
    if like.trainer_state and steps_made:
        documents[TRAINER_STATE] = json_bytes(_state_moved_on(like.trainer_state, steps_made))
    elif like.trainer_state:
        documents[TRAINER_STATE] = like.folder / TRAINER_STATE
    return documents


def _state_moved_on(state: Mapping[str, Any], steps_made: int) -> dict[str, object]:
    old_step, old_epoch = state["global_step"], state.get("epoch")
    step = old_step + steps_made
    moved = {**state, "global_step": step}
    if isinstance(old_epoch, (int, float)) and 0 < old_epoch <= old_step:
        steps_per_epoch = round(old_step / old_epoch, 6)
        whole_epochs, steps_into_epoch = divmod(step, steps_per_epoch)
        moved["epoch"] = whole_epochs + steps_into_epoch / steps_per_epoch
    return moved


def _scheduler_moved_on(path: Path, like: SavedAdam, groups: list[Group], steps_made: int) -> bytes:
    """The groups get the new rate too, since the first step takes its rate from them."""
    scheduler = _writable(read_torch(SourceFile(path)).content, f"The contents of {path}")
    try:
        share = _new_share(scheduler, like, steps_made)
        scheduler["last_epoch"] += steps_made
        if "_step_count" in scheduler:
            scheduler["_step_count"] += steps_made
        if share is not None:
            for group in groups:
                group["lr"] = number(group["initial_lr"]) * share
        if "base_lrs" in scheduler:
            scheduler["base_lrs"] = [group["initial_lr"] for group in groups]
            scheduler["_last_lr"] = [group["lr"] for group in groups]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise GptmapError(f"{path} is not the state of a torch learning-rate scheduler ({error!r}).") from error
    if share is None and steps_made:
        _warn_of_unknown_rate(steps_made)
    return torch_bytes(scheduler)


def _new_share(scheduler: Mapping[str, Any], like: SavedAdam, steps_made: int) -> float | None:
    """Of the full rate. The arguments must explain the old rate: a Trainer given a scheduler ignores them."""
    if not (like.folder and like.trainer_state and "lr_lambdas" in scheduler):
        return None
    schedule = read_schedule(like.folder, like.trainer_state.get("max_steps"))
    if schedule is None:
        return None
    old_step, group = scheduler["last_epoch"], like.groups[0]
    expected_rate = number(group["initial_lr"]) * schedule.share_at(old_step)
    return schedule.share_at(old_step + steps_made) if math.isclose(number(group["lr"]), expected_rate) else None


def _warn_of_unknown_rate(steps_made: int) -> None:
    warn(
        f"The schedule's learning rate after {steps_made} more steps cannot be known from the run's files. "
        "The first step will use the run's old rate, and its scheduler sets the later ones."
    )
