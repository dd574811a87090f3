"""From one PopXL form to another."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from gptmap.api.replaceable import why_no_checkpoint
from gptmap.api.sources import PopxlSource
from gptmap.api.target import Target
from gptmap.errors import GptmapError, warn
from gptmap.formats.documents import read_json
from gptmap.ipu.application import read_preset
from gptmap.ipu.checkpoint import SESSION_INFO
from gptmap.ipu.sharding import Sharding
from gptmap.model.logical import Model
from gptmap.model.table import Layout
from gptmap.running.job import Progress
from gptmap.running.output import Output, Planned
from gptmap.running.results import Conversion


def reshard(
    checkpoint: Any,
    out: str | os.PathLike[str],
    *,
    tp: int | None = None,
    tp2: int | None = None,
    layout: str | None = None,
    dtype: str | None = None,
    pad_rows: str | None = None,
    seed: int | None = None,
    classes: int | None = None,
    quantize_group: int | None = None,
    quantize_dim: int | None = None,
    requantize: bool = False,
    memmap: bool = False,
    app_config: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    drop_optimizer: bool = False,
    config: Any = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    jobs: int | None = None,
    mpi: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Conversion:
    """Give a checkpoint, or a live session's state, another degree, layout or dtype.

    The options are those of `gptmap reshard`. Layout, dtype and quantisation stay unless they are given.
    """

    def plan() -> Planned:
        application = read_preset(app_config, preset)
        target = Target(
            tp, tp2, layout, dtype, pad_rows, seed, classes, quantize_group, quantize_dim, memmap, application
        )
        source = PopxlSource(checkpoint, config, from_tp, from_tp2, allow_config_mismatch)
        model, old, state = source.read(with_optimizer=not drop_optimizer)
        check_requantize(old, requantize)
        chosen = target.choose_layout(model.config, old.layout)
        target = _inherit(target.with_preset(model.config, chosen), old, chosen)
        if state.manifest:  # only it knows a larger session's exact sizes
            target = target.or_else(vocab=old.sizes.vocab, positions=old.sizes.positions)
        return target.plan(carry_training(model, chosen, bool(target.quantize_group)), chosen)

    return Output(out, why_no_checkpoint, overwrite, dry_run, resume, sync, jobs, mpi, progress).write(plan)


def check_requantize(old: Sharding, requantize: bool) -> None:
    if old.quantization and not requantize:
        raise GptmapError(
            "The weights are quantised, and decoding and quantising them again loses more precision.\n"
            "Convert the original model afresh, or accept the loss with --requantize."
        )


def _inherit(target: Target, old: Sharding, layout: Layout) -> Target:
    target = target.or_else(dtype=old.dtype)
    if layout.two_dimensional:
        target = target.or_else(tp2=old.mesh.tp2)
    if old.quantization:
        target = target.or_else(quantize_group=old.quantization.group, quantize_dim=old.quantization.dim)
    return target


def carry_training(model: Model, layout: Layout, is_quantized: bool) -> Model:
    """A run's state means something only to the same task, on weights that can be trained."""
    if layout.task is model.layout.task and not is_quantized:
        return model
    files = dict(model.training_files)
    if SESSION_INFO in files and not any(read_json(files[SESSION_INFO]).values()):
        del files[SESSION_INFO]  # a new checkpoint's: there is nothing to lose
    dropped = ["the optimizer state"] * bool(model.adam) + list(files)
    if dropped:
        reason = "quantised weights cannot be trained" if is_quantized else f"{layout.name} is another task"
        warn(f"Dropping {', '.join(dropped)}: {reason}.")
    return replace(model, adam=None, training_files={})
