"""Reading the safetensors files that torch's HuggingFaceStorageWriter writes for each rank.

A file's metadata says where each of its tensors starts in the whole one. Nothing records the whole shapes.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Sequence, cast

from gptmap import limits
from gptmap.errors import GptmapError, listed
from gptmap.formats.diagnosis import damaged
from gptmap.formats.safetensors import read_metadata, read_safetensors
from gptmap.formats.sharded.grid import Box, Chunk, GridArray, tile_exactly
from gptmap.formats.sharded.shards import Shards, check_ranks_differ, missing_file
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, LazyArray

FILE = re.compile(r"shard-(?P<rank>[0-9]{1,9})-model-[0-9]+-of-(?P<count>[0-9]+)\.safetensors")


def find(folder: Path, for_optimizer: bool) -> Path | None:
    return folder if _file_names(folder) else None


def _file_names(folder: Path) -> list[re.Match[str]]:
    matches = (FILE.fullmatch(path.name) for path in sorted(folder.glob("shard-*.safetensors")))
    return [match for match in matches if match]


def read(folder: Path) -> Shards:
    names = _file_names(folder)
    _check_ranks(folder, names)
    files = [SourceFile(folder / name[0]) for name in names]
    chunks: dict[str, list[tuple[Box, LazyArray, SourceFile]]] = {}
    for file in files:
        arrays = read_safetensors(file)
        for key, offsets in _offsets(file, list(arrays)).items():
            chunks.setdefault(key, []).append((Box(offsets, arrays[key].shape), arrays[key], file))
        limits.enforce(f"The number of tensors in {folder}", len(chunks), limits.VARIABLES)
    check_ranks_differ(files)
    tensors = {key: _tensor(key, *zip(*own)) for key, own in chunks.items()}
    return Shards(folder, tuple(files), tensors, records_shapes=False)


def _check_ranks(folder: Path, names: Sequence[re.Match[str]]) -> None:
    """Refuse shard files that come from different saves, or whose rank numbers have a gap."""
    ranks = {int(name["rank"]) for name in names}
    for rank in range(1, len(ranks) + 1):
        if rank not in ranks:
            raise missing_file(folder / f"shard-{rank:05}-model-*.safetensors")
    for name in names:
        if name["count"] != names[0]["count"]:
            raise GptmapError(f"{folder / name[0]} and {names[0][0]} come from different saves.")


def _offsets(file: SourceFile, keys: Sequence[str]) -> dict[str, tuple[int, ...]]:
    try:
        info = json.loads(cast(Any, read_metadata(file))["DCP_SHARDING_INFO"])
        offsets = {key: tuple(info[key]["saved_offsets"]) for key in keys}
        if not all(type(number) is int and number >= 0 for own in offsets.values() for number in own):
            raise ValueError("an offset is no count")
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(file.path, f"its DCP_SHARDING_INFO does not place every tensor: {error!r}") from error
    return offsets


def _tensor(key: str, boxes: Sequence[Box], arrays: Sequence[LazyArray], files: Sequence[SourceFile]) -> LazyArray:
    filled = [(box, array) for box, array in zip(boxes, arrays) if 0 not in box.sizes]
    ends = ([offset + size for offset, size in zip(*box)] for box, _ in filled)
    spec = ArraySpec(key, tuple(map(max, zip(*ends))) if filled else arrays[0].shape, arrays[0].dtype)
    if any(array.dtype != spec.dtype for array in arrays) or not tile_exactly([box for box, _ in filled], spec.shape):
        raise GptmapError(
            f"The chunks of {key} in {files[0].path.parent} overlap, leave a gap or differ in dtype. They are in "
            f"{listed(file.path.name for file in files)}. A file is missing, or two saves are mixed."
        )

    def chunk(box: Box, array: LazyArray) -> Chunk:
        return box.as_chunk(spec, lambda: array)

    return GridArray(spec, lambda: [chunk(box, array) for box, array in filled])
