"""Preparing the folder whose files a two-dimensional application maps into memory as its variables."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from gptmap.bridge.overwrite import output_of
from gptmap.bridge.popxl_source import PopxlSource
from gptmap.errors import GptmapError, option, without_warnings
from gptmap.ipu.checkpoint import plan_checkpoint
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.target import Target
from gptmap.launcher.instances import is_first_instance, wait_for_all_instances
from gptmap.launcher.start import Start
from gptmap.model.unsharded import Model


class MappedFolder:
    """The folder of memory-mapped variables that a launched script uses, and that training updates in place.

    gptmap writes the model into a new folder. An existing one is accepted only if the user passed it as the model.
    """

    def __init__(self, path: Path, model: Model, sharding: Sharding, target: Target, jobs: int | None) -> None:
        self.path = path
        self.holds_model = False
        self._model = model
        self._sharding = sharding
        self._target = target
        self._jobs = jobs

    def check(self, start: Start) -> None:
        """Refuse a `memmap_dir` that holds another model, or whose files do not match this session's variables."""
        if not any(self.path.glob("*.npy")):
            self._write(dry_run=True)
            return
        source = start.source
        folder = source.origin.folder if isinstance(source, PopxlSource) and source.is_mapped_folder else None
        if not (isinstance(source, PopxlSource) and folder and folder.samefile(self.path)) or start.optimizer:
            raise GptmapError(
                f"The memmap_dir {self.path} already holds weights, and filling the session would overwrite them.\n"
                f"Name a new folder. To go on with this one as it is, pass {option('model', str(self.path))}."
            )
        self.holds_model = True
        _, stored = source.fit_to_model(source.known_config(), with_optimizer=True)
        needed = replace(self._sharding, moments=stored.moments and ("float32", "float32"))
        has_other_graph = stored.graph != needed.graph and not source.graph_is_assumed
        if has_other_graph or stored.mesh != needed.mesh or stored.variables() != needed.variables():
            graph = f", for the {needed.graph} graph" if has_other_graph else ""
            raise GptmapError(
                f"The memmap_dir {self.path} holds {stored.summary()}.\nThe session needs {needed.summary()}{graph}, "
                "with its own sequence length. Name a new memmap_dir, and gptmap converts the model into it."
            )

    def fill(self) -> None:
        """Write the model into a new folder. This must come before the script builds its graph on those files."""
        wait_for_all_instances()  # the others must have seen the folder empty
        if is_first_instance() and not self.holds_model:
            self._write(dry_run=False)
        self.holds_model = True
        wait_for_all_instances()

    def _write(self, dry_run: bool) -> None:
        output = output_of(
            {"out": self.path, "dry_run": dry_run, "jobs": self._jobs, "overwrite": _is_empty(self.path)}
        )
        # The model has been checked against this session already, and has given its warnings.
        target = replace(self._target, memmap=True, allow_overflow=True, allow_config_mismatch=True)
        with without_warnings():
            with output.planning():
                plan = plan_checkpoint(self._model, self._sharding.layout, target)
            output.write(plan)

    def check_is_mapped_by(self, actual: Sharding) -> None:
        """Refuse a session whose variables do not match the folder's files."""
        foreseen = replace(self._sharding, moments=actual.moments)
        if actual.graph != foreseen.graph or actual.variables() != foreseen.variables():
            raise GptmapError(
                f"The memmap_dir {self.path} is for {foreseen.summary()}, but the session has other variables."
            )


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
