"""The files of a checkpoint, as a plan."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from gptmap import limits
from gptmap.formats.container import Container
from gptmap.formats.documents import json_bytes
from gptmap.formats.npz_writer import NpzContainer
from gptmap.ipu.checkpoint_reader import MODEL, SESSION_INFO
from gptmap.ipu.manifest import MANIFEST, manifest_bytes
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.splitting import variable_steps
from gptmap.model.layout import Task
from gptmap.model.logical import Model
from gptmap.running.steps import FolderPlan, Step


def plan_checkpoint(model: Model, sharding: Sharding, *, pad_rows: str | None, seed: int, memmap: bool) -> FolderPlan:
    names = list(sharding.variables())
    limits.enforce("The number of variables", len(names), limits.VARIABLES)
    steps = [_under_state_names(step, sharding) for step in variable_steps(model, sharding, pad_rows)]
    targets = [target for step in steps for target in step.targets]
    mapped_file = sharding.layout.mapped_file
    if memmap and mapped_file:
        file_names = {sharding.state_name(name): mapped_file(name) for name in names}
        containers = [Container(file_names[target.name], [target]) for target in targets]
    else:
        containers = [NpzContainer(f"{MODEL}/{target.name}.npz", target) for target in targets]
    documents: dict[str, bytes | Path] = {
        **model.companions,
        SESSION_INFO: _session_info(model),
        **model.training_files,
        MANIFEST: manifest_bytes(model, sharding, {"pad_rows": pad_rows, "seed": seed, "memmap": memmap}),
    }
    return FolderPlan(steps, containers, documents)


def _under_state_names(step: Step, sharding: Sharding) -> Step:
    return replace(step, targets=tuple(replace(spec, name=sharding.state_name(spec.name)) for spec in step.targets))


def _session_info(model: Model) -> bytes:
    """Loading replaces the session's own record, and the pretraining scripts read both keys from it."""
    keys = ("steps", "total_steps") if model.layout.task is Task.PRETRAINING else ("steps",)
    steps = (model.adam.run_steps or model.adam.step) if model.adam else 0
    return json_bytes(dict.fromkeys(keys, steps))
