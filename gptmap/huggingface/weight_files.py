"""Choosing the files of a folder that hold its weights, and reading their headers."""

from __future__ import annotations

import re
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError, listed, warn
from gptmap.formats.diagnosis import CONVERT_MEGATRON, USE_TRANSFORMERS, foreign_folder, weights_format
from gptmap.formats.documents import read_json
from gptmap.formats.inert_pickle import Placeholder
from gptmap.formats.run_listing import refuse_run_folder
from gptmap.formats.sharded import ShardsReader, find_shards
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, LazyArray
from gptmap.formats.torch_reader import TorchContents, read_torch
from gptmap.huggingface.configs import CONFIG
from gptmap.huggingface.hub import Folder, Location
from gptmap.model.unsharded import Origin
from gptmap.tensors.matrix import ArrayMatrix, same_values

INDEX = ".index.json"
ANY_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.[^.]+)?\.json")  # a variant's has its name before `.json`
NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,9})-of-(?P<count>[0-9]{1,9})(?P<suffix>\..+)")
STANDARD_FILES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
TRAINING_FILES = ("latest_student.pt", "ckpt.pt")
FOREIGN_CONFIG = "params.json"  # goes with torch files that have other names for their tensors
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl")
NOT_WEIGHTS = re.compile(
    "optimizer|scheduler|training_args|training_state|rng_state|random_states|scaler|dataloader|adapter_model"
)

OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states")

SafetensorsReader = Callable[[SourceFile], Mapping[str, LazyArray]]
Saved = Mapping[object, object]  # a state dict, perhaps inside whatever else a training script saved


class WeightFiles(NamedTuple):
    names: list[str]
    index_file: SourceFile | None = None


def has_weights(folder: Folder) -> bool:
    return bool(_candidates(folder))


def weight_files(place: Location) -> WeightFiles:
    folder = place.folder
    name = place.file or _named_in_config(folder) or _usual_file(folder)
    names = [name] if name else _unusual_files(folder)
    return _indexed(folder, names[0]) if _is_index(names[0]) else WeightFiles(names)


def _named_in_config(folder: Folder) -> str | None:
    """Return the weights file that the config names in `transformers_weights`, if it names one."""
    named = None
    with suppress(GptmapError, OSError):  # a config is judged where it is needed, and another may have been given
        named = read_json(folder.path / CONFIG).get("transformers_weights")
    if named is None:
        return None
    if not named or not isinstance(named, str) or _leads_outside(named) or not folder.has(named):
        folder.check_reached()
        raise GptmapError(f"transformers_weights in {folder}'s {CONFIG} is {named!r}, and the folder has no such file.")
    return named


def _usual_file(folder: Folder) -> str | None:
    present = [name for name in (*STANDARD_FILES, *TRAINING_FILES) if folder.has(name)]
    if not folder.is_reached:  # a cache may have one format's index alone, and all of the other format
        present = [name for name in present if not _is_index(name) or all(map(folder.has, _shards_in(folder, name)))]
    if not present:
        return None
    name = present[0]
    if folder.has(name + INDEX):
        warn(f"{folder} has both {name} and {name + INDEX}. The index is ignored, as transformers ignores it.")
    return name


def _unusual_files(folder: Folder) -> list[str]:
    """Find weights files with unusual file names. The folder must have just one file, index or numbered series."""
    candidates = _candidates(folder)
    foreign = foreign_folder(str(folder), folder.names)
    is_only_beside = candidates and folder.has(CONFIG) and not folder.has(FOREIGN_CONFIG)  # as an ONNX export may be
    if foreign and not is_only_beside:
        raise GptmapError(foreign)
    if not candidates:
        folder.check_reached()
        refuse_run_folder(folder.path)
        raise _no_weights(folder)
    shards = [match for match in map(NUMBERED.fullmatch, candidates) if match]
    saves = {shard.group("stem", "count", "suffix") for shard in shards}
    if len(shards) == len(candidates) and len(saves) == 1:
        _check_complete(folder, shards)
    elif len(candidates) > 1:
        raise GptmapError(f"{folder} holds several weights files and no one index: {listed(candidates)}.\nName one.")
    return candidates


def _candidates(folder: Folder) -> list[str]:
    plausible = [name for name in folder.names if "/" not in name and not NOT_WEIGHTS.search(name)]
    indexes = [name for name in plausible if ANY_INDEX.fullmatch(name)]
    return indexes or [name for name in plausible if name.endswith(SUFFIXES)]


def _no_weights(folder: Folder) -> GptmapError:
    message = f"{folder} holds no weights: no model.safetensors, pytorch_model.bin or other torch file."
    passed_over = [name for name in folder.names if name.endswith(SUFFIXES)]
    if passed_over:
        message += f"\nIf they are in {listed(passed_over)}, name that file."
    return GptmapError(message)


def _check_complete(folder: Folder, shards: Sequence[re.Match[str]]) -> None:
    count = int(shards[0]["count"])
    numbers = {int(shard["number"]) for shard in shards}
    limits.enforce(f"The number of shards in {folder}", count, limits.VARIABLES)
    if len(numbers) < count:  # by their count, since some programs number them from 0
        folder.check_reached()
        absent = listed(number for number in range(1, count + 1) if number not in numbers)
        raise GptmapError(f"Of the {count} shards in {folder}, these are absent: {absent}.\nDownload or copy them.")


def _is_index(name: str) -> bool:
    return name.endswith(INDEX) or bool(ANY_INDEX.fullmatch(name))


