"""`HostSession`, which imitates a PopXL session in host memory so that a pipeline can be tried without an IPU."""

from __future__ import annotations

import glob
import json
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Literal, Mapping, Protocol, get_args

import numpy as np

from gptmap import limits
from gptmap.classifier import with_counted_tokens
from gptmap.errors import GptmapError, option, warn
from gptmap.execution.executor import Executor
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.configs import ModelDescription, read_named_model_or_config
from gptmap.ipu.app_config import read_preset
from gptmap.ipu.checkpoint import DATALOADER, MODEL, SESSION_INFO
from gptmap.ipu.recognition import recognise, without_fwd
from gptmap.ipu.session import Session
from gptmap.ipu.sharding import Sharding, needed_vocab, unbuildable_vocab
from gptmap.ipu.split import constant_steps, offset_steps
from gptmap.ipu.target import Target
from gptmap.kinds import ConfigLike, Dtype, GraphName, PathLike, checked_arguments, options_of
from gptmap.model.mismatches import check_possible
from gptmap.model.table import Layout, Role
from gptmap.model.unsharded import Model
from gptmap.tensors.computed import DEFAULT_SEED

ReportMissing = Literal["warn", "error", "none"]


@dataclass(frozen=True)
class HostDtype:
    name: str

    def as_numpy(self) -> type[np.generic]:
        return np.dtype(self.name).type


@dataclass(frozen=True)
class HostGrouping:
    assignment: list[int]  # the row of the variable that each replica gets


@dataclass(frozen=True, eq=False)
class HostVariable:
    name: str
    shape: tuple[int, ...]  # on one replica
    shape_on_host: tuple[int, ...]
    dtype: HostDtype
    replica_grouping: HostGrouping | None = None  # only where it shows the graph


class HostTree:
    """A tree of values under dotted names.

    It supports `tree.fwd`, `tree["fwd"]` and `"fwd" in tree`, but not iteration.
    """

    __iter__ = None

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._leaves = dict(leaves)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._leaves)

    def __contains__(self, key: str) -> bool:
        return any(name == key or name.startswith(f"{key}.") for name in self._leaves)

    def __getitem__(self, key: str | int) -> Any:
        prefix = f"{key}."
        key = str(key)
        if key not in self:
            raise KeyError(key)
        if key in self._leaves:
            return self._leaves[key]
        return HostTree({name[len(prefix) :]: leaf for name, leaf in self._leaves.items() if name.startswith(prefix)})

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(key)
        return self[key]


class DataLoader(Protocol):
    def save(self, filename: str, /) -> object: ...

    def resume(self, *, filename: str) -> object: ...

    def get_state(self) -> object: ...


def _check_is_text(checkpoint_dir: object) -> None:
    if not isinstance(checkpoint_dir, str):
        raise AttributeError(f"TaskSession needs checkpoint_dir as a str, not a {type(checkpoint_dir).__name__}.")


def _save_folder(
    folder: Path, arrays: Mapping[str, np.ndarray], info: Mapping[str, object], loader: DataLoader | None
) -> list[Path]:
    """Write a checkpoint in the same form as TaskSession does, and return its files."""
    (folder / MODEL).mkdir(parents=True, exist_ok=True)
    files = []
    for name, array in arrays.items():
        files.append(folder / MODEL / f"{name}.npz")
        np.savez(files[-1], **{name: array})  # type: ignore[arg-type]
    files.append(folder / SESSION_INFO)
    files[-1].write_text(json.dumps(info))
    if loader is not None:
        files.append(folder / DATALOADER)
        loader.save(str(files[-1]))
    return files


class CheckpointRotation:
    """Imitates how TaskSession deletes its oldest checkpoints. Unless `deletes` is set, it only warns."""

    def __init__(self, limit: int, deletes: bool) -> None:
        self._limit = limit
        self._deletes = deletes
        self._saved: list[tuple[Path, list[Path]]] = []

    def check(self, folder: Path) -> None:
        if len(self._saved) >= self._limit and self._saved[0][0] == folder:
            raise FileNotFoundError(
                f"TaskSession would delete {folder} and then fail to save into it, since it keeps only its last "
                f"{self._limit} (max_checkpoints). Save to another folder."
            )

    def add(self, folder: Path, files: list[Path]) -> None:
        self._saved.append((folder, files))
        if len(self._saved) <= self._limit:
            return
        oldest, its_files = self._saved.pop(0)
        if not self._deletes:
            warn(
                f"On an IPU this would delete {oldest}: TaskSession keeps its last {self._limit} (max_checkpoints). "
                "Pass max_checkpoints= to HostSession to do the same."
            )
        else:
            for file in its_files:
                file.unlink(missing_ok=True)
            for emptied in (oldest / MODEL, oldest):
                with suppress(OSError):  # it holds other files
                    emptied.rmdir()


