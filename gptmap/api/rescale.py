"""A Hugging Face model whose activations fit float16."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from gptmap.api.overwrite import output_of
from gptmap.architectures import MODEL_TYPES, edits_of
from gptmap.errors import GptmapError, option
from gptmap.execution.output import Conversion
from gptmap.graphs.operations import LARGEST_FLOAT16
from gptmap.graphs.stages import Float16Peak
from gptmap.huggingface.folder_writer import check_folder_options, plan_folder
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import assemble_model, fullest_layout
from gptmap.ipu.checkpoint import check_not_popxl
from gptmap.ipu.overflow import probe
from gptmap.kinds import ConfigLike, ExportDtype, FileFormat, Globs, PathLike, TorchLike, dtype_name, options_of
from gptmap.model.logical import Model
from gptmap.model.mismatches import check_possible
from gptmap.report import Progress

HEADROOM = 4  # a real text gives larger values than the probe's few tokens


def rescale(
    source: TorchLike,
    out: PathLike,
    *,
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
    """Write a Hugging Face model that computes the same function, and whose activations fit float16.

    The result has room for four times the largest value that a few seeded tokens give.

    Args:
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`.
        out: The folder to create.
        dtype: Of the weights. A narrower one than float32 rounds the changed values.
        format: "bin" writes torch files, which transformers 4.18 needs.
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        overwrite: Replace `out` if it is one checkpoint, or empty.
        dry_run: Read the weights and measure both peaks, but write nothing.
        resume: Continue an interrupted run with the same source and options.
        sync: Flush the output to the disk, so that it survives a power cut.
        jobs: How many threads to use. Default: one for each core, up to 16.
        mpi: Share the work among the processes that mpiexec started.
        progress: True shows a bar. A function is called with the bytes that are done, and the total.

    Returns:
        What was written, and where. Its description gives the largest value before and after.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The model needs nothing or cannot be helped, the input or an option is wrong, or the output could
            not be written.
    """
    dtype = dtype_name(dtype)
    arguments = dict(locals())
    output = output_of(arguments)
    with output.planning():
        check_folder_options(dtype, format)
        check_not_popxl(source)
        state_dict = open_source(source, options_of(SourceOptions, arguments))
        model_type, layout = state_dict.config.model_type, fullest_layout(state_dict)
        rewrite = edits_of(model_type).rescale
        if rewrite is None:
            able = ", ".join(entry.title for entry in MODEL_TYPES if edits_of(entry).rescale)
            raise GptmapError(f"{model_type.title} cannot be rescaled; {able} can.\n{_in_float32()}")
        check_possible(state_dict.config.mismatches(layout))
        model = assemble_model(state_dict, layout)
        before = _peaks(model)
        if _leave_headroom(before):
            raise GptmapError(
                f"The model needs no rescaling: its largest value is {_describe(before)}. Convert it as it is."
            )
        rescaled = rewrite(model, _excess(before))
        after = _peaks(rescaled)
        if not _leave_headroom(after):
            raise GptmapError(
                f"Rescaling cannot help this model: its largest value is {_describe(before)}, and would still be "
                f"{_describe(after)}, where float16 ends at {LARGEST_FLOAT16:,}.\n{_in_float32()}"
            )
        plan = plan_folder(rescaled, dtype, format, rescaled.companions)
    peaks = f"a peak of {_describe(after)} in place of {_describe(before)}"
    return output.write(replace(plan, description=f"{plan.description}, {peaks}"))


def _in_float32() -> str:
    return f"If it overflows, convert it with {option('dtype', 'float32')}."


def _peaks(model: Model) -> list[Float16Peak]:
    """Return what the probe finds, the largest last."""
    return sorted(probe(model), key=lambda peak: peak.value)


def _leave_headroom(peaks: Sequence[Float16Peak]) -> bool:
    return peaks[-1].value * HEADROOM <= LARGEST_FLOAT16


def _describe(peaks: Sequence[Float16Peak]) -> str:
    return f"{peaks[-1].value:,.0f} ({peaks[-1].place})"


def _excess(peaks: Sequence[Float16Peak]) -> dict[str, float]:
    """Return by what factor the values at each place must shrink to leave the headroom."""
    return {peak.place: peak.value * HEADROOM / LARGEST_FLOAT16 for peak in peaks}
