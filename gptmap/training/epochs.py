"""A run's `epoch_N/` folders."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gptmap.errors import GptmapError, os_errors
from gptmap.formats.documents import json_bytes
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import Stored
from gptmap.formats.torch_reader import read_torch
from gptmap.running.staging import Staging

STUDENT, WEIGHTS = "latest_student.pt", "pytorch_model.bin"
OPTIMIZER, SCHEDULER = "latest_optimizer.pt", "latest_scheduler.pt"


@os_errors()
def save_epoch_checkpoint(
    model: Any, optimizer: Any, scheduler: Any, run_folder: str | os.PathLike[str], epoch: int, tokenizer: Any = None
) -> Path:
    """Write `run_folder/epoch_N`, whole or not at all, and return it."""
    folder = Path(os.path.expanduser(run_folder), f"epoch_{epoch}")
    if folder.exists():
        raise GptmapError(f"{folder} exists. Choose another run folder, or remove it.")
    staging = Staging(folder.absolute())
    staging.lock()
    try:
        files = staging.folder / "files"
        files.mkdir(exist_ok=True)
        for name, part in {STUDENT: model, WEIGHTS: model, OPTIMIZER: optimizer, SCHEDULER: scheduler}.items():
            torch.save(part.state_dict(), files / name)
        config = {**model.config.to_diff_dict(), "architectures": [type(model).__name__]}
        (files / "config.json").write_bytes(json_bytes(config))
        if tokenizer is not None:
            tokenizer.save_pretrained(str(files))
        staging.commit({file.name: file for file in files.iterdir()})
    finally:
        staging.remove()
    return folder


@os_errors()
def load_epoch_checkpoint(
    folder: str | os.PathLike[str], model: Any, optimizer: Any = None, scheduler: Any = None
) -> None:
    """Restore the parts that are given."""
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
    if isinstance(value, Stored):
        owned = np.require(value.read(), requirements=["C", "W"])
        return torch.from_numpy(owned).to(getattr(torch, value.dtype))
    if isinstance(value, dict):
        return type(value)({key: _with_tensors(item) for key, item in value.items()})
    if isinstance(value, (list, tuple)):
        return type(value)(map(_with_tensors, value))
    return value