def _make_blank_variables(
    description: ModelDescription, layout: Layout, target: Target, with_optimizer: bool
) -> tuple[Sharding, dict[str, np.ndarray]]:
    """Return a new session's sharding and its arrays. All weights are zero, except for a random score head."""
    config = description.config
    classifier = description.config.model_type.application.edits.classifier
    check_possible(config.mismatches(layout))
    model = Model(config, layout, {})
    if classifier and layout.classifies:
        model = Model(with_counted_tokens(config, description.tokenizer_files), layout, {})
        model = classifier.from_model(model, target.classes, DEFAULT_SEED)
    sharding = target.sharding(model.config, layout, ("float32", "float32") if with_optimizer else None)
    arrays = {name: np.zeros(spec.shape, spec.dtype) for name, spec in sharding.variables().items()}
    offsets = [step for weight in sharding.table for step in offset_steps(weight, sharding)]
    arrays.update(Executor().to_arrays(offsets + constant_steps(sharding)))
    for weight in sharding.table:
        if weight.role is Role.SCORE:
            arrays[weight.variable] = model.weights[weight.key].read(sharding.dtype)
    return sharding, {sharding.state_name(name): array for name, array in arrays.items()}


def _sharded_names(arrays: Mapping[str, np.ndarray]) -> set[str]:
    """Return the names of the arrays whose first axis stacks shards. If the layout is unknown, there are none."""
    try:
        specs = without_fwd({name: ArraySpec(name, array.shape, array.dtype.name) for name, array in arrays.items()})
        return {specs[name].name for name in recognise(specs, "The state").shard_counts() if name in specs}
    except GptmapError:
        return set()


class IncompleteError(GptmapError, ValueError):
    """The error that is raised when a checkpoint and a session have different variables.

    It is a ValueError, as in TaskSession.
    """


