"""Reading PopXL checkpoint folders, and deciding which files a new one gets. Both .npz and memory-mapped files work."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Collection, Iterator, Mapping, Sequence

from gptmap import limits
from gptmap.errors import GptmapError, command, option
from gptmap.execution.steps import FolderPlan, Step
from gptmap.formats.documents import json_bytes
from gptmap.formats.npz import NpzContainer, read_npz
from gptmap.formats.run_listing import refuse_run_folder
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, Container, FileArray, LazyArray
from gptmap.ipu.manifest import MANIFEST, Manifest, manifest_bytes, read_manifest
from gptmap.ipu.probe import Probe
from gptmap.ipu.recognition import majority, moments_that_show_dp, recognise, recognise_layout, without_fwd
from gptmap.ipu.sharding import CORRECTED, MOMENTS, OPTIM, STOCK, Sharding, check_feasible, mapped_layouts
from gptmap.ipu.split import for_graph, variable_steps
from gptmap.ipu.state import State
from gptmap.ipu.target import Target, retarget
from gptmap.kinds import PathLike
from gptmap.layer_names import in_first_layer
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.dims import EXTENSIBLE_SIZES, TOKENS, Dim, Mesh
from gptmap.model.mismatches import check_arithmetic
from gptmap.model.table import Layout, Task
from gptmap.model.unsharded import Model, Origin
from gptmap.report import Report
from gptmap.tensors.computed import DEFAULT_SEED

FLOAT_OF_SIZE = {2: "float16", 4: "float32"}

MODEL = "model"
SESSION_INFO = "session_info.json"
DATALOADER = "dataloader.bin"


def mapped_variables(model_type: ModelType, layers: int) -> dict[str, str]:
    """Return a dict from memory-mapped file names to variable names, for a model of this type and depth."""
    layout = mapped_layouts()[model_type]
    assert layout.mapped_file
    moments = ("float32", "float32") if model_type.application.training else None
    names = Sharding(model_type, layout, Mesh.of(1), "float32", {"layers": layers}, moments=moments).variables()
    return {layout.mapped_file(name): name for name in names}


def family_of_files(file_names: Collection[str]) -> ModelType:
    present = set(map(in_first_layer, file_names))
    return max(mapped_layouts(), key=lambda model_type: len(present.intersection(mapped_variables(model_type, 1))))


def read_headerless(
    files: Mapping[str, SourceFile], others: Mapping[str, LazyArray], config: ModelConfig, mesh: Mesh, where: str
) -> dict[str, LazyArray]:
    """Work out the shape and dtype of each memory-mapped file, which has no header, and check its size.

    `others` are variables from .npz files in the same folder. They come from a newer save, and so take priority.
    """
    layouts = mapped_layouts()
    if config.model_type not in layouts:
        names = " and ".join(dict.fromkeys(layout.name for layout in layouts.values()))
        raise GptmapError(
            f"{where} holds .npy files, which only {names} have. The model is a {config.model_type.title}."
        )
    variable_of = mapped_variables(config.model_type, config.sizes["layers"])
    by_variable = {variable_of.get(name, name): file for name, file in files.items()}
    by_variable = {name: file for name, file in by_variable.items() if name not in others}
    lengths = {name: spec.nbytes for name, spec in others.items()}
    lengths.update({name: file.size for name, file in by_variable.items()})

    sizes = {**config.model_type.table.session_sizes, **config.sizes}
    assumed = Sharding(config.model_type, layouts[config.model_type], mesh, "float32", sizes)
    check_feasible(assumed)
    sharding = _with_graph(_with_dp(_with_session_sizes(_with_dtypes(assumed, lengths), lengths), lengths), lengths)
    expected = sharding.variables()
    report = Report()
    variables = {}
    for name, file in by_variable.items():
        spec = expected.get(name, ArraySpec(name, (file.size,), "uint8"))  # the strict check names such a stranger
        report.compare(file.path.name, f"{file.size} bytes", f"{spec.nbytes} bytes")
        variables[name] = FileArray(replace(spec, name=file.path.name), file)
    report.raise_any(f"The files in {where} are truncated, or are not this model as {sharding.describe()}.")
    return dict(variables)


def _with_dtypes(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    final_norm = sharding.table[-1].variable

    def dtype_of(name: str) -> str:
        return FLOAT_OF_SIZE.get(lengths.get(name, 0) // sharding.sizes["hidden"], "float32")

    first, second = (dtype_of(OPTIM + final_norm + kind) for kind in MOMENTS)
    return replace(sharding, dtype=dtype_of(final_norm), moments=(first, second))


def _with_session_sizes(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    """Work out the vocabulary size, maximum length and sequence length from the sizes of memory-mapped files."""
    rows: list[tuple[str, tuple[Dim, ...]]] = [(name, row.dims) for name, row in sharding.constants.items()]
    rows += [(sharding.weight_specs(weight)[0].name, weight.dims) for weight in sharding.table]
    for size in (*EXTENSIBLE_SIZES, *sharding.model_type.table.session_sizes):
        variable = next((name for name, dims in rows if [dim.size for dim in dims].count(size) == 1), None)
        if variable is not None and variable in lengths:
            unpadded = TOKENS.align * sharding.mesh.tp
            bytes_each = sharding.resized(**{size: unpadded}).variables()[variable].nbytes // unpadded
            least = sharding.sizes[size] if size in EXTENSIBLE_SIZES else 1
            sharding = sharding.resized(**{size: max(least, lengths[variable] // bytes_each)})
    return sharding


def _with_dp(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    copies = (lengths[spec.name] // spec.nbytes for spec in moments_that_show_dp(sharding) if spec.name in lengths)
    return replace(sharding, dp=max(1, majority(copies, 1)))


def _with_graph(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    def agreement(candidate: Sharding) -> int:
        return sum(lengths.get(name) == spec.nbytes for name, spec in candidate.variables().items())

    return max((replace(sharding, graph=graph) for graph in (CORRECTED, STOCK)), key=agreement)


class NoShapesError(GptmapError):
    """The error for memory-mapped files whose shapes are unknown, because the config or a degree is missing."""


def _variable_file_names(folder: Path) -> Iterator[str]:
    """Yield the names of a folder's .npz and .npy files. Hidden files, like those that macOS adds, are skipped."""
    if folder.is_dir():
        with os.scandir(folder) as entries:
            names = (entry.name for entry in entries)
            yield from (name for name in names if name.endswith((".npz", ".npy")) and not name.startswith("."))


