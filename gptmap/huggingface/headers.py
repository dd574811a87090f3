"""What a model's files hold, without their values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import weights_format
from gptmap.formats.inert_pickle import Placeholder
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, Stored
from gptmap.formats.torch_reader import Unpickled, read_torch
from gptmap.report import listed
from gptmap.tensors.matrix import Leaf, same_values

OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states")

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

    @property
    def is_optimizer_state(self) -> bool:
        return any(key in OPTIMIZER_KEYS for key in self.container.split("."))


def read_saved(file: SourceFile, is_read_already: bool = False) -> object:
    """The contents of a torch file. Its objects are warned of only when it is first read."""
    unpickled = _unpickle(file)
    if not is_read_already:
        _warn_of_objects(str(file.path), unpickled.placeholders)
    return unpickled.content


def _unpickle(file: SourceFile) -> Unpickled:
    unpickled = read_torch(file)
    if isinstance(unpickled.content, Placeholder):
        raise whole_object(str(file.path), unpickled.content)
    return unpickled


def _warn_of_objects(where: str, classes: Collection[str]) -> None:
    if classes:
        names = listed(sorted(classes), most=20)
        warn(f"{where} also holds objects, which are passed over without running their code: {names}.")


def whole_object(where: str, placeholder: Placeholder) -> GptmapError:
    return GptmapError(
        f"{where} holds a whole pickled {placeholder.name}, and gptmap never runs a checkpoint's code.\n"
        "If you trust the file, load it yourself and save its state_dict()."
    )


def read_contents(files: Sequence[SourceFile], where: str, read_safetensors: SafetensorsReader) -> Contents:
    """All the shards of one save."""
    saved: dict[object, object] = {}
    homes: dict[object, SourceFile] = {}
    classes: set[str] = set()
    torch_files = tuple(file for file in files if weights_format(file) == "torch")
    for file in files:
        shard = _unpickle(file) if file in torch_files else Unpickled(read_safetensors(file), ())
        classes.update(shard.placeholders)
        for key, value in as_saved(shard.content, str(file.path)).items():
            if key in homes:
                raise GptmapError(f"{key} is in both {homes[key].path} and {file.path}, so two saves are mixed.")
            saved[key], homes[key] = value, file
        limits.enforce(f"The number of tensors in {where}", len(saved), limits.VARIABLES)
    if any("language_model.embedding." in entry.path for entry in entries_of(saved)):
        raise GptmapError(f"{where} is a Megatron checkpoint.\nConvert it to Hugging Face's format first.")
    _warn_of_objects(where, classes)
    return Contents(saved, where, tuple(files), torch_files)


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


def are_equal(first: Stored, second: Stored) -> bool:
    """As far as can be known without fetching."""
    if isinstance(first, NotFetched) or isinstance(second, NotFetched) or 0 in first.shape:
        return first.shape == second.shape
    return first is second or (first.shape == second.shape and same_values(Leaf(first), Leaf(second)))
