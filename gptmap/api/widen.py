"""A Hugging Face model with more heads."""

from __future__ import annotations

import math
from dataclasses import replace

from gptmap import limits
from gptmap.api.overwrite import output_of
from gptmap.architectures import MODEL_TYPES, edits_of
from gptmap.errors import GptmapError, option
from gptmap.execution.output import Conversion
from gptmap.huggingface.folder_writer import check_folder_options, plan_folder
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import assemble_model, fullest_layout
from gptmap.ipu.checkpoint import check_not_popxl
from gptmap.kinds import ConfigLike, ExportDtype, FileFormat, Globs, PathLike, TorchLike, dtype_name, options_of
from gptmap.model.logical import Model
from gptmap.report import Progress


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
    progress: Progress | bool | None = None,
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
        progress: True shows a bar. A function is called with the bytes that are done, and the total.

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
    arguments = dict(locals())
    output = output_of(arguments)
    with output.planning():
        degree = limits.check_size(option("tp"), tp, limits.HEADS)
        check_folder_options(dtype, format)
        check_not_popxl(source)
        state_dict = open_source(source, options_of(SourceOptions, arguments, headers_only=dry_run))
        model_type = state_dict.config.model_type
        add_heads = edits_of(model_type).widen
        if add_heads is None:
            able = ", ".join(entry.title for entry in MODEL_TYPES if edits_of(entry).widen)
            raise GptmapError(f"{model_type.title} cannot be widened; {able} can.")
        model = assemble_model(state_dict, fullest_layout(state_dict))
        wider = add_heads(model, degree)
        plan = plan_folder(wider, dtype, format, wider.companions)
    return output.write(replace(plan, description=f"{plan.description}, {_describe_growth(model, wider)}"))


def _describe_growth(before: Model, after: Model) -> str:
    old, new = (sum(math.prod(matrix.shape) for matrix in model.weights.values()) for model in (before, after))
    heads = f"{after.config.sizes['heads']} heads in place of {before.config.sizes['heads']}"
    return f"{heads}, and {new / old:.2f} times the weights ({new:,} in place of {old:,})"
