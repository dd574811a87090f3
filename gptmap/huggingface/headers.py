"""What a model's files hold, without their values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import weights_format
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, Stored
from gptmap.formats.torch_reader import Placeholder, read_torch
from gptmap.report import listed

SafetensorsReader = Callable[[SourceFile], Mapping[str, Stored]]
Saved = Mapping[object, object]  # a state dict, perhaps inside whatever else a training script saved


@dataclass(frozen=True)
class Contents:
    saved: Saved
    where: str
    files: tuple[SourceFile, ...] = ()
    torch_files: tuple[SourceFile, ...] = ()


class Entry(NamedTuple):
    """A tensor, or an object that may stand where one should."""

    container: str  # the keys that lead to its dict, each with a dot after it
    key: str
    value: object

    @property
    def path(self) -> str:
        return self.container + self.key


def read_saved(file: SourceFile) -> object:
    """The contents of a torch file."""
    unpickled = read_torch(file)
    if isinstance(unpickled.content, Placeholder):
        raise whole_object(str(file.path), unpickled.content)
    if unpickled.placeholders:
        names = listed(unpickled.placeholders, most=20)
        warn(f"{file.path} also holds objects, which are passed over without running their code: {names}.")
    return unpickled.content


def whole_object(where: str, placeholder: Placeholder) -> GptmapError:
    return GptmapError(
        f"{where} holds a whole pickled {placeholder.name}, and gptmap never runs a checkpoint's code.\n"
        "If you trust the file, load it yourself and save its state_dict()."
    )


def read_contents(files: Iterable[SourceFile], where: str, read_safetensors: SafetensorsReader) -> Contents:
    saved: dict[object, object] = {}
    homes: dict[object, SourceFile] = {}
    all_files, torch_files = tuple(files), []
    for file in all_files:
        if weights_format(file) == "safetensors":
            content: object = read_safetensors(file)
        else:
            content = read_saved(file)
            torch_files.append(file)
        for key, value in as_saved(content, str(file.path)).items():
            if homes.setdefault(key, file) is not file:
                raise GptmapError(f"{key} is in both {homes[key].path} and {file.path}, so two saves are mixed.")
            saved[key] = value
        limits.enforce(f"The number of tensors in {where}", len(saved), limits.VARIABLES)
    if any("language_model.embedding." in entry.path for entry in entries_of(saved)):
        raise GptmapError(f"{where} is a Megatron checkpoint.\nConvert it to Hugging Face's format first.")
    return Contents(saved, where, all_files, tuple(torch_files))


def as_saved(content: object, where: str) -> Saved:
    if not isinstance(content, Mapping):
        kind = "tensor" if isinstance(content, Stored) else type(content).__name__
        raise GptmapError(f"{where} holds a {kind}, not a state dict.")
    return content


def is_tensor(value: object) -> bool:
    return isinstance(value, (Stored, np.ndarray)) or hasattr(value, "detach")


def entries_of(saved: Saved, container: str = "", depth: int = 1) -> Iterator[Entry]:
    """Nested keys join with dots."""
    limits.enforce("The depth of nesting in the source", depth, limits.NESTING)
    for key, value in saved.items():
        if isinstance(value, Mapping):
            yield from entries_of(value, f"{container}{key}.", depth + 1)
        elif is_tensor(value) or isinstance(value, Placeholder):
            yield Entry(container, str(key), value)


class NotFetched(Stored):
    """A tensor on the Hub, of which only the header is known."""

    def __init__(self, spec: ArraySpec) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        raise GptmapError(f"Only the header of {self.name} was fetched.")
