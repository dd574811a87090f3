"""A session in host memory, for trying a pipeline without an IPU."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from gptmap.api.importing import preset_config
from gptmap.api.target import Target
from gptmap.engine.classifier import DEFAULT_CLASSES, SCORE_WEIGHT
from gptmap.errors import GptmapError
from gptmap.ipu.checkpoint import MODEL, SESSION_INFO
from gptmap.ipu.trees import HostDtype, HostTree, HostVariable
from gptmap.model.table import Task
from gptmap.tensors.sampling import DEFAULT_SEED, draw_truncated_normal

REPORTS = ("warn", "error", "none")


class HostSession:
    """The state of popxl-addons' TaskSession, with its methods and checks. It runs no graph.

    `config` is a preset's name or a Hugging Face config in any form. Weights start at zero, but for a score head.
    `vocab_size` and `positions` make the session larger than the model.
    """

    def __init__(
        self,
        config: Any,
        *,
        tp: int = 1,
        tp2: int | None = None,
        layout: str | None = None,
        dtype: str = "float16",
        classes: int | None = None,
        quantize_group: int | None = None,
        quantize_dim: int | None = None,
        optimizer: bool = False,
        vocab_size: int | None = None,
        positions: int | None = None,
    ) -> None:
        model = preset_config(config).config
        target = Target(tp, tp2, layout, dtype, quantize_group=quantize_group, quantize_dim=quantize_dim)
        chosen = target.choose_layout(model, model.default_layout)
        if chosen.task is Task.CLASSIFICATION:
            labels = len(model.fields.get("id2label", ())) if model.default_layout is chosen else 0
            model = replace(model.with_new_tokens(), classes=classes or labels or DEFAULT_CLASSES)
        target = replace(target, vocab=vocab_size, positions=positions)
        sharding = target.sharding(model, chosen, ("float32", "float32") if optimizer else None)
        arrays = {name: np.zeros(spec.shape, spec.dtype) for name, spec in sharding.variables().items()}
        for weight in sharding.table:
            for name in weight.offsets:
                arrays[name].flat[:] = sharding.offsets(weight)
            if weight.key == SCORE_WEIGHT:
                arrays[weight.variable][:] = draw_truncated_normal((model.sizes.hidden, model.classes), DEFAULT_SEED, 1)
        self._hold({sharding.state_name(name): array for name, array in arrays.items()})
        if chosen.task is Task.PRETRAINING:
            self.add_session_state_info({"total_steps": 0})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> HostSession:
        """A session with copies of these variables, under these state names."""
        session = cls.__new__(cls)
        session._hold({name: np.array(array, order="C") for name, array in arrays.items()})
        return session

    def _hold(self, arrays: Mapping[str, np.ndarray]) -> None:
        variables = {name: HostVariable(name, a.shape, HostDtype(a.dtype.name)) for name, a in arrays.items()}
        self._arrays = {variables[name]: array for name, array in arrays.items()}
        self.state = HostTree(variables)
        self.session_state: dict[str, Any] = {"steps": 0}

    def __enter__(self) -> HostSession:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is no device to detach from."""

    def get_tensor_data(self, variable: HostVariable) -> np.ndarray:
        """A read-only view of the live buffer."""
        view = self._arrays[variable].view()
        view.flags.writeable = False
        return view

    def get_named_tensors_data(self) -> HostTree:
        return HostTree({variable.name: self.get_tensor_data(variable) for variable in self._arrays})

    def write_variable_data(self, variable: HostVariable, data: np.ndarray) -> None:
        array = self._arrays[variable]
        if data.dtype != array.dtype:
            raise TypeError(f"{variable.name} is {array.dtype}, and the data is {data.dtype}.")
        if data.shape != array.shape:
            raise ValueError(f"{variable.name} has the host shape {array.shape}, and the data has {data.shape}.")
        array[...] = data

    def write_variables_data(self, tensors: Any) -> None:
        for variable, data in tensors.items():
            self.write_variable_data(variable, data)

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        self.session_state.update(info)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """As on an IPU, this writes no gptmap.json."""
        folder = Path(path, MODEL)
        folder.mkdir(parents=True, exist_ok=True)
        for variable, array in self._arrays.items():
            member: dict[str, Any] = {variable.name: array}
            np.savez(folder / f"{variable.name}.npz", **member)
        Path(path, SESSION_INFO).write_text(json.dumps(self.session_state))

    def load_checkpoint(self, path: str | os.PathLike[str], report_missing: str = "warn") -> None:
        """`report_missing` says what follows when variables or session-info keys differ: warn, error or none."""
        if report_missing not in REPORTS:
            raise ValueError(f"report_missing must be one of {', '.join(REPORTS)}.")
        files, variables = {file.stem: file for file in Path(path, MODEL).glob("*.npz")}, self.state.to_dict()
        info_file = Path(path, SESSION_INFO)
        info = json.loads(info_file.read_bytes()) if info_file.exists() else {}
        differing = sorted(set(files) ^ set(variables)) + sorted(set(info) ^ set(self.session_state))
        if differing and report_missing != "none":
            message = f"Only one of {path} and the session has: {', '.join(differing)}."
            if report_missing == "error":
                raise GptmapError(message)
            warnings.warn(message, stacklevel=2)
        for name in sorted(set(files) & set(variables)):
            with np.load(files[name]) as archive:
                self.write_variable_data(variables[name], archive[name])
        if info_file.exists():
            self.session_state = info
