"""The `to_hf` function, which writes any model as a Hugging Face folder."""

from __future__ import annotations

from typing import Sequence, cast

from gptmap.bridge.export import Export
from gptmap.bridge.inputs import as_hugging_face_model, open_with
from gptmap.bridge.overwrite import output_of
from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, PopxlSource
from gptmap.bridge.preparation import check_not_adapted
from gptmap.bridge.runs import at_step
from gptmap.errors import GptmapError, option
from gptmap.execution.output import Output
from gptmap.execution.steps import FolderPlan
from gptmap.huggingface.optimizer_reader import with_optimizer
from gptmap.huggingface.source import SourceOptions
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.ipu.probe import with_epsilon_check
from gptmap.ipu.sharding import check_trains
from gptmap.kinds import (
    ConfigLike,
    ExportDtype,
    FileFormat,
    Globs,
    GraphName,
    PathLike,
    StepChoice,
    TokenizerLike,
    TorchLike,
    checked_arguments,
    dtype_name,
    options_of,
)
from gptmap.progress import Progress
from gptmap.results.conversion import Conversion


def to_hf(
    checkpoint: PopxlLike | TorchLike,
    out: PathLike,
    *,
    dtype: ExportDtype | None = None,
    format: FileFormat = "safetensors",
    tokenizer: TokenizerLike | None = None,
    labels: str | Sequence[str] | None = None,
    step: StepChoice | None = None,
    optimizer: bool = False,
    like: PathLike | None = None,
    lr: float | None = None,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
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
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | bool | None = None,
) -> Conversion:
    """Convert a PopXL checkpoint, or any other form of a model, to a folder that `from_pretrained` loads.

    Args:
        checkpoint: A PopXL checkpoint's folder, a live session, or anything that `to_ipu` takes.
        out: The folder to create.
        dtype: The weights' dtype. Default: the input's, or float32 if an optimizer is exported. With `like`, the
            default is that run's dtype, provided that its optimizer had the same one.
        format: "bin" writes torch files, which transformers 4.18 needs.
        tokenizer: A tokenizer to put into the folder: a live one, a path or a Hub id.
        labels: The names of a classifier's classes, in order: a list, or one text with commas.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        optimizer: Also write optimizer.pt, for torch's AdamW over two groups: the matrices, and the rest.
        like: Write the optimizer in the format of an earlier run: a Trainer's checkpoint folder, or an optimizer's
            file. For a folder, the scheduler and the Trainer's state are written too, advanced by the steps since then.
            If that run saved torch files, so does the export.
        lr: The optimizer's learning rate. Default: the one in gptmap.json. If there is none, the export is refused.
        betas: Adam's two betas. Default: the preset's, or else those in gptmap.json, or else 0.9 and 0.999.
        eps: Adam's epsilon. Default: the one in gptmap.json, or else 1e-6.
        weight_decay: The weight decay of the matrices. Default: the preset's, or else the one in gptmap.json, or else
            0.01.
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.
        overwrite: Replace `out` if it holds only one checkpoint or model, or is empty.
        dry_run: Make every check that needs no weights, and write nothing.
        resume: Continue an interrupted run with the same source and options.
        sync: Flush the output to the disk, so that it survives a power cut.
        jobs: How many threads to use. Default: one for each core, up to 16.
        mpi: Share the work among the processes that mpiexec started.
        progress: True shows a progress bar. A function is called with the bytes written and the total.

    Returns:
        What was written, and where.

    Raises:
        MismatchError: The variables are not those that the config describes.
        GptmapError: The input or an option is wrong, or the output could not be written. Any earlier output is then as
            it was.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> sorted(file.name for file in gptmap.to_hf(start, "model").path.iterdir())
    ['config.json', 'model.safetensors']
    """
    dtype = dtype_name(dtype)
    arguments = checked_arguments(
        locals(), Output, Export, SourceOptions, CheckpointOptions, own="checkpoint step allow_config_mismatch"
    )
    output = output_of(arguments)
    with output.planning():
        export = options_of(Export, arguments)
        (checkpoint,) = at_step(step, checkpoint)
        described = {**arguments, "fallback_config": export.config_of_run}
        source = open_with(checkpoint, described, headers_only=dry_run)
        if isinstance(source, PopxlSource):
            plan = _plan_from_checkpoint(source, export, allow_config_mismatch)
        else:
            plan = _plan_from_source(source, export, checkpoint)
    return output.write(plan)


def _plan_from_checkpoint(source: PopxlSource, export: Export, allow_config_mismatch: bool) -> FolderPlan:
    source.check_config(allow_config_mismatch)
    if export.has_optimizer:
        check_trains(source.form.model_type)
    model, sharding = source.read(export.has_optimizer)
    model = with_epsilon_check(model, source.settings)
    return export.plan(model, sharding.dtype, source.settings.adam if source.settings else {})


def _plan_from_source(source: HfStateDict, export: Export, place: object) -> FolderPlan:
    """List the files to export for a Hugging Face model in any form, including its optimizer if that is asked for."""
    model = as_hugging_face_model(source)
    if export.has_optimizer:
        check_not_adapted(source)
        if not source.has_optimizer:
            raise GptmapError(
                "The model has no optimizer state beside it. "
                f"Leave out {option('optimizer', True)} and {option('like')}."
            )
        model = with_optimizer(model, source, cast(TorchLike, place))
    return export.plan(model, _stored_dtype(source), {})


def _stored_dtype(source: HfStateDict) -> str:
    """Return the 16-bit dtype that all stored weights share, or else float32."""
    computed = source.implied | source.adapted
    dtypes = {tensor.dtype for name, tensor in source.tensors.items() if name not in computed}
    return dtypes.pop() if dtypes in ({"float16"}, {"bfloat16"}) else "float32"
