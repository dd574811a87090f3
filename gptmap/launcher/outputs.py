"""Checking and writing the outputs of a launched training run: its checkpoints and its export."""

from __future__ import annotations

import glob
import json
import os
import shutil
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from gptmap.api.to_hf import to_hf
from gptmap.bridge.export import Export
from gptmap.bridge.overwrite import output_of
from gptmap.bridge.preparation import is_fresh
from gptmap.errors import GptmapError, command, option
from gptmap.execution.destination import check_free_space
from gptmap.formats.run_listing import step_in
from gptmap.formats.tokenizer_files import tokenizer_files_in
from gptmap.huggingface.configs import CONFIG
from gptmap.huggingface.optimizer_reader import is_sharded
from gptmap.ipu.checkpoint import DATALOADER, MODEL, SESSION_INFO
from gptmap.ipu.manifest import MANIFEST
from gptmap.ipu.sharding import Sharding
from gptmap.kinds import PathLike
from gptmap.launcher.start import Start
from gptmap.model.unsharded import Model

REMOTE = "wandb://"

Documents = Mapping[str, bytes]  # gptmap.json and the tokenizer's files, by name


@dataclass(frozen=True)
class Outputs:
    """Where a training run's weights go. The fields are the options of `launch` that have the same names."""

    launched: Start
    export: PathLike | None = None
    overwrite: bool = False
    trial: bool = False
    jobs: int | None = None

    def check(self, config: Any, model: Model, sharding: Sharding, adam: Mapping[str, Any], mapped: str | None) -> None:
        """Refuse a training run that would not keep its weights, or whose save or export path cannot be written."""
        save = config.checkpoint.save
        if not (save or self.export or self.trial):
            raise GptmapError(
                "The script would train, and then neither save nor export its weights.\n"
                f"Pass {option('export')}, or give the script checkpoint.save. "
                f"If this is a trial, pass {option('trial', True)}."
            )
        if config.checkpoint.steps and not save:
            raise GptmapError("The script has checkpoint.steps, but no checkpoint.save to save to.")
        if save and save.startswith(REMOTE):
            raise GptmapError(
                f"{command('launch')} can describe only local checkpoints. Give checkpoint.save a folder."
            )
        if save:
            _check_writable(absolute(save), "checkpoint.save")
            check_free_space(absolute(save), sum(spec.nbytes for spec in sharding.variables().values()))
        if self.export is not None:
            self._check_export(model, sharding, adam)
            for name, folder in (("checkpoint.save", save), ("memmap_dir", mapped)):
                if folder and absolute(self.export) in (absolute(folder), *absolute(folder).parents):
                    raise GptmapError(f"The script's {name} would be in the export's folder. Choose another path.")

    def check_no_save_is_overwritten(self, config: Any, model: Model, first_step: int) -> None:
        """Refuse a save path at which the script would overwrite or delete the checkpoints of an earlier run."""
        if not config.checkpoint.save:
            return
        save = absolute(config.checkpoint.save)
        # The pretraining scripts put the step before any suffix, and the others into or after the whole name.
        numbered = [
            *save.parent.glob(f"{glob.escape(save.stem)}_train_step_*{glob.escape(save.suffix)}"),
            *save.parent.glob(f"{glob.escape(save.name)}_train_step_*"),
        ]
        at_risk = [folder for folder in numbered if (step_in(folder.name) or 0) >= first_step]
        if any((save / name).exists() for name in (MODEL, CONFIG)):
            at_risk.append(save)
        for folder in at_risk:
            if model.origin.folder and folder.samefile(model.origin.folder):
                raise GptmapError(
                    f"The script would save over {folder}, which it starts from. Give it another checkpoint.save."
                )
        if at_risk and not self.overwrite:
            raise GptmapError(
                f"The script would save over {at_risk[0]}. "
                f"Give it another checkpoint.save, or pass {option('overwrite', True)}."
            )

    def _check_export(self, model: Model, sharding: Sharding, adam: Mapping[str, Any]) -> None:
        """Check before training that the export will be possible, with a dry run of it on the untrained model."""
        assert self.export is not None
        _check_writable(absolute(self.export).parent, "The export's parent folder")
        state = model.adam or model.with_fresh_adam().adam
        assert state
        model = replace(model, adam=replace(state, steps={key: step + 1 for key, step in state.steps.items()}))
        output = output_of({"out": self.export, "overwrite": self.overwrite, "dry_run": True})
        with output.planning():
            try:
                plan = Export(**self._optimizer_options(adam)).plan(model, sharding.dtype, {})
            except GptmapError as error:
                raise GptmapError(
                    f"{command('to_hf')} would refuse the export:\n{error}\n"
                    f"You can leave out {option('export')}, let the script save, and export its checkpoint afterwards."
                ) from error
        output.write(plan)

    def _optimizer_options(self, adam: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that make `to_hf` export the optimizer in the same format as the user's `--optimizer`."""
        start = self.launched
        if start.optimizer is None or is_fresh(start.optimizer):
            return {}
        if start.run_folder is None or is_sharded(start.run_folder):
            return {"optimizer": True, **adam}
        if os.path.isdir(os.path.expanduser(start.run_folder)):  # its scheduler sets the rate
            return {"like": start.run_folder, "weight_decay": adam["weight_decay"]}
        return {"like": start.run_folder, **adam}

    def write_export(self, session: Any, adam: Mapping[str, Any]) -> Path:
        assert self.export is not None
        options = self._optimizer_options(adam)
        return to_hf(session, self.export, overwrite=self.overwrite, jobs=self.jobs, **options).path

    def rescue_places(self, config: Any, step: int) -> list[Path]:
        """Return unused paths at which the weights can be saved after a failure.

        One is next to the script's own checkpoints, and one is next to the export.
        """
        places = []
        for neighbour in filter(None, (config.checkpoint.save, self.export)):
            stem = f"{absolute(neighbour)}_rescued_step_{step}"
            names = (f"{stem}_again_{number}" if number else stem for number in count())
            places.append(Path(next(name for name in names if not os.path.lexists(name))))
        return places


def absolute(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _check_writable(folder: Path, what: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise GptmapError(f"{what} is {folder}, but {existing} is not a folder that can be written to.")


def variable_files(checkpoint: Path) -> set[tuple[Path, int]]:
    """List a checkpoint's variables, each with the time at which it was written."""
    return {(file, file.stat().st_mtime_ns) for file in (checkpoint / MODEL).glob("*.np[yz]")}


def describe(checkpoint: Path, documents: Documents) -> None:
    """Write gptmap.json and the tokenizer beside a checkpoint's variables, in place of any older ones."""
    for name, file in tokenizer_files_in(checkpoint).items():
        if name not in documents:
            file.unlink()
    for name in sorted(documents, key=lambda name: name == MANIFEST):
        (checkpoint / name).parent.mkdir(exist_ok=True)
        (checkpoint / name).write_bytes(documents[name])


def write_rescue(session: Any, folder: Path, documents: Documents) -> None:
    """Save a session as a checkpoint after a failure.

    The session's own `save_checkpoint` is avoided, because it deletes earlier checkpoints.
    """
    partial = folder.with_name(f"{folder.name}.partial")
    (partial / MODEL).mkdir(parents=True)
    try:
        for name, array in session.get_named_tensors_data().to_dict().items():
            np.savez(partial / MODEL / f"{name}.npz", **{name: array})
        if session.dataloader:
            session.dataloader.save(str(partial / DATALOADER))
        (partial / SESSION_INFO).write_text(json.dumps(session.session_state))
        describe(partial, documents)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    partial.rename(folder)