def find_checkpoint(path: Path) -> tuple[Path, Path] | None:
    """Recognise a PopXL checkpoint from the path of its folder or of its `model/` subfolder.

    Return the checkpoint's folder and the folder that has the variables, or None for any other path.
    """
    if any(_variable_file_names(path / MODEL)):
        return path, path / MODEL
    if any("decoder.0." in name for name in _variable_file_names(path)):
        is_inner = path.resolve().name == MODEL and not (path / MANIFEST).exists()
        return (path.resolve().parent if is_inner else path), path
    if (path / MANIFEST).is_file():
        return path, path / MODEL
    return None


@dataclass(frozen=True)
class RawState:
    """The files of a checkpoint, or the arrays of a session, before it is known which model they hold."""

    where: str
    with_headers: Mapping[str, LazyArray]
    origin: Origin
    manifest: Manifest | None = None
    headerless: Mapping[str, SourceFile] = field(default_factory=dict)  # by file name
    is_flat: bool = False
    live_variables: Mapping[str, object] = field(default_factory=dict)  # a session's own
    sequence_length: int | None = None  # a session's, if it knows that

    @property
    def model_type(self) -> ModelType:
        if self.headerless and len(self.headerless) > len(self.with_headers):
            return family_of_files(self.headerless)
        return recognise_layout((name for name in self.with_headers if not name.startswith(OPTIM)), self.where)[0]

    def state(self, config: ModelConfig | None, mesh: Mesh | None) -> State:
        """Recognise the layout and the degrees of the variables, and return them as a `State`.

        Memory-mapped files without gptmap.json need the config and the degrees, from which their shapes follow.
        """
        folder = self.origin.folder
        variables = dict(self.with_headers)
        if self._has_variables_without_headers():
            if self.manifest:
                config = self.manifest.config
                mesh = mesh or self.manifest.mesh
            if not config or not mesh:
                raise NoShapesError(
                    f"{self.where} holds headerless .npy files and no {MANIFEST}.\nGive their shapes with "
                    f"{option('config')}, {option('from_tp')} and {option('from_tp2')}, or with {option('app_config')}."
                )
            variables.update(read_headerless(self.headerless, variables, config, mesh, self.where))
        run_files = [folder / name for name in (SESSION_INFO, DATALOADER)] if folder else []
        form = recognise(variables, self.where, self.live_variables)
        stated_length = self.manifest.sequence_length if self.manifest else self.sequence_length
        return State(
            self.where,
            variables,
            form,
            self.origin,
            self.manifest,
            training_files={file.name: file for file in run_files if file.is_file()},
            is_mapped_folder=self.is_flat and bool(self.headerless),
            sequence_length=form.sizes.get("sequence_length") or stated_length,
        )

    def _has_variables_without_headers(self) -> bool:
        """Whether any variable must be read from a memory-mapped file, because there is no .npz file for it."""
        if not self.headerless:
            return False
        mapped_file = mapped_layouts()[family_of_files(self.headerless)].mapped_file
        assert mapped_file
        return not set(map(mapped_file, self.with_headers)).issuperset(self.headerless)


