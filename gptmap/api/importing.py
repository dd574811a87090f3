"""Making a PopXL checkpoint from a Hugging Face model, or from nothing."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from gptmap.api.replaceable import why_no_checkpoint
from gptmap.api.sources import FRESH, hf_model, is_popxl, with_fresh_optimizer
from gptmap.api.target import Target, warn_of_hidden_optimizer
from gptmap.engine.initializer import initial_model
from gptmap.errors import GptmapError
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.source import open_source
from gptmap.huggingface.tokenizer import tokenizer_files
from gptmap.ipu.application import read_preset
from gptmap.model.arithmetic import check_arithmetic
from gptmap.presets import PRESETS, get_preset
from gptmap.running.job import Progress
from gptmap.running.output import Output, Planned
from gptmap.running.results import Conversion
from gptmap.tensors.sampling import DEFAULT_SEED, check_seed


def to_ipu(
    source: Any,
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
    memmap: bool = False,
    app_config: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    optimizer: Any = None,
    config: Any = None,
    revision: str | None = None,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    jobs: int | None = None,
    mpi: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Conversion:
    """Write a PopXL checkpoint from a Hub id, a path, a transformers model, or a state dict with `config`.

    The options are those of `gptmap to-ipu`. `progress` is called with the bytes done and the total.
    """

    def plan() -> Planned:
        application = read_preset(app_config, preset)
        target = Target(
            tp, tp2, layout, dtype, pad_rows, seed, classes, quantize_group, quantize_dim, memmap, application
        )
        if is_popxl(source):
            raise GptmapError("The source is in a PopXL layout already. Use reshard to change its form.")
        opened = open_source(source, config, revision, headers_only=dry_run)
        chosen = target.choose_layout(opened.config, opened.config.default_layout)
        model = hf_model(opened, chosen, optimizer, allow_config_mismatch)
        warn_of_hidden_optimizer(model)
        return target.with_preset(model.config, chosen).plan(model, chosen)

    return Output(out, why_no_checkpoint, overwrite, dry_run, resume, sync, jobs, mpi, progress).write(plan)


def init(
    preset_or_config: Any,
    out: str | os.PathLike[str],
    *,
    tp: int | None = None,
    tp2: int | None = None,
    layout: str | None = None,
    dtype: str | None = None,
    pad_rows: str | None = None,
    seed: int = DEFAULT_SEED,
    classes: int | None = None,
    memmap: bool = False,
    optimizer: str | None = None,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    jobs: int | None = None,
    mpi: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Conversion:
    """Write a freshly initialised PopXL checkpoint. A seed gives the same model at every degree."""

    def plan() -> Planned:
        check_seed(seed)
        if optimizer not in (None, FRESH):
            raise GptmapError(f"A new model's --optimizer can only be {FRESH}.")
        config, folder = preset_config(preset_or_config)
        check_arithmetic(config, allow_config_mismatch)
        target = Target(tp, tp2, layout, dtype, pad_rows, seed, classes, memmap=memmap)
        chosen = target.choose_layout(config, config.default_layout)
        model = replace(initial_model(config, chosen, seed), tokenizer=tokenizer_files(folder))
        model = with_fresh_optimizer(model) if optimizer else model
        warn_of_hidden_optimizer(model)
        return target.plan(model, chosen)

    return Output(out, why_no_checkpoint, overwrite, dry_run, resume, sync, jobs, mpi, progress).write(plan)


def preset_config(preset_or_config: Any) -> FoundConfig:
    """Presets are named like `gpt2_small`, so such a name that is no file is not looked for on the Hub."""
    name = preset_or_config if isinstance(preset_or_config, str) else ""
    if name in PRESETS or ("_" in name and "/" not in name and not os.path.exists(name)):
        return read_config(get_preset(name).config)
    return read_config(preset_or_config)
