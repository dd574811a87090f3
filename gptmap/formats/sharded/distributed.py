"""Reading the format of torch.distributed.checkpoint, which FSDP, accelerate and torchtitan write.

Tensors are stored in pieces. The file `.metadata` gives each piece's `.distcp` file and offset, and the bytes there are
what `torch.save` writes for that piece.
"""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import CONVERT_MEGATRON, check_not_placeholder, damaged
from gptmap.formats.inert_pickle import InertUnpickler, PickleBytes, Placeholder
from gptmap.formats.sharded.grid import Box, Chunk, GridArray, tile_exactly
from gptmap.formats.sharded.shards import Shards, check_ranks_differ, missing_file
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, LazyArray
from gptmap.formats.torch_pickle import TENSOR_DTYPES, TensorView
from gptmap.formats.torch_reader import lazy_tensor, open_torch_file, read_torch

METADATA = ".metadata"
# The folders that accelerate and Trainer make.
MODEL_FOLDERS = "pytorch_model_fsdp_[0-9]*"
OPTIMIZER_FOLDERS = "optimizer_[0-9]*"
METADATA_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.metadata\.(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|(Tensor|Chunk|Bytes)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\._shard\.sharded_tensor\.metadata\.(TensorProperties|MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
    r"|torch\.(Size|serialization\._get_layout)|pathlib(\._local)?\.PosixPath"
)
CHUNK_CLASSES = re.compile(
    r"torch\._utils\._rebuild_(tensor_v2|tensor_v3|parameter)|collections\.OrderedDict|torch\.(storage\.)?[A-Za-z0-9]+Storage"
)


def find(folder: Path, for_optimizer: bool) -> Path | None:
    inner = sorted(folder.glob(OPTIMIZER_FOLDERS if for_optimizer else MODEL_FOLDERS))
    with_shards = [place for place in inner if any(place.glob("*.distcp"))]
    if len(with_shards) > 1:
        raise GptmapError(f"{folder} holds both {with_shards[0].name} and {with_shards[1].name}. Name one of them.")
    if with_shards:
        return with_shards[0]
    return folder if any(folder.glob("*.distcp")) else None


def read(folder: Path) -> Shards:
    _check_is_usual(folder)
    file = SourceFile(folder / METADATA)
    limits.enforce(f"The size in bytes of {file.path}", file.size, limits.SHARD_METADATA_BYTES)
    check_not_placeholder(file.path)
    with file.open() as stream:
        pickled = stream.read() or b""
    unpickler = _MetadataUnpickler(pickled, str(file.path))
    try:
        metadata = unpickler.load().state
        places = _Places(folder, metadata["storage_data"])
        entries = metadata["state_dict_metadata"]
        limits.enforce(f"The number of tensors in {file.path}", len(entries), limits.VARIABLES)
        is_tensor = {key: entry.name.endswith("TensorStorageMetadata") for key, entry in entries.items()}
        tensors = {key: _tensor(key, entry.state, places) for key, entry in entries.items() if is_tensor[key]}
        values = {key: places.of(key, None).read_value for key in entries if not is_tensor[key]}
        paths = _nested_paths(metadata.get("planner_data"))
    except GptmapError:
        raise
    except Exception as error:  # a damaged pickle, or one of another structure, can raise any kind
        raise damaged(file.path, f"it is not the metadata that torch writes: {error!r}") from error
    places.check_files()
    vetted = pickled if unpickler.has_only_own_classes else None
    return Shards(folder, (file, *places.files.values()), tensors, values, paths, vetted)


def _check_is_usual(folder: Path) -> None:
    if (folder / "common.pt").exists():
        raise GptmapError(f"{folder} is a Megatron checkpoint.\n{CONVERT_MEGATRON}")
    if of_one_rank := next(folder.glob(f"__*{METADATA}"), None):
        raise GptmapError(
            f"{of_one_rank} describes only one rank's shards, and gptmap needs one {METADATA} for all.\n"
            "Save the checkpoint with use_collectives=True."
        )
    if not (folder / METADATA).exists():
        raise GptmapError(
            f"{folder / METADATA} is missing. torch writes it last, so the save was interrupted, or the folder was "
            "copied without its hidden files."
        )


class _Record(Placeholder):
    """A stand-in for an object in `.metadata`. Its `state` is usually the dict of the object's attributes."""

    state: Any = None

    def take_state(self, state: object) -> None:
        self.state = state


class _MetadataUnpickler(InertUnpickler):
    """A safe unpickler for `.metadata`, with a limit on instructions that grows with the file's size."""

    def __init__(self, pickled: bytes, where: str) -> None:
        super().__init__(PickleBytes(pickled, most_steps=2 * len(pickled)), where)
        self._changes_a_class = False

    def call(self, name: str, arguments: tuple[object, ...]) -> object:
        return arguments[0] if name == "torch.Size" and arguments else _Record(name)

    def set_state(self, target: object, state: object) -> None:
        self._changes_a_class |= not isinstance(target, _Record)
        super().set_state(target, state)

    @property
    def has_only_own_classes(self) -> bool:
        """Whether the pickle names only this format's own classes, so that it is safe to let torch load it."""
        are_own = all(name in TENSOR_DTYPES or METADATA_CLASSES.fullmatch(name) for name in self.names)
        return are_own and not self._changes_a_class


class _Place(NamedTuple):
    """The location of one item of a distributed checkpoint: its file, its offset and its length."""

    file: SourceFile
    window: range

    def read_value(self) -> object:
        return read_torch(self.file, self.window).content

    def open_chunk(self, spec: ArraySpec) -> LazyArray:
        saved = open_torch_file(self.file, self.window)
        for name in saved.names:
            if not (name in TENSOR_DTYPES or CHUNK_CLASSES.fullmatch(name)):
                raise GptmapError(f"A chunk of {spec.name} in {self.file.path} holds a {name}, and not only a tensor.")
        view = saved.content
        if not isinstance(view, TensorView) or (view.shape, view.dtype) != (spec.shape, spec.dtype):
            raise GptmapError(
                f"{self.file.path} does not hold the chunk of {spec.name} that {METADATA} describes, {spec}. "
                "They probably come from different saves."
            )
        return lazy_tensor(spec.name, view, saved)


class _Places:
    """An index of where each chunk and each plain value is stored in the `.distcp` files."""

    def __init__(self, folder: Path, storage: Mapping[Any, Any]) -> None:
        self._folder = folder
        self.files: dict[str, SourceFile] = {}
        self._ends: dict[str, int] = {}
        self._places: dict[tuple[str, object], _Place] = {}
        for index, info in storage.items():
            offsets = index.state.get("offset")
            self._places[_text(index.state["fqn"]), offsets and _sizes(offsets)] = self._place(info.state)

    def _place(self, info: Mapping[str, Any]) -> _Place:
        name = _text(info["relative_path"])
        if name not in self.files:
            self.files[name] = self._file(name)
        if info.get("transform_descriptors"):
            raise GptmapError(f"{self.files[name].path} is compressed or encrypted. Save it without extensions.")
        start, length = _sizes((info["offset"], info["length"]))
        self._ends[name] = max(self._ends.get(name, 0), start + length)
        return _Place(self.files[name], range(start, start + length))

    def _file(self, name: str) -> SourceFile:
        if Path(name).name != name or "\0" in name:
            raise GptmapError(f"{self._folder / METADATA} names {name}, which is not a file of its folder.")
        if not (self._folder / name).is_file():
            raise missing_file(self._folder / name)
        return SourceFile(self._folder / name)

    def of(self, key: str, offsets: tuple[int, ...] | None) -> _Place:
        if (key, offsets) not in self._places:
            raise GptmapError(f"{self.metadata_file} does not say where all of {key} is stored.")
        return self._places[key, offsets]

    @property
    def metadata_file(self) -> Path:
        return self._folder / METADATA

    def check_files(self) -> None:
        """Refuse files that are truncated, or that belong to another save."""
        for name, file in self.files.items():
            if file.size != self._ends[name]:
                check_not_placeholder(file.path)
                raise GptmapError(
                    f"{file.path} has {file.size:,} bytes, but {METADATA} describes {self._ends[name]:,}. "
                    "It is truncated, or it comes from another save or rank."
                )
        for path in sorted(self._folder.glob("*.distcp")):
            if path.name not in self.files and path.stat().st_size:
                raise GptmapError(
                    f"{path} is not named in {METADATA}, so two saves are mixed. If it is stale, remove it."
                )
        check_ranks_differ(self.files.values())


def _tensor(key: str, entry: Mapping[str, Any], places: _Places) -> LazyArray:
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    spec = ArraySpec(_text(key), _sizes(entry["size"]), dtype.name.rpartition(".")[2])
    # torch may list a chunk again for each rank that has a replica of it.
    listed = dict.fromkeys(
        Box(_sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"])) for chunk in entry["chunks"]
    )
    boxes = [box for box in listed if 0 not in box.sizes]
    if not tile_exactly(boxes, spec.shape):
        raise GptmapError(f"The chunks of {key} in {places.metadata_file} overlap or leave a gap.")
    stored = [places.of(key, tuple(box.offsets)) for box in boxes]

    def list_chunks() -> list[Chunk]:
        specs = (ArraySpec(key, tuple(box.sizes), spec.dtype) for box in boxes)
        return [box.as_chunk(spec, partial(place.open_chunk, own)) for box, place, own in zip(boxes, stored, specs)]

    return GridArray(spec, list_chunks)


def _nested_paths(planner_data: object) -> dict[str, Sequence[object]]:
    """Map each flattened key such as "a.b" to its parts, such as ("a", "b"), if the checkpoint records them."""
    recorded = planner_data.items() if isinstance(planner_data, dict) else ()
    return {
        key: path
        for key, path in recorded
        if isinstance(path, tuple)
        and all(isinstance(part, (str, int)) for part in path)
        and ".".join(map(str, path)) == key
    }


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is no text")
    return value


def _sizes(numbers: object) -> tuple[int, ...]:
    if (
        not isinstance(numbers, tuple)
        or len(numbers) > 64
        or not all(type(n) is int and 0 <= n < 2**63 for n in numbers)
    ):
        raise TypeError("a shape or an offset is no tuple of counts")
    return numbers
