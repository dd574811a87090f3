"""Exporting a checkpoint that a GPU run's Trainer can resume from, after training has continued on IPUs."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Collection, Dict, Iterable, Mapping, NamedTuple, get_args

from gptmap.classifier import without_unused_tokens
from gptmap.errors import GptmapError, listed, option, warn
from gptmap.execution.steps import FolderPlan
from gptmap.formats.documents import json_bytes
from gptmap.formats.inert_pickle import PickledInstance, Placeholder, read_attributes
from gptmap.formats.safetensors import read_safetensors
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import LazyArray
from gptmap.formats.tokenizer_files import is_tokenizer_file
from gptmap.formats.torch_reader import read_torch
from gptmap.formats.torch_writer import torch_bytes
from gptmap.huggingface.hub import LocalFolder, Location
from gptmap.huggingface.optimizer_reader import (
    OPTIMIZER_FILES,
    TRAINER_STATE,
    Grouping,
    Parameters,
    SavedAdam,
    as_adam_state,
    group_settings,
    name_parameters,
    number,
    parameters_of,
)
from gptmap.huggingface.optimizer_writer import (
    OPTIMIZER_FILE,
    Hyperparameters,
    OptimizerForm,
    adam_of,
    plan_optimizer,
    plan_usual_optimizer,
)
from gptmap.huggingface.weight_files import STANDARD_FILES, read_contents, weight_files
from gptmap.kinds import ExportDtype
from gptmap.model.config import ModelConfig
from gptmap.model.table import Role
from gptmap.model.unsharded import Model, Origin
from gptmap.report import Report

ARGUMENTS = "training_args.bin"
KINDS = ("linear", "cosine", "constant", "constant_with_warmup")

SCHEDULER_FILES = ("scheduler.pt", "scheduler.bin", "latest_scheduler.pt")
# The run's arguments are not among them: they may hold its Hub token, and a Trainer resumes without them.
COPIED_FILE = re.compile(r"rng_state(_[0-9]+)?\.pth|random_states_[0-9]+\.pkl|scaler\.pt")

NOT_NEEDED = re.compile(
    r"(model|pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
    r"|config\.json|README\.md|training_args\.bin"
)

Group = Dict[str, Any]  # one of an optimizer's param_groups


class Schedule(NamedTuple):
    """A learning-rate schedule of transformers' Trainer."""

    kind: str
    warm_up: int
    total: int

    def share_at(self, step: int) -> float:
        """Return the learning rate at this step, as a fraction of the highest rate."""
        if step < self.warm_up and self.kind != "constant":
            return step / self.warm_up
        decay_steps = max(1, self.total - self.warm_up)
        if self.kind == "linear":
            return max(0.0, (self.total - step) / decay_steps)
        if self.kind == "cosine":
            progress = (step - self.warm_up) / decay_steps
            return 0.5 * (1.0 + math.cos(math.pi * progress))
        return 1.0


def read_schedule(folder: Path, total: object) -> Schedule | None:
    """Read the schedule from a Trainer's training_args.bin. Return None unless it is linear, cosine or constant."""
    arguments = read_attributes(folder / ARGUMENTS)
    kind = _name_of(arguments.get("lr_scheduler_type"))
    if kind not in KINDS or arguments.get("lr_scheduler_kwargs") or not isinstance(total, int):
        return None
    return Schedule(kind, _warm_up(arguments, total), total)


def _name_of(kind: object) -> str:
    """Return the lower-case name of a pickled scheduler type, which is stored by its value or by its name."""
    if isinstance(kind, PickledInstance) and kind.arguments:
        kind = kind.arguments[-1]
    return kind.lower() if isinstance(kind, str) else ""


def _warm_up(arguments: Mapping[object, object], total: int) -> int:
    """Return the number of warm-up steps. A ratio may be in `warmup_ratio` or, in transformers 5, in `warmup_steps`."""
    length = arguments.get("warmup_steps") or arguments.get("warmup_ratio")
    if not isinstance(length, (int, float)):
        return 0
    is_share = length < 1 or not arguments.get("warmup_steps")
    return math.ceil(total * length) if is_share else int(length)


def with_vocabulary_of(model: Model, like: SavedAdam) -> Model:
    """Remove a classifier's unused PAD, SEP and CLS rows, if the original GPU run had no such rows."""
    return without_unused_tokens(model) if _lacks_new_tokens(like, model.config) else model


def _lacks_new_tokens(like: SavedAdam, config: ModelConfig) -> bool:
    """Whether the original GPU run's embedding lacks the rows for PAD, SEP and CLS that the IPU's model has."""
    with as_adam_state():
        shapes = {tuple(state["exp_avg"].shape) for state in like.state.values() if state}
    hidden = config.sizes["hidden"]
    return (config.vocab_size, hidden) not in shapes and (config.vocab_without_new_tokens, hidden) in shapes


