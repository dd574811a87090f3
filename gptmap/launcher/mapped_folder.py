"""The folder whose files a two-dimensional application maps into memory, in place of holding its variables."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from gptmap.api.overwrite import output_of
from gptmap.api.popxl_source import PopxlSource
from gptmap.errors import GptmapError, option
from gptmap.ipu.checkpoint import plan_checkpoint
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.target import Target
from gptmap.launcher.instances import is_first_instance, wait_for_all_instances
from gptmap.launcher.start import Start
from gptmap.model.logical import Model


class MappedFolder:
    """A script's `memmap_dir`. It is either the launched model itself, or a new folder that is filled with it.

    A session maps whatever files it finds there, without checking them, and trains them in place.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_the_model = False

    def check(self, start: Start, sharding: Sharding) -> None:
        """Refuse a folder that filling would overwrite, or whose files are not this session's variables."""
        self._sharding = sharding
        if not any(self.path.glob("*.npy")):
            return
        source = start.source
        folder = source.origin.folder if isinstance(source, PopxlSource) and source.state.is_mapped_folder else None
        if not (isinstance(source, PopxlSource) and folder and folder.samefile(self.path)) or start.optimizer:
            raise GptmapError(
                f"The memmap_dir {self.path} already holds weights, and filling the session would overwrite them.\n"
                f"Name a new folder. To go on with this one as it is, pass {option('model', str(self.path))}."
            )
        self._is_the_model = True
        state = source.state
        _, stored = state.fit_to_model(source.known_config(), with_optimizer=True)
        needed = replace(sharding, moments=stored.moments and ("float32", "float32"))
        has_other_graph = stored.graph != needed.graph and not state.graph_is_assumed
        if has_other_graph or stored.mesh != needed.mesh or stored.variables() != needed.variables():
            graph = f", for the {needed.graph} graph" if has_other_graph else ""
            raise GptmapError(
                f"The memmap_dir {self.path} holds {stored.summary()}.\nThe session needs {needed.summary()}{graph}, "
                "with its own sequence length. Name a new memmap_dir, and gptmap converts the model into it."
            )

    def fill(self, model: Model, target: Target, dry_run: bool, jobs: int | None) -> None:
        """Write the model into a new folder, before the script builds its graph on those files."""
        wait_for_all_instances()  # the others must have seen the folder empty
        if is_first_instance() and not self._is_the_model:
            output = output_of({"out": self.path, "dry_run": dry_run, "jobs": jobs, "overwrite": _is_empty(self.path)})
            # The model has been checked against this session already.
            target = replace(target, memmap=True, allow_overflow=True, allow_config_mismatch=True)
            with output.planning():
                plan = plan_checkpoint(model, self._sharding.layout, target)
            output.write(plan)
        wait_for_all_instances()

    def check_is_mapped_by(self, found: Sharding) -> None:
        """Refuse a session that was built otherwise than its config promised."""
        foreseen = replace(self._sharding, moments=found.moments)
        if found.graph != foreseen.graph or found.variables() != foreseen.variables():
            raise GptmapError(
                f"The memmap_dir {self.path} is for {foreseen.summary()}, but the session has other variables."
            )


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
