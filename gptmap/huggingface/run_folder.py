"""Writing the rest of a training run's folder like an earlier one, moved on by the steps that the IPU has made."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from gptmap.errors import GptmapError, warn
from gptmap.formats.documents import json_bytes
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import Stored
from gptmap.formats.torch_reader import Placeholder, read_torch
from gptmap.formats.torch_writer import torch_bytes
from gptmap.huggingface.optimizer_files import OPTIMIZER_FILES, TRAINER_STATE, SavedAdam, number
from gptmap.huggingface.optimizer_groups import Grouping, name_parameters
from gptmap.huggingface.optimizer_reader import as_adam_state, parameters_of
from gptmap.huggingface.optimizer_writer import FILE, Hyperparameters, adam_of, plan_optimizer
from gptmap.huggingface.schedules import share_at
from gptmap.model.logical import Model
from gptmap.report import Report
from gptmap.running.steps import FolderPlan
from gptmap.spelling import option

SCHEDULER_FILES = ("scheduler.pt", "scheduler.bin", "latest_scheduler.pt")
COPIED_FILES = ("training_args.bin", "rng_state*.pth", "random_states_*.pkl", "scaler.pt")


def plan_like(model: Model, like: SavedAdam, chosen: Hyperparameters) -> FolderPlan:
    with as_adam_state():
        grouping = _grouping(model, like)
        old_steps = [state["step"] for state in like.state.values()]
        steps_made = adam_of(model).step - int(max(map(number, old_steps), default=0))
        groups = [_with_given(_plain(group, "The optimizer's settings"), chosen.given()) for group in like.groups]
    if steps_made < 0:
        raise GptmapError(
            f"The checkpoint is at step {adam_of(model).step}, which is {-steps_made} before the run that "
            f"{option('like')} names. Name the run that the checkpoint's optimizer state came from."
        )
    documents = _documents(like, steps_made)
    scheduler_file = next((name for name in SCHEDULER_FILES if like.folder and (like.folder / name).is_file()), None)
    if like.folder and scheduler_file:
        documents[scheduler_file] = like.folder / scheduler_file
        if steps_made or chosen.lr is not None:
            documents[scheduler_file] = _moved_on(like.folder / scheduler_file, like, groups, steps_made)
    elif steps_made and any("initial_lr" in group for group in groups):
        _warn_of_unknown_rate(steps_made)
    name = like.files[0].path.name
    file = name if like.folder and name in OPTIMIZER_FILES else FILE
    has_int_steps = any(isinstance(step, int) for step in old_steps)  # as in older optimizers
    optimizer = plan_optimizer(model, file, grouping, groups, has_int_steps)
    return FolderPlan(optimizer.steps, optimizer.containers, documents)


def _grouping(model: Model, like: SavedAdam) -> Grouping:
    parameters, report = parameters_of(model.config, model.layout), Report()
    grouping = name_parameters(like, parameters, model.config.architecture)
    for key, name in grouping.items():
        if like.state.get(key):
            report.compare(f"exp_avg of {name}", like.state[key]["exp_avg"].shape, parameters[name].shape)
    report.raise_any(f"The optimizer that {option('like')} names is another model's.")
    return grouping


def _plain(value: Any, where: str) -> Any:
    """A copy that can be written again."""
    if isinstance(value, Placeholder):
        raise GptmapError(f"{where} hold a {value.name}, which gptmap cannot write again without running its code.")
    if isinstance(value, dict):
        return {key: _plain(item, where) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_plain(item, where) for item in value)
    return value.read() if isinstance(value, Stored) else value


def _with_given(group: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A given rate is the schedule's full one, and a group without weight decay stays so."""
    changed = {**group, **given}
    if "lr" in given and group.get("initial_lr"):
        changed.update(initial_lr=given["lr"], lr=given["lr"] * number(group["lr"]) / number(group["initial_lr"]))
    if "weight_decay" in given and group.get("weight_decay") == 0:
        changed["weight_decay"] = 0.0
    return changed


def _documents(like: SavedAdam, steps_made: int) -> dict[str, bytes | Path]:
    if like.folder is None:
        return {}
    documents: dict[str, bytes | Path] = {
        path.name: path for pattern in COPIED_FILES for path in sorted(like.folder.glob(pattern))
    }
    if like.trainer_state:
        state, old_step = dict(like.trainer_state), like.trainer_state["global_step"]
        state["global_step"] = old_step + steps_made
        if old_step and isinstance(state.get("epoch"), (int, float)):
            state["epoch"] = state["epoch"] * state["global_step"] / old_step
        documents[TRAINER_STATE] = json_bytes(state) if steps_made else like.folder / TRAINER_STATE
    return documents


def _moved_on(path: Path, like: SavedAdam, groups: list[dict[str, Any]], steps_made: int) -> bytes:
    """The scheduler's file. The groups get its new rate, since the first step takes the rate from them."""
    scheduler = _plain(read_torch(SourceFile(path)).content, f"The contents of {path}")
    try:
        old_step = int(scheduler["last_epoch"])
        scheduler["last_epoch"] = old_step + steps_made
        if "_step_count" in scheduler:
            scheduler["_step_count"] += steps_made
        share = _new_share(like, old_step, steps_made) if "base_lrs" in scheduler else None
        for group in groups:
            if share is not None:
                group["lr"] = number(group["initial_lr"]) * share
        if "base_lrs" in scheduler:
            scheduler["base_lrs"] = [group["initial_lr"] for group in groups]
            scheduler["_last_lr"] = [group["lr"] for group in groups]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise GptmapError(f"{path} is not the state of a torch learning-rate scheduler ({error!r}).") from error
    if share is None and steps_made:
        _warn_of_unknown_rate(steps_made)
    return torch_bytes(scheduler)


def _new_share(like: SavedAdam, old_step: int, steps_made: int) -> float | None:
    state = like.trainer_state or {}
    total, full_rate = state.get("max_steps"), number(like.groups[0]["initial_lr"])
    if not steps_made or not isinstance(total, int) or total < 1 or not full_rate > 0:
        return None
    history = (entry for entry in state.get("log_history") or () if "learning_rate" in entry)
    logged = [(int(entry["step"]), entry["learning_rate"] / full_rate) for entry in history]
    return share_at(old_step + steps_made, total, (old_step, number(like.groups[0]["lr"]) / full_rate), logged)


def _warn_of_unknown_rate(steps_made: int) -> None:
    warn(
        f"The schedule's learning rate after {steps_made} more steps cannot be known from the run's files. "
        "The first step will use the run's old rate, and its scheduler sets the later ones."
    )
