"""Listing the checkpoints that a training run has saved into one folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from gptmap.errors import GptmapError

# The number after one of the usual words, or else a number that stands by itself at the end.
STEP_IN_NAME = (
    re.compile(r"(?:step|checkpoint|ckpt)s?[-_=]?([0-9]{1,18})(?![0-9])(?!.*step)", re.IGNORECASE),
    re.compile(r"(?:^|[-_=.]|epoch|iter)([0-9]{1,18})$", re.IGNORECASE),
)
UNFINISHED = re.compile(r"\..*|tmp-.*|.*\.partial")
CHECKPOINT_FILES = (
    *("model/*.np[yz]", "*.npy", "*.safetensors", "*.bin", "*.pt", "*.distcp"),
    *("pytorch_model_fsdp_*/*.distcp", "global_step*/*.pt"),
)


class RunCheckpoint(NamedTuple):
    """One checkpoint of a training run: its step and its folder."""

    step: int
    path: Path


def list_checkpoints(folder: Path) -> list[RunCheckpoint]:
    """Return the checkpoints in a folder, in the order of their steps. A step is the number in a folder's name."""
    if not folder.is_dir() or any(folder.glob("iter_*/mp_rank_*")) or any(folder.glob("mp_rank_*")):
        return []  # Megatron's folders are refused as what they are
    checkpoints = _numbered_in(folder)
    if not checkpoints:  # some of Graphcore's scripts add a folder for the time at which they started
        checkpoints = [
            saved for start in _inner_folders(folder) if start.name.startswith("Run_") for saved in _numbered_in(start)
        ]
    return sorted(checkpoints)


def _inner_folders(folder: Path) -> list[Path]:
    return [inner for inner in folder.iterdir() if inner.is_dir() and not UNFINISHED.fullmatch(inner.name)]


def _numbered_in(folder: Path) -> list[RunCheckpoint]:
    """Return the checkpoints directly inside a folder.

    A failed save is included too. It is recognised as a folder that has no weights, but is named like the others.
    """
    numbered = [
        RunCheckpoint(step, inner) for inner in _inner_folders(folder) if (step := step_in(inner.name)) is not None
    ]
    forms = {_without_numbers(saved.path.name) for saved in numbered if _has_weights(saved.path)}
    return [saved for saved in numbered if _without_numbers(saved.path.name) in forms]


def step_in(name: str) -> int | None:
    """Return the step number in a name such as `checkpoint-500`, or None if there is none."""
    matches = (pattern.search(name) for pattern in STEP_IN_NAME)
    return next((int(match[1]) for match in matches if match), None)


def _without_numbers(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in CHECKPOINT_FILES)


def refuse_run_folder(folder: Path) -> None:
    """Refuse a folder of several checkpoints where a single checkpoint is needed."""
    checkpoints = list_checkpoints(folder)
    if checkpoints:
        names = ", ".join(str(saved.path.relative_to(folder)) for saved in checkpoints)
        raise GptmapError(f"{folder} holds the checkpoints {names}.\nName one of them, such as {checkpoints[-1].path}.")