def _indexed(folder: Folder, index_name: str) -> WeightFiles:
    index = SourceFile(folder.fetch(index_name))
    shards = _shards_in(folder, index_name)
    absent = [shard for shard in shards if not folder.has(shard)]
    if absent:
        folder.check_reached()
        raise GptmapError(f"{index.path} names shards that are absent: {listed(absent)}.\nDownload or copy them.")
    return WeightFiles(shards, index)


def _shards_in(folder: Folder, index_name: str) -> list[str]:
    """Return the names of the files that an index lists. Which tensors they hold is checked later."""
    index = folder.fetch(index_name)
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise GptmapError(f"{index} has no weight_map from tensors to files.")
    limits.enforce(f"The number of tensors in {index}", len(places), limits.VARIABLES)
    shards = sorted(set(places.values()))
    for name in (*places, *shards):
        if _leads_outside(name):
            raise GptmapError(f"{index} names {name}, which points outside its folder.")
    return shards


def _leads_outside(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return path.is_absolute() or ".." in path.parts or "\0" in name


@dataclass(frozen=True)
class FileContents:
    """Everything in a model's weights files, which may include an optimizer or other models."""

    saved: Saved
    where: str  # names the save in messages
    origin: Origin


class SavedEntry(NamedTuple):
    """One tensor in a saved file, with the keys that lead to it. It may be a placeholder for an unknown object."""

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
    """Return the contents of a torch file. On the first read, warn about any pickled objects that were skipped."""
    unpickled = _unpickle(file)
    if not is_read_already:
        _warn_of_objects(str(file.path), unpickled.placeholders)
    return unpickled.content


def _unpickle(file: SourceFile) -> TorchContents:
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


def read_contents(files: Sequence[SourceFile], where: str, read_safetensors: SafetensorsReader) -> FileContents:
    """Read the headers of all the files of one save."""
    saved: dict[object, object] = {}
    homes: dict[object, SourceFile] = {}
    classes: set[str] = set()
    torch_files = tuple(file for file in files if weights_format(file) == "torch")
    for file in files:
        shard = _unpickle(file) if file in torch_files else TorchContents(read_safetensors(file), ())
        classes.update(shard.placeholders)
        for key, value in as_saved(shard.content, str(file.path)).items():
            if key in homes:
                raise GptmapError(f"{key} is in both {homes[key].path} and {file.path}, so two saves are mixed.")
            saved[key] = value
            homes[key] = file
        limits.enforce(f"The number of tensors in {where}", len(saved), limits.VARIABLES)
    _check_not_foreign(saved, where)
    _warn_of_objects(where, classes)
    return FileContents(saved, where, Origin(tuple(files), torch_files=torch_files))


def read_sharded(folder: Path, read_shards: ShardsReader) -> FileContents | None:
    """Read the headers of a folder's FSDP or DeepSpeed shards, or return None if it has none."""
    with _offering_other_weights(folder):
        reader_and_folder = find_shards(folder)
        if reader_and_folder is None:
            return None
        shards = read_shards(*reader_and_folder)
        saved = shards.state_dict()
        if not saved:
            raise GptmapError(f"{shards.folder} holds no weights.")
    _check_not_foreign(saved, str(shards.folder))
    return FileContents(saved, str(shards.folder), Origin(shards.files, folder, shards=shards))


@contextmanager
def _offering_other_weights(folder: Path) -> Iterator[None]:
    try:
        yield
    except GptmapError as error:
        other = next((folder / name for name in STANDARD_FILES if (folder / name).exists()), None)
        if other is None:
            raise
        raise GptmapError(f"{error}\nOr name {other} as the source. Its weights may be rounded to 16 bits.") from error


def _check_not_foreign(saved: Saved, where: str) -> None:
    if any("language_model.embedding." in entry.path for entry in entries_of(saved)):
        raise GptmapError(f"{where} is a Megatron checkpoint.\n{CONVERT_MEGATRON}")
    if "tok_embeddings.weight" in saved:
        raise GptmapError(f"{where} is in Meta's or Mistral's own format.\n{USE_TRANSFORMERS}")


def as_saved(content: object, where: str) -> Saved:
    if not isinstance(content, Mapping):
        kind = "tensor" if isinstance(content, LazyArray) else type(content).__name__
        raise GptmapError(f"{where} holds a {kind}, not a state dict.")
    return content


def is_tensor(value: object) -> bool:
    return isinstance(value, (LazyArray, np.ndarray)) or hasattr(value, "detach")


def entries_of(saved: Saved, container: str = "", depth: int = 1) -> Iterator[SavedEntry]:
    """Yield every tensor in nested dicts, with the keys that lead to it joined by dots."""
    limits.enforce("The depth of nesting in the source", depth, limits.NESTING)
    for key, value in saved.items():
        if isinstance(value, Mapping):
            yield from entries_of(value, f"{container}{key}.", depth + 1)
        elif is_tensor(value) or isinstance(value, Placeholder):
            yield SavedEntry(container, str(key), value)


class UnfetchedTensor(LazyArray):
    """A tensor on the Hub, of which only the header is known."""

    def __init__(self, spec: ArraySpec) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        raise GptmapError(f"Only the header of {self.name} was fetched.")


def are_equal(first: LazyArray, second: LazyArray) -> bool:
    """Whether two tensors are equal. If one has not been fetched from the Hub, only their shapes are compared."""
    if isinstance(first, UnfetchedTensor) or isinstance(second, UnfetchedTensor) or 0 in first.shape:
        return first.shape == second.shape
    return first is second or (first.shape == second.shape and same_values(ArrayMatrix(first), ArrayMatrix(second)))