def read_checkpoint(checkpoint: PathLike) -> RawState:
    path = Path(os.path.expanduser(checkpoint))
    if not os.fspath(checkpoint) or not path.exists():
        raise GptmapError(
            f"{os.fspath(checkpoint) or 'An empty path'} does not exist.\n"
            f"A checkpoint is a local folder. A model on the Hub goes through {command('to_ipu')} first."
        )
    folders = find_checkpoint(path)
    if not folders:
        refuse_run_folder(path)
        raise GptmapError(
            f"{path} is not a PopXL checkpoint: it has no {MANIFEST}, and no variables in it or in model/.\n"
            f"A Hugging Face model goes through {command('to_ipu')}."
        )
    root, folder = folders
    names = list(_variable_file_names(folder))
    limits.enforce(f"The number of variables in {root}", len(names), limits.VARIABLES)
    files = [SourceFile(folder / name) for name in sorted(names)]
    origin = Origin(tuple(files), root)
    manifest = None
    if (root / MANIFEST).exists():
        origin = origin.including(SourceFile(root / MANIFEST))
        manifest = read_manifest(root / MANIFEST)
    with_headers = without_fwd({file.path.stem: read_npz(file) for file in files if file.path.suffix == ".npz"})
    headerless = {file.path.name: file for file in files if file.path.suffix == ".npy"}
    return RawState(str(root), with_headers, origin, manifest, headerless, is_flat=folder == root)


def plan_checkpoint(model: Model, layout: Layout, target: Target) -> FolderPlan:
    """List the files and arrays of a checkpoint that holds this model, with the given layout, degrees and dtype."""
    seed = DEFAULT_SEED if target.seed is None else target.seed
    model = retarget(model, layout, target.classes, seed)
    sharding = target.sharding(model.config, layout, model.adam.dtypes if model.adam else None)
    check_arithmetic(
        model.config.length_mismatches(target.sequence_length, sharding.dtype), target.allow_config_mismatch
    )
    settings = target.preset_settings(model)
    if settings and model.adam:
        settings.check_continues(model.adam)
    target.warn_of_vocab(sharding)
    target.check_mappable(sharding, has_trained_moments=bool(model.adam and model.adam.step))
    probe = Probe.before_writing(model, sharding.dtype, settings, target.allow_overflow)
    model = for_graph(model, sharding)
    limits.enforce("The number of variables", len(sharding.variables()), limits.VARIABLES)
    steps = [_under_state_names(step, sharding) for step in variable_steps(model, sharding, target.pad_rows)]
    options: dict[str, object] = {"pad_rows": target.pad_rows, "seed": seed, "memmap": target.memmap}
    if target.sequence_length:
        options["sequence_length"] = target.sequence_length
    documents: dict[str, bytes | Path] = {
        **model.tokenizer_files,
        SESSION_INFO: _session_info(model),
        **model.training_files,
        MANIFEST: manifest_bytes(model, sharding, options),
    }
    containers = _variable_files(steps, sharding, target.memmap)
    scripts = layout.mapped_by if target.memmap else layout.loaded_by
    return FolderPlan(
        sharding.summary(),
        steps,
        containers,
        documents,
        model.origin,
        model.checks,
        probe,
        settings=target,
        scripts=scripts,
    )


def _variable_files(steps: Sequence[Step], sharding: Sharding, memmap: bool) -> list[Container]:
    arrays = [array for step in steps for array in step.targets]
    mapped_file = sharding.layout.mapped_file
    if memmap and mapped_file:
        file_names = {sharding.state_name(name): mapped_file(name) for name in sharding.variables()}
        return [Container(file_names[array.name], [array]) for array in arrays]
    return [NpzContainer(f"{MODEL}/{array.name}.npz", array) for array in arrays]


def _under_state_names(step: Step, sharding: Sharding) -> Step:
    return replace(step, targets=tuple(replace(spec, name=sharding.state_name(spec.name)) for spec in step.targets))


def _session_info(model: Model) -> bytes:
    """Return the contents of session_info.json, with the step counts that the application's scripts read from it."""
    keys = ("steps", "total_steps") if model.layout.task is Task.PRETRAINING else ("steps",)
    steps = (model.adam.run_steps or model.adam.step) if model.adam else 0
    return json_bytes(dict.fromkeys(keys, steps))


def is_popxl(source: object) -> bool:
    """Whether the source is a PopXL checkpoint or a live session."""
    return _folders(source) is not None or hasattr(source, "get_named_tensors_data")


def has_manifest(source: object) -> bool:
    folders = _folders(source)
    return folders is not None and (folders[0] / MANIFEST).exists()


def has_headerless_files(source: object) -> bool:
    folders = _folders(source)
    return folders is not None and any(folders[1].glob("*.npy"))


def _folders(source: object) -> tuple[Path, Path] | None:
    is_path = isinstance(source, (str, os.PathLike)) and os.fspath(source)
    return find_checkpoint(Path(os.path.expanduser(is_path))) if is_path else None
