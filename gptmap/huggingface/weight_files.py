"""Which of a folder's files hold its weights."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Collection, NamedTuple

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import foreign_folder
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.huggingface.configs import CONFIG
from gptmap.huggingface.folders import Folder
from gptmap.huggingface.hub import Repository
from gptmap.report import listed

INDEX = ".index.json"
ANY_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.[^.]+)?\.json")  # a variant's has its name before `.json`
NUMBERED = re.compile(r"(.*)-([0-9]{1,9})-of-([0-9]{1,9})(\..+)")
STANDARD_FILES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
TRAINING_FILES = ("latest_student.pt", "ckpt.pt")
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl")
NOT_WEIGHTS = (
    *("optimizer", "scheduler", "training_args", "training_state", "rng_state", "random_states"),
    *("scaler", "dataloader", "adapter_"),
)


class WeightFiles(NamedTuple):
    names: list[str]
    index_file: SourceFile | None = None


def has_weights(folder: Folder) -> bool:
    return bool(_candidates(folder.names))


def weight_files(folder: Folder, name: str | None) -> WeightFiles:
    """`name` is the file that the user named, if any."""
    chosen = [name] if name else _choose(folder)
    if not (ANY_INDEX.fullmatch(chosen[0]) or chosen[0].endswith(INDEX)):
        return WeightFiles(chosen)
    index = SourceFile(folder.fetch(chosen[0]))
    shards = _shards_in(index.path)
    absent = [shard for shard in shards if shard not in folder.names and not (folder.path / shard).is_file()]
    if absent:
        _check_reached(folder)
        raise GptmapError(f"{index.path} names shards that are absent: {listed(absent)}.\nDownload or copy them.")
    return WeightFiles(shards, index)


def _choose(folder: Folder) -> list[str]:
    named = _named_in_config(folder)
    if named:
        return [named]
    for name in (*STANDARD_FILES, *TRAINING_FILES):
        if name in folder.names:
            if name + INDEX in folder.names:
                warn(f"{folder} has both {name} and {name + INDEX}. The index is ignored, as transformers ignores it.")
            return [name]
    foreign = foreign_folder(folder.path)
    if foreign:
        raise GptmapError(foreign)
    found = _candidates(folder.names)
    if not found:
        _check_reached(folder)
        raise GptmapError(f"{folder} holds no weights: no model.safetensors, pytorch_model.bin or other torch file.")
    numbered = [match for match in map(NUMBERED.fullmatch, found) if match]
    sets = {(match[1], int(match[3]), match[4]) for match in numbered}
    if len(numbered) == len(found) and len(sets) == 1:
        _check_complete(folder, {int(match[2]) for match in numbered}, int(numbered[0][3]))
    elif len(found) > 1:
        raise GptmapError(f"{folder} holds several weights files and no one index: {listed(found)}.\nName one.")
    return found


def _candidates(names: Collection[str]) -> list[str]:
    plausible = [name for name in names if "/" not in name and not any(word in name for word in NOT_WEIGHTS)]
    indexes = [name for name in plausible if ANY_INDEX.fullmatch(name)]
    return indexes or [name for name in plausible if name.endswith(SUFFIXES)]


def _check_complete(folder: Folder, numbers: set[int], count: int) -> None:
    limits.enforce(f"The number of shards in {folder}", count, limits.VARIABLES)
    absent = sorted(set(range(1, count + 1)) - numbers)
    if len(numbers) < count:
        _check_reached(folder)
        raise GptmapError(
            f"Of the {count} shards in {folder}, these are absent: {listed(absent)}.\nDownload or copy them."
        )


def _check_reached(folder: Folder) -> None:
    if isinstance(folder, Repository):
        folder.check_reached()


def _named_in_config(folder: Folder) -> str | None:
    """transformers loads the file that `transformers_weights` names, whatever else is there."""
    named = None
    with suppress(GptmapError, OSError):  # a config is judged where it is needed, and another may have been given
        named = read_json(folder.path / CONFIG).get("transformers_weights")
    if named is None:
        return None
    if not isinstance(named, str) or named not in folder.names:
        _check_reached(folder)
        raise GptmapError(f"transformers_weights in {folder}'s {CONFIG} is {named!r}, and the folder has no such file.")
    return named


def _shards_in(index: Path) -> list[str]:
    """An index only names files. Their tensors are judged by the key check."""
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise GptmapError(f"{index} has no weight_map from tensors to files.")
    limits.enforce(f"The number of tensors in {index}", len(places), limits.VARIABLES)
    shards = sorted(set(places.values()))
    for name in (*places, *shards):
        if name.startswith("/") or ".." in PurePosixPath(name.replace("\\", "/")).parts or "\0" in name:
            raise GptmapError(f"{index} names {name}, which points outside its folder.")
    return shards
