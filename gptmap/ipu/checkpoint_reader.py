"""Reading checkpoint folders: TaskSession's, and the flat memory-mapped kind."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.npz_reader import read_npz
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import Stored
from gptmap.ipu import memmap
from gptmap.ipu.manifest import MANIFEST, Manifest, read_manifest
from gptmap.ipu.recognition import recognise, recognise_layout, without_fwd
from gptmap.ipu.sharding import OPTIM
from gptmap.ipu.state import State
from gptmap.model.architecture import Architecture
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Mesh
from gptmap.model.logical import Origin
from gptmap.spelling import command, option

MODEL, SESSION_INFO, DATALOADER = "model", "session_info.json", "dataloader.bin"


class NoShapesError(GptmapError):
    """Headerless files come without the config and the degrees that give their shapes."""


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
    if any("decoder.0." in name for name in _variable_file_names(path)):
        is_inner = path.resolve().name == MODEL and not (path / MANIFEST).exists()
        return (path.resolve().parent if is_inner else path), path
    if (path / MANIFEST).is_file():
        return path, path / MODEL
    return None


@dataclass(frozen=True)
class CheckpointFiles:
    """What can be read of a checkpoint before its model is known."""

    root: Path
    is_flat: bool
    manifest: Manifest | None
    with_headers: Mapping[str, Stored]
    headerless: Mapping[str, SourceFile]  # by file name
    origin: Origin

    @property
    def architecture(self) -> Architecture:
        if self.headerless and len(self.headerless) > len(self.with_headers):
            return memmap.family_of_files(self.headerless)
        return recognise_layout((name for name in self.with_headers if not name.startswith(OPTIM)), str(self.root))[0]

    def state(self, config: ModelConfig | None, mesh: Mesh | None) -> State:
        """`config` and `mesh` serve headerless files that come without gptmap.json."""
        root, variables = self.root, dict(self.with_headers)
        if self._needs_shapes():
            if self.manifest:
                config, mesh = self.manifest.config, mesh or self.manifest.mesh
            if not config or not mesh:
                raise NoShapesError(
                    f"{root} holds headerless .npy files and no {MANIFEST}.\nGive their shapes with "
                    f"{option('config')}, {option('from_tp')} and {option('from_tp2')}, or with {option('app_config')}."
                )
            variables.update(memmap.read_headerless(self.headerless, variables, config, mesh, str(root)))
        extras = {name: root / name for name in (SESSION_INFO, DATALOADER) if (root / name).is_file()}
        found = recognise(variables, str(root))
        is_mapped = self.is_flat and bool(self.headerless)
        return State(
            str(root), variables, found, self.origin, self.manifest, training_files=extras, is_mapped_folder=is_mapped
        )

    def _needs_shapes(self) -> bool:
        """Not if a save has written each of the headerless variables again."""
        if not self.headerless:
            return False
        mapped_file = memmap.mapped_layouts()[memmap.family_of_files(self.headerless)].mapped_file
        assert mapped_file
        return not set(map(mapped_file, self.with_headers)).issuperset(self.headerless)


def read_checkpoint(path: Path) -> CheckpointFiles:
    folders = find_checkpoint(path)
    if not folders:
        raise GptmapError(
            f"{path} is not a PopXL checkpoint: it has no {MANIFEST}, and no variables in it or in model/.\n"
            f"A Hugging Face model goes through {command('to_ipu')}."
        )
    root, folder = folders
    names = list(_variable_file_names(folder))
    limits.enforce(f"The number of variables in {root}", len(names), limits.VARIABLES)
    files = [SourceFile(folder / name) for name in sorted(names)]
    origin, manifest = Origin(tuple(files), root), None
    if (root / MANIFEST).exists():
        origin = origin.including(SourceFile(root / MANIFEST))
        manifest = read_manifest(root / MANIFEST)
    with_headers = without_fwd({file.path.stem: read_npz(file) for file in files if file.path.suffix == ".npz"})
    headerless = {file.path.name: file for file in files if file.path.suffix == ".npy"}
    return CheckpointFiles(root, folder == root, manifest, with_headers, headerless, origin)
