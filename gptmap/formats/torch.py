"""torch's files and tensors. Files only ever load weights-only."""

from __future__ import annotations

import inspect
import pickle
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.extras import require
from gptmap.formats.archive import open_archive
from gptmap.formats.container import Container
from gptmap.formats.diagnosis import check_not_placeholder, damaged
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, MemoryArray, Stored

if TYPE_CHECKING:
    import torch

REFUSED_GLOBAL = re.compile(r"(?:Unsupported global: GLOBAL|Unsupported class|unsupported GLOBAL) ([\w.]+)")


def load_torch(source: SourceFile) -> Any:
    path = source.path
    check_not_placeholder(path)
    require(f"Reading {path.name}", "torch")
    with open(path, "rb") as file:
        is_zip = file.read(4) == b"PK\3\4"  # as torch decides; it holds for a truncated archive too
    if is_zip:
        _check_archive(path)
    import torch

    can_map = is_zip and "mmap" in inspect.signature(torch.load).parameters  # from torch 2.1
    options: dict[str, Any] = {"mmap": True} if can_map else {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own deprecations and pickle-protocol remarks
            return torch.load(str(path), map_location="cpu", weights_only=True, **options)
    except Exception as error:  # torch raises many kinds on damaged input
        raise _explain(path, error) from error


def _check_archive(path: Path) -> None:
    with open_archive(path) as archive:
        members = archive.infolist()
    limits.enforce(f"The number of tensors in {path}", len(members), limits.VARIABLES)
    pickled = sum(member.file_size for member in members if member.filename.endswith(".pkl"))
    limits.enforce(f"The header size of {path} in bytes", pickled, limits.HEADER_BYTES)


def _explain(path: Path, error: Exception) -> GptmapError:
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return GptmapError(
            f"torch cannot load or map {path} in this host's memory.\n"
            "Convert it on a larger host, or from safetensors, which needs little."
        )
    if not isinstance(error, pickle.UnpicklingError):
        return damaged(path, error)
    refused = REFUSED_GLOBAL.search(str(error))
    cause = f"needs code to load ({refused[1]})" if refused else "is truncated, or is a pickle that needs code to load"
    return GptmapError(
        f"{path} {cause}, and gptmap never runs a checkpoint's code.\n"
        "If you trust the file, load it yourself and save only its tensors: torch.save(model.state_dict(), path)."
    )


class TorchArray(Stored):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tuple(tensor.shape), str(tensor.dtype).replace("torch.", ""))
        self.tensor = tensor.detach()

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        if self.tensor.is_meta or self.tensor.is_sparse:
            raise GptmapError(f"{self.name} is a meta or sparse tensor. Load the model's weights as dense tensors.")
        values = self.tensor.reshape(self.flat_shape)[rows, columns].cpu()
        return (values.float() if self.dtype == "bfloat16" else values).numpy()


def as_stored(name: str, value: Any) -> Stored | None:
    """A torch or numpy array as a Stored; None for anything else."""
    if isinstance(value, np.ndarray):
        return MemoryArray(name, value)
    return TorchArray(name, value) if hasattr(value, "detach") else None


class TorchContainer(Container):
    """torch.save cannot stream, so the arrays are staged headerless and saved from a mapping of that file."""

    def __init__(self, name: str, arrays: Sequence[ArraySpec], arrange: Callable[[dict[str, Any]], object]) -> None:
        require(f"Writing {name}", "torch")
        super().__init__(name, arrays)
        self._arrange, self.scratch_bytes = arrange, self.end

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        import torch

        staged, sealed = np.memmap(path, np.uint8, "r+"), path.with_suffix(".sealed")
        tensors = {
            spec.name: torch.from_numpy(np.ndarray(spec.shape, spec.dtype, staged, self.offsets[spec.name]))
            for spec in self.arrays
        }
        try:
            with open(sealed, "wb") as file:
                torch.save(self._arrange(tensors), file)
        except RuntimeError as error:  # how torch reports a failed write
            raise GptmapError(f"{self.name} could not be written. Is the disk full?") from error
        return sealed
