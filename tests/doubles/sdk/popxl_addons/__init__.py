"""Stands in for popxl-addons, with a session that keeps the host's weights apart from the device's."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import popdist
import probe

STEP_SIZE = 1 / 64


class NamedTensors:
    def __init__(self, **branches):
        self._leaves = {
            f"{key}.{name}": leaf for key, branch in branches.items() for name, leaf in branch.to_dict().items()
        }

    @classmethod
    def from_dict(cls, leaves):
        tree = cls()
        tree._leaves = dict(leaves)
        return tree

    def to_dict(self):
        return dict(self._leaves)

    @property
    def tensors(self):
        return list(self._leaves.values())


class Variable:
    def __init__(self, name, data, assignment=None):
        self.name = name
        self.data = data
        self.shape_on_host = data.shape
        self.dtype = SimpleNamespace(as_numpy=lambda: data.dtype.type)
        self.replica_grouping = assignment and SimpleNamespace(assignment=assignment)


class TaskSession:
    def __init__(self, inputs, outputs, state, max_checkpoints=1, *, ir, weights_to_host_on_exit=True):
        probe.events.append("compile")
        probe.sessions.append(self)
        self.state = state
        self.ir = ir
        self.session_state = {"steps": 0}
        self.dataloader = None
        self.is_attached = False
        self._fetches = weights_to_host_on_exit
        self._limit = max_checkpoints
        self._saved = []
        self._is_in_sync = True
        self._pb_session = SimpleNamespace(areHostWeightsInSync=lambda: self._is_in_sync)

    def __enter__(self):
        self.is_attached = True
        self._upload()
        return self

    def __exit__(self, error_type, *details):
        if error_type is None and self._fetches:
            self.weights_to_host()
        self.is_attached = False

    def _upload(self):
        self._device = {variable: np.array(variable.data) for variable in self.ir.main_graph.variables}

    def weights_to_host(self):
        assert self.is_attached
        probe.events.append("fetch")
        for variable, values in self._device.items():
            variable.data[...] = values
        self._is_in_sync = True

    def run(self):
        self.session_state["steps"] += 1
        if not self.is_attached:
            raise ValueError("Must be attached.")
        probe.events.append("run")
        trouble = probe.trouble.get(probe.events.count("run"))
        if isinstance(trouble, Exception):
            raise trouble
        for number, (variable, values) in enumerate(self._device.items()):
            if trouble and number == len(self._device) // 2:
                trouble()
            if self.ir.trains and values.dtype.kind == "f":
                values += 1 if variable.name.endswith(".step") else STEP_SIZE
        self._is_in_sync = False

    def get_tensor_data(self, variable):
        if self.is_attached and not self._is_in_sync:
            self.weights_to_host()
        return variable.data

    def get_named_tensors_data(self):
        return NamedTensors.from_dict({name: self.get_tensor_data(leaf) for name, leaf in self.state.to_dict().items()})

    def write_variables_data(self, tensors):
        for variable, values in tensors.items():
            assert values.shape == variable.data.shape
            assert values.dtype == variable.data.dtype
            variable.data[...] = values
        if self.is_attached:
            self._upload()

    def save_checkpoint(self, checkpoint_dir):
        arrays = self.get_named_tensors_data().to_dict()
        if popdist.getInstanceIndex():
            return
        if len(self._saved) == self._limit:
            shutil.rmtree(self._saved.pop(0))
        folder = Path(checkpoint_dir)
        (folder / "model").mkdir(parents=True, exist_ok=True)
        for name, array in arrays.items():
            if isinstance(array, np.memmap):
                shutil.copy(array.filename, folder / "model")
            else:
                np.savez(folder / "model" / f"{name}.npz", **{name: array})
        (folder / "session_info.json").write_text(json.dumps(self.session_state))
        if self.dataloader:
            self.dataloader.save(str(folder / "dataloader.bin"))
        self._saved.append(folder)

    def load_checkpoint(self, checkpoint_dir, report_missing="warn"):
        """As the real one does, this passes over every variable that has no file of its very name."""
        files = {leaf: Path(checkpoint_dir, "model", f"{name}.npz") for name, leaf in self.state.to_dict().items()}
        self.write_variables_data({leaf: np.load(file)[file.stem] for leaf, file in files.items() if file.exists()})

    def load_from_session(self, src, report_missing="none"):
        arrays = src.get_named_tensors_data().to_dict()
        self.write_variables_data({leaf: arrays[name] for name, leaf in self.state.to_dict().items() if name in arrays})