def plan_like(model: Model, like: SavedAdam, chosen: Hyperparameters) -> FolderPlan:
    """List the optimizer, scheduler and Trainer files to export, in the format of the original GPU run."""
    if like.has_own_model:
        return _plan_with_settings_of(model, like, chosen)
    step = adam_of(model).step
    config = model.config
    if _lacks_new_tokens(like, config):
        config = config.updated(vocab_size=config.vocab_without_new_tokens)
    parameters = parameters_of(config, model.layout)
    with as_adam_state():
        grouping = name_parameters(like, parameters, model.config.model_type)
        _check_moment_shapes(like, grouping, parameters)
        old_steps = [state["step"] for state in like.state.values() if state]
        old_step = int(max(map(number, old_steps), default=0))
        steps_made = _steps_between(old_step, step)
        matrices = {key for key, name in grouping.items() if parameters[name].role is Role.MATRIX}
        groups = [_with_given(group, chosen, not matrices.isdisjoint(group["params"])) for group in like.groups]

    groups = [{**group, "step": step} if "step" in group else group for group in groups]
    documents = _run_documents(like, steps_made)
    scheduler = _scheduler_file(like)
    if scheduler and (steps_made or chosen.lr is not None):
        documents[scheduler.name] = _scheduler_moved_on(scheduler, like, groups, old_step, steps_made)
    elif scheduler:
        documents[scheduler.name] = scheduler
    elif steps_made and any("initial_lr" in group for group in groups):
        if chosen.lr is None:
            raise GptmapError(
                f"A schedule sets the learning rate of {like.files[0].path}, and its rate after {steps_made} more "
                f"steps is unknown.\nName the Trainer's whole folder, or give the rate with {option('lr')}."
            )
        groups = [{**group, "lr": chosen.lr} for group in groups]
    has_int_steps = any(isinstance(step, int) for step in old_steps)
    form = OptimizerForm(grouping, groups, _optimizer_file(like), has_int_steps, like.moment_keys)
    optimizer = plan_optimizer(model, form)
    _warn_of_what_stays(like, {*documents, _optimizer_file(like)})
    return replace(optimizer, documents=documents, origin=Origin(like.files))


def _plan_with_settings_of(model: Model, like: SavedAdam, chosen: Hyperparameters) -> FolderPlan:
    """Prepare an optimizer.pt with only the settings of the original run, such as its learning rate.

    This is for runs like nanoGPT's, whose parameters are not those of a transformers model.
    """
    with as_adam_state():
        groups = [group_settings(like.groups[0]), group_settings(like.groups[-1])]
    optimizer = plan_usual_optimizer(replace(model, adam=replace(adam_of(model), groups=groups)), chosen)
    return replace(optimizer, origin=Origin(like.files))


def _warn_of_what_stays(like: SavedAdam, written: Collection[str]) -> None:
    """Warn about the files of the original GPU run that an export leaves out, since they may hold old weights."""
    names = LocalFolder(like.folder).names if like.folder else ()
    others = [name for name in names if not (name in written or is_tokenizer_file(name) or NOT_NEEDED.fullmatch(name))]
    if others:
        warn(
            f"These files of {like.folder} are left out: {listed(others, 20)}. If the run needs one to resume, and it "
            "holds no weights or moments, copy it."
        )


def _check_moment_shapes(like: SavedAdam, grouping: Grouping, parameters: Parameters) -> None:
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
    return name if like.folder and name in OPTIMIZER_FILES else OPTIMIZER_FILE


def _scheduler_file(like: SavedAdam) -> Path | None:
    paths = [like.folder / name for name in SCHEDULER_FILES] if like.folder else []
    return next((path for path in paths if path.is_file()), None)


def _writable(value: Any, where: str) -> Any:
    """Copy a value from a torch file into plain values that can be written again. Refuse pickled objects."""
    if isinstance(value, Placeholder):
        raise GptmapError(f"{where} hold a {value.name}, which gptmap cannot write again without running its code.")
    if isinstance(value, dict):
        return {key: _writable(item, where) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_writable(item, where) for item in value)
    return value.read() if isinstance(value, LazyArray) else value


def _with_given(old: Mapping[str, object], chosen: Hyperparameters, has_matrices: bool) -> Group:
    """Apply the user's optimizer settings to one parameter group.

    With a schedule, the given learning rate is the peak rate. The weight decay applies only to matrices.
    """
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
    copied = (path for path in sorted(like.folder.iterdir()) if COPIED_FILE.fullmatch(path.name))
    documents: dict[str, bytes | Path] = {path.name: path for path in copied}
    if like.trainer_state and steps_made:
        documents[TRAINER_STATE] = json_bytes(_state_moved_on(like.trainer_state, steps_made))
    elif like.trainer_state:
        documents[TRAINER_STATE] = like.folder / TRAINER_STATE
    return documents


