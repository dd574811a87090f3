"""Opening any form of a model, and choosing a checkpoint from the folder of a training run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Union, cast

from gptmap.api.popxl_source import CheckpointOptions, PopxlLike, PopxlSource, open_popxl
from gptmap.errors import GptmapError, listed, option
from gptmap.formats.run_listing import Saved, list_checkpoints
from gptmap.formats.sharded import find_shards
from gptmap.huggingface.hub import LocalFolder
from gptmap.huggingface.lora import has_adapter
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict, assemble_model, fullest_layout, without_score_bias
from gptmap.huggingface.weight_files import has_weights
from gptmap.ipu.checkpoint import is_popxl
from gptmap.kinds import Arguments, StepChoice, TorchLike, options_of
from gptmap.model.logical import Model
from gptmap.model.mismatches import check_possible

Opened = Union[HfStateDict, PopxlSource]


def open_model(model: object, source_options: SourceOptions, checkpoint_options: CheckpointOptions) -> Opened:
    """Open a Hugging Face model or a PopXL checkpoint, and refuse the options that are for the other kind."""
    if is_popxl(model):
        source_options.refuse_for_popxl()
        return open_popxl(cast(PopxlLike, model), checkpoint_options)
    checkpoint_options.refuse_for_hugging_face()
    return open_source(cast(TorchLike, model), source_options)


def open_with(model: object, arguments: Arguments, headers_only: bool = False) -> Opened:
    """Open a model with a public function's arguments."""
    source_options = options_of(SourceOptions, arguments, headers_only=headers_only)
    return open_model(model, source_options, options_of(CheckpointOptions, arguments))


def as_hugging_face_model(opened: Opened) -> Model:
    """Return the whole model with the heads that it has, in a form that transformers' classes can hold."""
    if isinstance(opened, PopxlSource):
        opened.check_possible()
        return without_score_bias(opened.read()[0], "float32")
    layout = fullest_layout(opened)
    check_possible(opened.config.mismatches(layout))
    return assemble_model(opened, layout)


def checkpoints_of_run(model: object) -> list[Saved]:
    """Return the checkpoints of a run's folder. For anything that is a model itself, the list is empty."""
    folder = _local_folder(model)
    return list_checkpoints(folder) if folder and not _is_model(folder) else []


def at_step(step: StepChoice | None, *inputs: object) -> tuple[Any, ...]:
    """Return the inputs, with the checkpoint of this step in place of each run's folder."""
    runs = [checkpoints_of_run(entry) for entry in inputs]
    if step is not None and not any(runs):  # a Trainer saves its final model beside its checkpoints
        runs = [list_checkpoints(folder) if folder else [] for folder in map(_local_folder, inputs)]
        if not any(runs):
            raise GptmapError(f"{option('step')} chooses a checkpoint in a run's folder, and there is no such folder.")
    return tuple(_choose(entry, run, step) if run else entry for entry, run in zip(inputs, runs))


def _choose(folder: object, run: list[Saved], step: StepChoice | None) -> Path:
    steps = listed((saved.step for saved in run), most=30)
    if step is None and len(run) > 1:
        raise GptmapError(
            f"{folder} holds several checkpoints, of the steps {steps}.\n"
            f"Choose one with {option('step', run[-1].step)}, or with {option('step', 'latest')}."
        )
    if step not in (None, "latest") and not re.fullmatch("[0-9]{1,18}", str(step)):
        raise GptmapError(f"{option('step', step)} is not valid: it must be a step's number, or latest.")
    wanted = run[-1].step if step is None or step == "latest" else int(step)
    found = [saved.path for saved in run if saved.step == wanted]
    if not found:
        raise GptmapError(f"{folder} has no checkpoint of step {wanted}. Its steps: {steps}.")
    if len(found) > 1:
        raise GptmapError(f"{folder} has several checkpoints of step {wanted}: {listed(found)}.\nName one of them.")
    return found[0]


def _local_folder(model: object) -> Path | None:
    is_path = isinstance(model, (str, os.PathLike)) and os.fspath(model)
    return Path(os.path.expanduser(is_path)) if is_path and os.path.isdir(os.path.expanduser(is_path)) else None


def _is_model(folder: Path) -> bool:
    if is_popxl(folder) or has_weights(LocalFolder(folder)) or has_adapter(LocalFolder(folder)):
        return True
    has_several_saves = not (folder / "latest").is_file() and len(list(folder.glob("global_step*"))) > 1
    return not has_several_saves and any(find_shards(folder, for_optimizer) for for_optimizer in (False, True))
