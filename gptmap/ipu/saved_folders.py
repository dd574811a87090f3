"""The folders that a session saves and loads, as popxl-addons' TaskSession treats them."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Mapping, Protocol

import numpy as np

from gptmap.errors import warn
from gptmap.ipu.checkpoint_reader import DATALOADER, MODEL, SESSION_INFO


class DataLoader(Protocol):
    def save(self, filename: str, /) -> object: ...

    def resume(self, *, filename: str) -> object: ...

    def get_state(self) -> object: ...


def check_is_text(checkpoint_dir: object) -> None:
    if not isinstance(checkpoint_dir, str):
        raise AttributeError(f"TaskSession needs checkpoint_dir as a str, not a {type(checkpoint_dir).__name__}.")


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

    def check(self, folder: Path) -> None:
        if len(self._saved) >= self._limit and self._saved[0][0] == folder:
            raise FileNotFoundError(
                f"TaskSession would delete {folder} and then fail to save into it, since it keeps only its last "
                f"{self._limit} (max_checkpoints). Save to another folder."
            )

    def add(self, folder: Path, files: list[Path]) -> None:
        self._saved.append((folder, files))
        if len(self._saved) <= self._limit:
            return
        oldest, its_files = self._saved.pop(0)
        if not self._deletes:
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