class HostSession:
    """A stand-in for popxl-addons' TaskSession, with the same state, methods and checks. It runs no graph.

    It raises wherever TaskSession does, so a script that works with one works with the other. TaskSession deletes its
    earlier checkpoints when it saves a new one, but this keeps them and gives a `GptmapWarning`. Weights start at zero,
    except for a score head.

    Args:
        config: A named model, or the model's config: a path, a Hub id, a dict or a transformers config.
        tp: The tensor-parallel degree. Default: 1.
        tp2: The second degree, of a two-dimensional layout.
        attention_tp: A smaller degree for attention alone, for Llama and GPT-NeoX.
        dp: The data-parallel degree. With `tp2`, it changes the shapes of some of Adam's moments.
        layout: The name of the application's layout. Default: the one for the model's class.
        graph: Whether to imitate the "stock" or the "corrected" two-dimensional graph. Default: "stock".
        dtype: The weights' dtype. Default: "float16".
        sequence_length: The session's sequence length, if the family's variables depend on it. Default: 2048.
        classes: The number of classes of a classifier. Default: the config's, or 3.
        quantize_group: Store the weights in 4 bits, with one scale for each group of this many.
        quantize_dim: Whether those groups lie along a matrix's outputs (-1, the default) or its inputs (0).
        optimizer: Include Adam's variables in the session's state.
        vocab_size: Make the session's vocabulary larger than the model's.
        positions: Give the session more positions than the model has.
        app_config: The application's YAML file. Its preset supplies the options that are not given.
        preset: The name of that preset.
        max_checkpoints: Delete the oldest saved folder once there are more than this, as TaskSession does.

    Attributes:
        state: The variables, nested by the parts of their names. Replace it with one of its branches to fetch, save and
            load only that branch.
        session_state: What session_info.json holds.

    Raises:
        GptmapError: No application has such a session.

    >>> import gptmap
    >>> session = gptmap.HostSession("demo_model", tp=2)
    >>> session.save_checkpoint("saved")
    >>> gptmap.inspect("saved").tp
    2
    """

    def __init__(
        self,
        config: ConfigLike,
        *,
        tp: int | None = None,
        tp2: int | None = None,
        attention_tp: int | None = None,
        dp: int | None = None,
        layout: str | None = None,
        graph: GraphName | None = None,
        dtype: Dtype | None = None,
        sequence_length: int | None = None,
        classes: int | None = None,
        quantize_group: int | None = None,
        quantize_dim: int | None = None,
        optimizer: bool = False,
        vocab_size: int | None = None,
        positions: int | None = None,
        app_config: PathLike | None = None,
        preset: str | None = None,
        max_checkpoints: int | None = None,
    ) -> None:
        arguments = checked_arguments(locals(), Target, own="self config optimizer app_config preset max_checkpoints")
        target = options_of(Target, arguments, app_preset=read_preset(app_config, preset))
        description = read_named_model_or_config(config)
        chosen_layout = target.choose_layout(description.config, description.config.default_layout)
        target = target.with_preset(description.config, chosen_layout).or_else(tp=1)
        sharding, arrays = _make_blank_variables(description, chosen_layout, target, optimizer)
        self._model_description = description
        self._sequence_length = target.sequence_length
        self._summary = sharding.summary()
        if obstacle := unbuildable_vocab(sharding):
            raise GptmapError(f"{obstacle}\nHere, pass {option('vocab_size', needed_vocab(sharding))}.")
        grouping = HostGrouping(sharding.bias_row_assignment() * sharding.dp)
        with_bias_rows = filter(sharding.may_have_bias_rows, sharding.table)
        self._hold(arrays, {sharding.state_name(weight.variable): grouping for weight in with_bias_rows})
        training = sharding.model_type.application.training
        if max_checkpoints is not None:
            limit = limits.check_size(option("max_checkpoints"), max_checkpoints, limits.DIMENSION)
            self._rotation = CheckpointRotation(limit, deletes=True)
        elif training and optimizer:
            self._rotation = CheckpointRotation(training.kept_checkpoints, deletes=False)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> HostSession:
        """Create a session that holds these arrays as its variables.

        Args:
            arrays: The variables' values, by their state names. They are copied.

        Returns:
            The session.
        """
        session = cls.__new__(cls)
        session._hold({name: np.array(array, order="C") for name, array in arrays.items()}, {})
        return session

    def _hold(self, arrays: Mapping[str, np.ndarray], groupings: Mapping[str, HostGrouping]) -> None:
        sharded = _sharded_names(arrays)
        variables = {}
        for name, array in arrays.items():
            shape = array.shape[1:] if name in sharded else array.shape
            variables[name] = HostVariable(name, shape, array.shape, HostDtype(array.dtype.name), groupings.get(name))
        self._arrays = {variables[name]: array for name, array in arrays.items()}
        self.state = HostTree(variables)
        self.session_state: dict[str, Any] = {"steps": 0}
        self._rotation = CheckpointRotation(1, deletes=False)
        self._dataloader: DataLoader | None = None
        self._attachments = 0

    def __repr__(self) -> str:
        return f"<HostSession: {getattr(self, '_summary', 'from arrays')}, {len(self._arrays)} variables>"

    def __enter__(self) -> HostSession:
        self._attachments += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._attachments -= 1

    @property
    def is_attached(self) -> bool:
        """Whether a `with` block of this session is open."""
        return self._attachments > 0

    @property
    def dataloader(self) -> DataLoader | None:
        """The data loader whose position is saved in each checkpoint. It must have the methods `save` and `resume`."""
        return self._dataloader

    @dataloader.setter
    def dataloader(self, loader: DataLoader) -> None:
        if not (hasattr(loader, "save") and hasattr(loader, "resume")):
            raise ValueError("A session's data loader needs the methods save and resume.")
        self._dataloader = loader

    def get_tensor_data(self, tensor: HostVariable) -> np.ndarray:
        """Fetch one variable.

        Args:
            tensor: The variable.

        Returns:
            A read-only view of its live buffer.
        """
        view = self._arrays[tensor].view()
        view.flags.writeable = False
        return view

    def get_tensors_data(self, tensors: Iterable[HostVariable]) -> dict[HostVariable, np.ndarray]:
        """Fetch several variables.

        Args:
            tensors: The variables.

        Returns:
            A read-only view of each one's live buffer.
        """
        return {tensor: self.get_tensor_data(tensor) for tensor in tensors}

    def get_named_tensors_data(self) -> HostTree:
        """Return the values of all the session's variables.

        Returns:
            A tree like `state`, of read-only views of the live buffers.
        """
        return HostTree({name: self.get_tensor_data(tensor) for name, tensor in self.state.to_dict().items()})

    def write_variable_data(self, tensor: HostVariable, data: np.ndarray | float) -> None:
        """Copy values into one variable.

        Args:
            tensor: The variable.
            data: An array with the variable's dtype and all of its shards, or a number if it is a scalar.

        Raises:
            TypeError: The dtype is not the variable's.
            ValueError: The shape is not the variable's.
        """
        array = self._arrays[tensor]
        values = np.asarray(data, array.dtype if type(data) in (int, float) else None)
        if values.dtype != array.dtype:
            raise TypeError(f"{tensor.name} is {array.dtype}, and the data is {values.dtype}.")
        if values.shape != array.shape:
            raise ValueError(f"{tensor.name} has the host shape {array.shape}, and the data has {values.shape}.")
        array[...] = values

    def write_variables_data(self, tensors: Mapping[Any, np.ndarray | float]) -> None:
        """Copy values into several variables. A failure midway leaves the earlier ones written.

        Args:
            tensors: `{variable: array}`, or any object whose `items()` yields such pairs.

        Raises:
            TypeError: An array's dtype is not its variable's.
            ValueError: An array's shape is not its variable's.
        """
        for tensor, data in tensors.items():
            self.write_variable_data(tensor, data)

    def add_session_state_info(self, info: Mapping[str, object]) -> None:
        """Add keys and values to `session_state`, which is saved as session_info.json.

        Args:
            info: Keys and values that JSON can hold.
        """
        self.session_state.update(info)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Save the state, `session_state` and the data loader. As on an IPU, this writes no gptmap.json.

        Args:
            checkpoint_dir: The folder.

        Raises:
            AttributeError: The folder is not a str.
            FileNotFoundError: The folder is the oldest save, which TaskSession deletes to make room.
            OSError: It could not be written.
        """
        _check_is_text(checkpoint_dir)
        folder = Path(os.path.abspath(os.path.expanduser(checkpoint_dir)))
        self._rotation.check(folder)
        files = _save_folder(folder, self.get_named_tensors_data().to_dict(), self.session_state, self._dataloader)
        self._rotation.add(folder, files)

    def load_checkpoint(
        self, checkpoint_dir: str, report_missing: ReportMissing = "warn", skip_memmap: bool = False
    ) -> None:
        """Load the variables that both the state and the folder have, and replace `session_state`.

        Args:
            checkpoint_dir: The folder. As in TaskSession, `~` is not expanded, and the name is read as a glob.
            report_missing: What to do if only the folder or only the session has a variable or a key.
            skip_memmap: It has no effect, as in TaskSession.

        Raises:
            GptmapError: The sides differ, and `report_missing` is "error". It is a ValueError too.
            AttributeError: The folder is not a str.
            TypeError: A variable has another dtype.
            ValueError: A variable has another shape.
        """
        _check_is_text(checkpoint_dir)
        folder = Path(checkpoint_dir)
        variables = self.state.to_dict()
        matches = map(Path, glob.glob(os.path.join(checkpoint_dir, MODEL, "*.npz")))
        files = {file.stem: file for file in matches if file.parent == folder / MODEL}
        _report(report_missing, folder, set(files) ^ set(variables))
        for name in sorted(set(files) & set(variables)):
            with np.load(files[name]) as archive:
                self.write_variable_data(variables[name], archive[name])
        if self._dataloader is not None:
            self._dataloader.resume(filename=str(folder / DATALOADER))
            self._dataloader.get_state()
        info_file = folder / SESSION_INFO
        info = json.loads(info_file.read_bytes()) if info_file.exists() else {"steps": 0}
        _report(report_missing, folder, set(info) ^ set(self.session_state))
        self.session_state = info

    def load_from_session(self, src: Session, report_missing: ReportMissing = "none") -> None:
        """Copy from another session the variables that have the same names in both.

        Args:
            src: The other session.
            report_missing: What to do if only one of the two sessions has a variable.

        Raises:
            GptmapError: The two differ, and `report_missing` is "error". It is a ValueError too.
            TypeError: A variable has another dtype.
            ValueError: A variable has another shape.
        """
        arrays = src.get_named_tensors_data().to_dict()
        variables = self.state.to_dict()
        _report(report_missing, "the other session", set(arrays) ^ set(variables))
        self.write_variables_data({variables[name]: array for name, array in arrays.items() if name in variables})


def _report(report_missing: str, other: object, names: set[str]) -> None:
    if report_missing not in get_args(ReportMissing):
        raise ValueError(f"report_missing must be one of {', '.join(get_args(ReportMissing))}.")
    message = f"Only one of {other} and the session has: {', '.join(sorted(names))}."
    if names and report_missing == "error":
        raise IncompleteError(message)
    if names and report_missing == "warn":
        warnings.warn(message, stacklevel=3)
