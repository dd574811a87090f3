"""The `widen` function, which gives a model more attention heads."""

from __future__ import annotations

import math
from dataclasses import replace

from gptmap import limits
from gptmap.architectures import MODEL_TYPES
from gptmap.bridge.export import Export
from gptmap.bridge.inputs import as_hugging_face_model, open_with
from gptmap.bridge.overwrite import output_of
from gptmap.bridge.popxl_source import CheckpointOptions
from gptmap.bridge.runs import at_step
from gptmap.errors import GptmapError, option
from gptmap.execution.output import Output
from gptmap.huggingface.source import SourceOptions
from gptmap.ipu.session import Session
from gptmap.kinds import (
    ConfigLike,
    ExportDtype,
    FileFormat,
    Globs,
    GraphName,
    PathLike,
    StepChoice,
    TorchLike,
    checked_arguments,
    dtype_name,
)
from gptmap.model.unsharded import Model
from gptmap.progress import Progress
from gptmap.results.conversion import Conversion


def widen(
    source: TorchLike | Session,
    out: PathLike,
    *,
    tp: int,
    dtype: ExportDtype = "float32",
    format: FileFormat = "safetensors",
    step: StepChoice | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    salvage: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | bool | None = None,
) -> Conversion:
    """Add attention heads to a model so that their number is a multiple of `tp`, and write it for Hugging Face.

    The logits do not change. The new heads' weights are zero and get no gradient. Later exports keep the added heads.

    Args:
        source: A Hugging Face model in any form, a PopXL checkpoint, or a live session.
        out: The folder to create.
        tp: The tensor-parallel degree. Heads are added until it divides their number.
        dtype: The weights' dtype. A narrower one than float32 rounds the scaled values.
        format: "bin" writes torch files, which transformers 4.18 needs.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved a checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        overwrite: Replace `out` if it holds only one checkpoint or model, or is empty.
        dry_run: Make every check that needs no weights, and write nothing.
        resume: Continue an interrupted run with the same source and options.
        sync: Flush the output to the disk, so that it survives a power cut.
        jobs: How many threads to use. Default: one for each core, up to 16.
        mpi: Share the work among the processes that mpiexec started.
        progress: True shows a progress bar. A function is called with the bytes written and the total.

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
    dtype = dtype_name(dtype)
    arguments = checked_arguments(locals(), Output, SourceOptions, CheckpointOptions, own="source tp dtype format step")
    output = output_of(arguments)
    with output.planning():
        degree = limits.check_size(option("tp"), tp, limits.HEADS)
        export = Export(dtype, format, salvage=salvage)
        (source,) = at_step(step, source)
        model = as_hugging_face_model(open_with(source, arguments, headers_only=dry_run))
        model_type = model.config.model_type
        add_heads = model_type.application.edits.widen
        if add_heads is None:
            able = ", ".join(entry.title for entry in MODEL_TYPES if entry.application.edits.widen)
            raise GptmapError(f"{model_type.title} cannot be widened; {able} can.")
        wider = add_heads(model, degree)
        plan = export.plan_weights(wider, dtype)
    return output.write(replace(plan, description=f"{plan.description}, {_describe_growth(model, wider)}"))


def _describe_growth(before: Model, after: Model) -> str:
    old, new = (sum(math.prod(matrix.shape) for matrix in model.weights.values()) for model in (before, after))
    heads = f"{after.config.sizes['heads']} heads in place of {before.config.sizes['heads']}"
    return f"{heads}, and {new / old:.2f} times the weights ({new:,} in place of {old:,})"
