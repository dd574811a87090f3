"""Saving and loading the `epoch_N/` folders of a fine-tuning run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch

from gptmap.errors import GptmapError, os_errors
from gptmap.execution.staging import Staging
from gptmap.formats.documents import json_bytes
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import LazyArray
from gptmap.formats.torch_reader import read_torch
from gptmap.kinds import PathLike

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

STUDENT = "latest_student.pt"
WEIGHTS = "pytorch_model.bin"
OPTIMIZER = "latest_optimizer.pt"
SCHEDULER = "latest_scheduler.pt"


@os_errors()
def save_epoch_checkpoint(
    model: PreTrainedModel,
    optimizer: torch.optim.Optimizer,
    scheduler: LRScheduler,
    run_folder: PathLike,
    epoch: int,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    sync: bool = True,
) -> Path:
    """Write `run_folder/epoch_N`, whole or not at all.

    Args:
        model: Its weights and config are saved.
        optimizer: Its state is saved.
        scheduler: Its state is saved.
        run_folder: The folder of the run.
        epoch: The N of the folder's name.
        tokenizer: Saved too, if it is given.
        sync: Flush the folder to the disk, so that it survives a power cut.

    Returns:
        The epoch's folder.

    Raises:
        GptmapError: That folder exists, or could not be written.
    """
    folder = Path(os.path.expanduser(run_folder), f"epoch_{epoch}")
    if folder.exists():
        raise GptmapError(f"{folder} exists. Choose another run folder, or remove it.")
    staging = Staging(folder.absolute(), sync)
    staging.lock()
    try:
        files = staging.new_scratch_folder()
        for name, part in {STUDENT: model, WEIGHTS: model, OPTIMIZER: optimizer, SCHEDULER: scheduler}.items():
            _save(part.state_dict(), files / name, folder)
        config = {**model.config.to_diff_dict(), "architectures": [type(model).__name__]}
        (files / "config.json").write_bytes(json_bytes(config))
        if tokenizer is not None:
            tokenizer.save_pretrained(str(files))
        staging.commit({file.name: file for file in files.iterdir()})
    finally:
        staging.remove()
    return folder


def _save(state: object, path: Path, folder: Path) -> None:
    with path.open("wb") as file:
        sink = _Sink(file)
        torch.save(state, sink)  # type: ignore[arg-type]
        if sink.failure:
            raise GptmapError(f"{folder / path.name} could not be written: {sink.failure.strerror}.")


class _Sink:
    """A file wrapper for `torch.save` that records a write error instead of raising it.

    If a write raised, torch would hide the cause or abort the process.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.failure: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            if not self.failure:
                self._file.write(data)
        except OSError as error:
            self.failure = error
        return len(data)

    def flush(self) -> None:
        """Do nothing. The file is flushed when it is closed."""


@os_errors()
def load_epoch_checkpoint(
    folder: PathLike,
    model: PreTrainedModel,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: LRScheduler | None = None,
) -> None:
    """Restore what `save_epoch_checkpoint` wrote.

    Args:
        folder: The epoch's folder.
        model: The model to fill.
        optimizer: Restored too, if it is given.
        scheduler: Restored too, if it is given.

    Raises:
        GptmapError: A file is absent or damaged, or does not fit.
    """
    path = Path(os.path.expanduser(folder))
    for name, part in {STUDENT: model, OPTIMIZER: optimizer, SCHEDULER: scheduler}.items():
        if part is not None:
            try:
                part.load_state_dict(_read_state(path / name))
            except (RuntimeError, ValueError, KeyError, TypeError, MemoryError) as error:
                raise GptmapError(f"{path / name} does not fit this {type(part).__name__}: {error}") from error


def _read_state(path: Path) -> object:
    saved = read_torch(SourceFile(path))
    if saved.placeholders:
        raise GptmapError(
            f"{path} needs code to load ({', '.join(saved.placeholders)}), and gptmap never runs a checkpoint's code.\n"
            "If you trust the file, load it yourself with torch.load."
        )
    return _with_tensors(saved.content)


def _with_tensors(value: object) -> object:
    if isinstance(value, LazyArray):
        owned = np.require(value.read(), requirements=["C", "W"])
        return torch.from_numpy(owned).to(getattr(torch, value.dtype))
    if isinstance(value, dict):
        return type(value)({key: _with_tensors(item) for key, item in value.items()})
    if isinstance(value, (list, tuple)):
        return type(value)(map(_with_tensors, value))
    return value
