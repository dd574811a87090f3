"""Checkpoint folders: TaskSession's, and the flat memory-mapped kind."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator, Mapping

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.formats.container import Container
from gptmap.formats.documents import json_bytes
from gptmap.formats.npz_reader import read_npz
from gptmap.formats.npz_writer import NpzContainer
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import Stored
from gptmap.ipu import memmap
from gptmap.ipu.manifest import MANIFEST, Manifest, manifest_bytes, read_manifest
from gptmap.ipu.reader import State
from gptmap.ipu.recognition import recognise, without_fwd
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.writer import under_state_names, variable_steps
from gptmap.model.config import ModelConfig
from gptmap.model.geometry import Mesh
from gptmap.model.logical import Model, Origin
from gptmap.model.table import Task
from gptmap.running.steps import FolderPlan

MODEL, SESSION_INFO, DATALOADER = "model", "session_info.json", "dataloader.bin"


def _variable_file_names(folder: Path) -> Iterator[str]:
    """Hidden files are an editor's or macOS's (`._name`), never variables."""
    if folder.is_dir():
        with os.scandir(folder) as entries:
            names = (entry.name for entry in entries)
            yield from (name for name in names if name.endswith((".npz", ".npy")) and not name.startswith("."))


def find_checkpoint(path: Path) -> tuple[Path, Path] | None:
    """The checkpoint's folder and the one that holds its variables, if the path is either."""
    if any(_variable_file_names(path / MODEL)):
        return path, path / MODEL
    if any("decoder." in name or "embeddings." in name for name in _variable_file_names(path)):
        is_inner = path.resolve().name == MODEL and not (path / MANIFEST).exists()
        return (path.resolve().parent if is_inner else path), path
    if (path / MANIFEST).is_file():
        return path, path / MODEL
    return None


def read_checkpoint(root: Path, folder: Path, config: ModelConfig | None, mesh: Mesh | None) -> State:
    """`config` and `mesh` serve headerless files that come without gptmap.json."""
    names = list(_variable_file_names(folder))
    limits.enforce(f"The number of variables in {root}", len(names), limits.VARIABLES)
    files = [SourceFile(folder / name) for name in sorted(names)]
    manifest = read_manifest(root / MANIFEST) if (root / MANIFEST).exists() else None
    variables = without_fwd({file.path.stem: read_npz(file) for file in files if file.path.suffix == ".npz"})
    headerless = {memmap.variable_name(file.path.name): file for file in files if file.path.suffix == ".npy"}
    headerless = {name: file for name, file in headerless.items() if name not in variables}  # a save is newer
    if headerless:
        if manifest:
            config, mesh = manifest.config, mesh or manifest.mesh
        if not config or not mesh:
            raise GptmapError(
                f"{root} holds headerless .npy files and no {MANIFEST}.\n"
                "Give their shapes with --config, --from-tp and --from-tp2."
            )
        variables.update(memmap.read_headerless(headerless, variables, config, mesh, str(root)))
        if folder == root:
            _warn_if_trained(root, variables, manifest)
    found = recognise(variables, str(root))
    if mesh and mesh != found.mesh:
        raise GptmapError(f"{root} has tp {found.mesh.tp} and tp2 {found.mesh.tp2}, not {mesh.tp} and {mesh.tp2}.")
    origin = Origin(tuple(files), root, reading=repr(mesh))
    extras = {name: root / name for name in (SESSION_INFO, DATALOADER) if (root / name).is_file()}
    return State(str(root), variables, found, origin, manifest, training_files=extras)


def optimizer_step(variables: Mapping[str, Stored]) -> float | None:
    steps = (variable for name, variable in variables.items() if name.endswith(".step") and not variable.shape)
    return next((float(variable.read()) for variable in steps), None)


def _warn_if_trained(root: Path, variables: Mapping[str, Stored], manifest: Manifest | None) -> None:
    if optimizer_step(variables) not in (None, 0, manifest.step if manifest else 0):
        warn(
            f"{root} has been trained. With data parallelism popxl copies intermediate_bias instead of mapping it, "
            "so those files are stale. Read the checkpoint that the run saved instead."
        )


def plan_checkpoint(model: Model, sharding: Sharding, options: Mapping[str, Any]) -> FolderPlan:
    """`options` are recorded in gptmap.json; `pad_rows` and `memmap` also apply here."""
    steps = under_state_names(variable_steps(model, sharding, options["pad_rows"]), sharding)
    targets = [target for step in steps for target in step.targets]
    if options["memmap"]:
        containers = [Container(memmap.file_name(target.name), [target]) for target in targets]
    else:
        containers = [NpzContainer(f"{MODEL}/{target.name}.npz", target) for target in targets]
    # Loading replaces the session's own record, and the pretraining scripts read both keys from it.
    keys = ("steps", "total_steps") if sharding.layout.task is Task.PRETRAINING else ("steps",)
    documents: dict[str, bytes | Path] = {
        **model.tokenizer,
        SESSION_INFO: json_bytes(dict.fromkeys(keys, model.adam.step if model.adam else 0)),
        **model.training_files,
        MANIFEST: manifest_bytes(model, sharding, options),
    }
    return FolderPlan(steps, containers, documents)