def _state_moved_on(state: Mapping[str, Any], steps_made: int) -> dict[str, object]:
    old_step = state["global_step"]
    old_epoch = state.get("epoch")
    step = old_step + steps_made
    moved = {**state, "global_step": step}
    if isinstance(old_epoch, (int, float)) and 0 < old_epoch <= old_step:
        steps_per_epoch = math.ceil(round(old_step / old_epoch, 6))
        whole_epochs, steps_into_epoch = divmod(step, steps_per_epoch)
        moved["epoch"] = whole_epochs + steps_into_epoch / _length_of_epoch(state, steps_per_epoch)
    return moved


def _length_of_epoch(state: Mapping[str, Any], steps_per_epoch: int) -> float:
    """Return an epoch's length in optimizer steps. It can be fractional if gradients are accumulated."""
    logged = [entry for entry in state.get("log_history") or () if isinstance(entry, dict)]
    for entry in ({**state, "step": state["global_step"]}, *reversed(logged)):
        step = entry.get("step")
        epoch = entry.get("epoch")
        if isinstance(step, int) and isinstance(epoch, float) and epoch % 1:
            length = round(step % steps_per_epoch / (epoch % 1), 9)
            if steps_per_epoch - 1 < length <= steps_per_epoch:
                return length
    return steps_per_epoch


def _scheduler_moved_on(path: Path, like: SavedAdam, groups: list[Group], old_step: int, steps_made: int) -> bytes:
    """Return the contents of a new scheduler.pt, advanced by the number of steps that were trained on IPUs.

    The optimizer's parameter groups get the new learning rate too.
    """
    scheduler = _writable(read_torch(SourceFile(path)).content, f"The contents of {path}")
    try:
        if "lr_lambdas" not in scheduler:
            raise _unknown_rates(like, f"{path.name} builds each rate on the one before, or holds other schedulers")
        if steps_made:
            share = _known_schedule(scheduler, like, old_step).share_at(old_step + steps_made)
            for group in groups:
                group["lr"] = number(group["initial_lr"]) * share
        scheduler["last_epoch"] += steps_made
        if "_step_count" in scheduler:
            scheduler["_step_count"] += steps_made
        scheduler["base_lrs"] = [group["initial_lr"] for group in groups]
        scheduler["_last_lr"] = [group["lr"] for group in groups]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise GptmapError(f"{path} is not the state of a torch learning-rate scheduler ({error!r}).") from error
    return torch_bytes(scheduler)


def _known_schedule(scheduler: Mapping[str, Any], like: SavedAdam, old_step: int) -> Schedule:
    """Return the schedule in the run's `TrainingArguments`, after checking it against the saved learning rates."""
    if not (like.folder and like.trainer_state):
        raise _unknown_rates(like, f"only a Trainer's folder, with its {TRAINER_STATE}, records a schedule")
    if not (like.folder / ARGUMENTS).is_file():
        raise _unknown_rates(like, f"there is no {ARGUMENTS}. If this folder is an export, name the original run's")
    if scheduler["last_epoch"] != old_step:
        raise _unknown_rates(like, "the scheduler has not made one step for each of the optimizer's")
    schedule = read_schedule(like.folder, like.trainer_state.get("max_steps"))
    if schedule is None:
        raise _unknown_rates(like, f"{ARGUMENTS} names none of the schedules {', '.join(KINDS)}")
    for group in like.groups:
        if not math.isclose(number(group["lr"]), number(group["initial_lr"]) * schedule.share_at(old_step)):
            raise _unknown_rates(like, f"the run did not follow the schedule that {ARGUMENTS} names")
    return schedule


def _unknown_rates(like: SavedAdam, reason: str) -> GptmapError:
    return GptmapError(
        f"The later learning rates of the schedule in {like.folder} cannot be known: {reason}.\n"
        f"To write the optimizer alone and set the schedule up yourself, pass "
        f"{option('like', str(like.files[0].path))} and give the rate with {option('lr')}."
    )


def dtype_of_run(like: SavedAdam) -> str | None:
    """Return the dtype in which a GPU run kept both its weights and Adam's moments, or None if they differed."""
    moments_dtype = _dtype_of_largest(state.get("exp_avg") for state in like.state.values() if state)
    folder = LocalFolder(like.folder) if like.folder else None
    if not (folder and any(map(folder.has, STANDARD_FILES))):
        return moments_dtype
    first_file = SourceFile(folder.fetch(weight_files(Location(folder)).names[0]))
    weights = read_contents([first_file], str(folder), read_safetensors).saved.values()
    return moments_dtype if _dtype_of_largest(weights) == moments_dtype else None


def _dtype_of_largest(arrays: Iterable[object]) -> str | None:
    floats = [array for array in arrays if isinstance(array, LazyArray) and array.dtype in get_args(ExportDtype)]
    return max(floats, key=lambda array: math.prod(array.shape)).dtype if floats else None
