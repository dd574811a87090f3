"""The folders that a session saves and loads, as popxl-addons' TaskSession treats them."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Mapping, Protocol

import numpy as np

from gptmap.errors import warn
from gptmap.ipu.checkpoint_reader import DATALOADER, MODEL, SESSION_INFO
from gptmap.kinds import PathLike


class DataLoader(Protocol):
    def save(self, filename: str, /) -> object: ...

    def resume(self, *, filename: str) -> object: ...

    def get_state(self) -> object: ...


def named_folder(checkpoint_dir: PathLike | None, path: PathLike | None) -> str:
    """The folder that a call names, with a warning for each way in which it would fail on an IPU."""
    folder = path if checkpoint_dir is None else checkpoint_dir
    if folder is None or (checkpoint_dir is not None and path is not None):
        raise TypeError("Give the folder once, as checkpoint_dir.")
    if path is not None:
        warn("On an IPU this would raise TypeError: TaskSession calls the argument checkpoint_dir, not path.")
    if not isinstance(folder, str):
        warn("On an IPU this would raise AttributeError: TaskSession needs the folder as a str, not a Path.")
    return os.fspath(folder)


def save_folder(
    folder: Path, arrays: Mapping[str, np.ndarray], info: Mapping[str, object], loader: DataLoader | None
) -> list[Path]:
    """Returns the files."""
    (folder / MODEL).mkdir(parents=True, exist_ok=True)
    files = []
    for name, array in arrays.items():
        files.append(folder / MODEL / f"{name}.npz")
        np.savez(files[-1], **{name: array})  # type: ignore[arg-type]
    files.append(folder / SESSION_INFO)
    files[-1].write_text(json.dumps(info))
    if loader is not None:
        files.append(folder / DATALOADER)
        loader.save(str(files[-1]))
    return files


class Rotation:
    """TaskSession keeps only its last few checkpoints. This deletes as it does only if it was told a limit."""

    def __init__(self, limit: int, deletes: bool) -> None:
        self._limit, self._deletes = limit, deletes
        self._saved: list[tuple[Path, list[Path]]] = []

    def add(self, folder: Path, files: list[Path]) -> None:
        self._saved.append((folder, files))
        if len(self._saved) <= self._limit:
            return
        oldest, its_files = self._saved.pop(0)
        if oldest == folder:
            warn(f"On an IPU this would delete {folder} and raise FileNotFoundError: it is the next folder to go.")
        elif not self._deletes:
            warn(
                f"On an IPU this would delete {oldest}: TaskSession keeps its last {self._limit} (max_checkpoints). "
                "Pass max_checkpoints= to HostSession to do the same."
            )
        else:
            for file in its_files:
                file.unlink(missing_ok=True)
            for emptied in (oldest / MODEL, oldest):
                with suppress(OSError):  # it holds other files
                    emptied.rmdir()
