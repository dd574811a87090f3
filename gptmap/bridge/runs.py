"""A training run's folder: choosing one of its checkpoints, or examining them all."""

from __future__ import annotations

import gc
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Sequence

from gptmap.errors import GptmapError, NotFiniteError, listed, option, os_errors
from gptmap.formats.run_listing import RunCheckpoint, list_checkpoints
from gptmap.formats.sharded import find_shards
from gptmap.huggingface.hub import LocalFolder
from gptmap.huggingface.lora import has_adapter
from gptmap.huggingface.weight_files import has_weights
from gptmap.ipu.checkpoint import is_popxl
from gptmap.kinds import StepChoice
from gptmap.progress import Progress
from gptmap.results.series import FailedCheckpoint, Series

PARTS = 1000  # into which the progress of one checkpoint is divided


def for_each_checkpoint(
    folder: Path, run: Sequence[RunCheckpoint], examine: Callable[[Path, Progress], Any], progress: Progress | None
) -> Series:
    """Examine one checkpoint after another. One that fails does not stop the others."""
    results = []
    report = progress or (lambda done, total: None)
    for number, saved in enumerate(run):

        def report_part(done: int, total: int, number: int = number) -> None:
            report(number * PARTS + done * PARTS // max(1, total), len(run) * PARTS)

        report_part(0, 1)
        try:
            with os_errors():
                results.append(replace(examine(saved.path, report_part), step=saved.step, path=saved.path))
        except GptmapError as error:
            results.append(FailedCheckpoint(saved.step, saved.path, str(error), isinstance(error, NotFiniteError)))
        gc.collect()  # a graph refers to itself, and would keep its weights until the next collection
    report(len(run) * PARTS, len(run) * PARTS)
    measured = [result for result in results if getattr(result, "loss", None) is not None and not result.overflow]
    best = min(measured, key=lambda result: result.loss, default=None)
    return Series(folder, tuple(results), best.step if best else None)


def checkpoints_of_run(model: object) -> list[RunCheckpoint]:
    """Return the checkpoints in a training run's folder, or an empty list if the input is not such a folder."""
    folder = _local_folder(model)
    return list_checkpoints(folder) if folder and not _is_model(folder) else []


def at_step(step: StepChoice | None, *inputs: object) -> tuple[Any, ...]:
    """Choose the checkpoint of this training step from any input that is a run's folder. Return all the inputs."""
    runs = [checkpoints_of_run(entry) for entry in inputs]
    if step is not None and not any(runs):  # a Trainer saves its final model beside its checkpoints
        runs = [list_checkpoints(folder) if folder else [] for folder in map(_local_folder, inputs)]
        if not any(runs):
            raise GptmapError(f"{option('step')} chooses a checkpoint in a run's folder, and there is no such folder.")
    return tuple(_choose(entry, run, step) if run else entry for entry, run in zip(inputs, runs))


def _choose(folder: object, run: list[RunCheckpoint], step: StepChoice | None) -> Path:
    steps = listed((saved.step for saved in run), most=30)
    if step is None and len(run) > 1:
        raise GptmapError(
            f"{folder} holds several checkpoints, of the steps {steps}.\n"
            f"Choose one with {option('step', run[-1].step)}, or with {option('step', 'latest')}."
        )
    if step not in (None, "latest") and not re.fullmatch("[0-9]{1,18}", str(step)):
        raise GptmapError(f"{option('step', step)} is not valid: it must be a step's number, or latest.")
    wanted = run[-1].step if step is None or step == "latest" else int(step)
    matching = [saved.path for saved in run if saved.step == wanted]
    if not matching:
        raise GptmapError(f"{folder} has no checkpoint of step {wanted}. Its steps: {steps}.")
    if len(matching) > 1:
        raise GptmapError(f"{folder} has several checkpoints of step {wanted}: {listed(matching)}.\nName one of them.")
    return matching[0]


def _local_folder(model: object) -> Path | None:
    is_path = isinstance(model, (str, os.PathLike)) and os.fspath(model)
    return Path(os.path.expanduser(is_path)) if is_path and os.path.isdir(os.path.expanduser(is_path)) else None


def _is_model(folder: Path) -> bool:
    if is_popxl(folder) or has_weights(LocalFolder(folder)) or has_adapter(LocalFolder(folder)):
        return True
    has_several_saves = not (folder / "latest").is_file() and len(list(folder.glob("global_step*"))) > 1
    return not has_several_saves and any(find_shards(folder, for_optimizer) for for_optimizer in (False, True))
