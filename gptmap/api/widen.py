"""A Hugging Face model with more heads."""

from __future__ import annotations

import math
from typing import get_args

from gptmap import limits
from gptmap.architectures import ARCHITECTURES
from gptmap.errors import GptmapError
from gptmap.huggingface.assembling import assembled_model
from gptmap.huggingface.folder_writer import plan_folder
from gptmap.huggingface.key_check import fullest_layout
from gptmap.huggingface.source import Choice, Reading, open_source
from gptmap.kinds import (
    ConfigLike,
    ExportDtype,
    FileFormat,
    Globs,
    PathLike,
    TorchLike,
    check_choice,
)
from gptmap.model.logical import Model
from gptmap.running.output import Output, Planned
from gptmap.running.results import Conversion
from gptmap.running.share_writer import Progress
from gptmap.spelling import command, option
from gptmap.workflows.popxl_sources import is_popxl
from gptmap.workflows.replaceable import why_no_checkpoint


def widen(
    source: TorchLike,
    out: PathLike,
    *,
    tp: int,
    dtype: ExportDtype = "float32",
    format: FileFormat = "safetensors",
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | None = None,
) -> Conversion:
    """Write a wider Hugging Face model that computes the same logits, with a head count that a degree divides.

    The new heads are zero and get no gradient. Widening is not undone: an export is the wider model.

    Args:
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`.
        out: The folder to create.
        tp: The degree that is to divide the new head count.
        dtype: Of the weights. A narrower one than float32 rounds the scaled values.
        format: "bin" writes torch files, which transformers 4.18 needs.
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        overwrite: Replace `out` if it is one checkpoint, or empty.
        dry_run: Make every check that needs no weights, and write nothing.
        resume: Continue an interrupted run with the same source and options.
        sync: Flush the output to the disk, so that it survives a power cut.
        jobs: How many threads to use. Default: one for each core, up to 16.
        mpi: Share the work among the processes that mpiexec started.
        progress: Called with the bytes that are done, and the total.

    Returns:
        What was written, and where. Its description says how much the weights have grown.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The family cannot be widened, the input or an option is wrong, or the output could not be written.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.inspect(gptmap.widen(model, "wider", tp=3).path).heads
    6
    """

    def plan() -> Planned:
        degree = limits.check_size(option("tp"), tp, limits.HEADS)
        check_choice("dtype", dtype, get_args(ExportDtype))
        check_choice("format", format, get_args(FileFormat))
        if is_popxl(source):
            raise GptmapError(f"The source is in a PopXL layout. Export it first, with {command('to_hf')}.")
        choice = Choice(prefix=prefix, ignore=ignore, adapter=adapter)
        opened = open_source(source, Reading(config, revision, choice, headers_only=dry_run))
        architecture = opened.config.architecture
        if architecture.widen is None:
            able = ", ".join(entry.title for entry in ARCHITECTURES if entry.widen)
            raise GptmapError(f"{architecture.title} cannot be widened; {able} can.")
        model = assembled_model(opened, fullest_layout(opened))
        wider = architecture.widen(model, degree)
        folder = plan_folder(wider, dtype, format, wider.companions)
        return Planned(wider, folder, f"{wider.layout.hf_class}, {dtype}, {_cost(model, wider)}")

    output = Output(
        out,
        why_no_checkpoint,
        overwrite=overwrite,
        dry_run=dry_run,
        resume=resume,
        sync=sync,
        jobs=jobs,
        mpi=mpi,
        progress=progress,
    )
    return output.write(plan)


def _cost(before: Model, after: Model) -> str:
    old, new = (sum(math.prod(matrix.shape) for matrix in model.weights.values()) for model in (before, after))
    heads = f"{after.config.sizes['heads']} heads in place of {before.config.sizes['heads']}"
    return f"{heads}, and {new / old:.2f} times the weights ({new:,} in place of {old:,})"
