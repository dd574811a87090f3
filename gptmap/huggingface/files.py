"""Finding a folder's weights, and reading them whatever they are wrapped in."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Mapping

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import foreign_folder, weights_format
from gptmap.formats.documents import read_json
from gptmap.formats.safetensors import read_safetensors
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import Stored
from gptmap.formats.torch_reader import Placeholder, read_torch
from gptmap.formats.torch_tensors import as_stored
from gptmap.report import Report

INDEX = ".index.json"
STANDARD_FILES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
TRAINING_FILES = ("latest_student.pt", "ckpt.pt")
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl")
NOT_WEIGHTS = ("optimizer", "scheduler", "training_args", "rng_state", "scaler", "dataloader")
WRAPPERS = ("model", "state_dict", "model_state_dict", "module")
OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state")
OPTIMIZER_FILES = ("optimizer.pt", "latest_optimizer.pt")
MERGE_FIRST = "Merge it into its base model first, with PEFT's merge_and_unload()."


@dataclass(frozen=True)
class Tensors:
    """Tensors under the names that their source gives them."""

    by_name: Mapping[str, Stored]
    files: tuple[SourceFile, ...] = ()
    model_args: Mapping[str, Any] = field(default_factory=dict)  # nanoGPT's config
    strays: tuple[str, ...] = ()  # entries among them that are no tensors
    has_optimizer: bool = False


def find_weights(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in (*STANDARD_FILES, *TRAINING_FILES):
        if (path / name).exists() or (path / name).is_symlink():
            return path / name
    if foreign_folder(path):
        raise GptmapError(foreign_folder(path))
    if any(path.glob("adapter_*")):
        raise GptmapError(f"{path} holds a PEFT adapter alone. {MERGE_FIRST}")
    files = sorted(file.name for file in path.iterdir() if not file.name.startswith("."))
    found = [name for name in files if name.endswith(INDEX)] or [
        name for name in files if name.endswith(SUFFIXES) and not any(word in name for word in NOT_WEIGHTS)
    ]
    if len(found) == 1:
        return path / found[0]
    if found:
        raise GptmapError(f"{path} holds several weights files and no index: {', '.join(found[:6])}.\nName one.")
    raise GptmapError(f"{path} holds no weights: no model.safetensors, pytorch_model.bin or other torch file.")


def read_weights(path: Path) -> Tensors:
    if not path.name.endswith(INDEX):
        return _read_file(path)
    files = [SourceFile(path)]
    index, report = read_index(path), Report()
    shards = {name: path.parent / name for name in sorted(set(index.values()))}
    absent = [name for name, shard in shards.items() if not shard.is_file()]
    if absent:
        raise GptmapError(f"{path} names shards that are absent: {', '.join(absent)}.\nDownload or copy them.")
    tensors: dict[str, Stored] = {}
    for shard_name, shard in shards.items():
        found = _read_file(shard)
        files += found.files
        for name, tensor in found.by_name.items():
            if index.get(name) == shard_name:
                tensors[name] = tensor
            else:
                report.unknown.append(f"{name} in {shard_name}")
    report.missing += [f"{name} in {shard_name}" for name, shard_name in index.items() if name not in tensors]
    report.raise_any(f"The shards are not the ones that {path} lists.")
    return Tensors(tensors, tuple(files))


def read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
        raise GptmapError(f"{path} has no weight_map from tensors to files.")
    limits.enforce(f"The number of tensors in {path}", len(index), limits.VARIABLES)
    for name in (*index, *set(index.values())):
        if name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name:
            raise GptmapError(f"{path} names {name}, which points outside its folder.")
    return index


def _read_file(path: Path) -> Tensors:
    file = SourceFile(path)
    if weights_format(file) == "safetensors":
        return Tensors(read_safetensors(file), (file,))
    return unwrap(load_torch(file), str(path), (file,))


def load_torch(file: SourceFile) -> object:
    saved = read_torch(file)
    if isinstance(saved.content, Placeholder):
        raise GptmapError(f"{file.path} holds a whole {saved.content.name}. Save its state_dict().")
    if saved.placeholders:
        warn(f"Ignored the objects in {file.path}: {', '.join(saved.placeholders)}.")
    return saved.content


def unwrap(saved: object, where: str, files: tuple[SourceFile, ...] = ()) -> Tensors:
    """The state dict in what a training script saved."""
    if not isinstance(saved, Mapping):
        raise GptmapError(f"{where} holds a {type(saved).__name__}, not a state dict.")
    model_args, has_optimizer = saved.get("model_args"), any(saved.get(key) is not None for key in OPTIMIZER_KEYS)
    for _ in WRAPPERS:
        inside = [key for key in WRAPPERS if isinstance(saved.get(key), Mapping)]
        if len(inside) > 1:
            raise GptmapError(f"{where} holds weights under both {' and '.join(inside)}. Save the one you mean alone.")
        saved = saved[inside[0]] if inside else saved
    limits.enforce(f"The number of tensors in {where}", len(saved), limits.VARIABLES)
    entries = {str(name): as_stored(str(name), value) for name, value in saved.items()}
    tensors = {name: tensor for name, tensor in entries.items() if tensor is not None}
    strays = tuple(name for name in entries if name not in tensors)
    return Tensors(tensors, files, model_args if isinstance(model_args, Mapping) else {}, strays, has_optimizer)
