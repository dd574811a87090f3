"""Which of a folder's files hold its weights."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple, Sequence

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import foreign_folder
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.huggingface.configs import CONFIG
from gptmap.huggingface.folders import Folder, Place
from gptmap.report import listed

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


class WeightFiles(NamedTuple):
    names: list[str]
    index_file: SourceFile | None = None


def has_weights(folder: Folder) -> bool:
    return bool(_candidates(folder))


def weight_files(place: Place) -> WeightFiles:
    folder = place.folder
    name = place.file or _named_in_config(folder) or _usual_file(folder)
    names = [name] if name else _unusual_files(folder)
    return _indexed(folder, names[0]) if _is_index(names[0]) else WeightFiles(names)


def _named_in_config(folder: Folder) -> str | None:
    """transformers loads the file that `transformers_weights` names, whatever else is there."""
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
    """The only weights file or index, or the only set of numbered shards."""
    found, foreign = _candidates(folder), foreign_folder(str(folder), folder.names)
    is_only_beside = found and folder.has(CONFIG) and not folder.has(FOREIGN_CONFIG)  # as an ONNX export may be
    if foreign and not is_only_beside:
        raise GptmapError(foreign)
    if not found:
        folder.check_reached()
        raise _no_weights(folder)
    shards = [match for match in map(NUMBERED.fullmatch, found) if match]
    saves = {shard.group("stem", "count", "suffix") for shard in shards}
    if len(shards) == len(found) and len(saves) == 1:
        _check_complete(folder, shards)
    elif len(found) > 1:
        raise GptmapError(f"{folder} holds several weights files and no one index: {listed(found)}.\nName one.")
    return found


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
    count, numbers = int(shards[0]["count"]), {int(shard["number"]) for shard in shards}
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
    """An index only names files. Their tensors are judged by the key check."""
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
