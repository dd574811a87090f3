"""From PopXL to a Hugging Face folder."""

from __future__ import annotations

from typing import Sequence

from gptmap.huggingface.optimizer_writer import Hyperparameters
from gptmap.huggingface.tokenizer import read_tokenizer
from gptmap.kinds import (
    ConfigLike,
    ExportDtype,
    FileFormat,
    Graph,
    PathLike,
)
from gptmap.running.output import Output, Planned
from gptmap.running.results import Conversion
from gptmap.running.share_writer import Progress
from gptmap.workflows.export_plans import Export, planned_export
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import PopxlLike
from gptmap.workflows.replaceable import why_no_checkpoint


def to_hf(
    checkpoint: PopxlLike,
    out: PathLike,
    *,
    dtype: ExportDtype | None = None,
    format: FileFormat = "safetensors",
    tokenizer: PathLike | None = None,
    labels: str | Sequence[str] | None = None,
    optimizer: bool = False,
    like: PathLike | None = None,
    lr: float | None = None,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    config: ConfigLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: Graph | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | None = None,
) -> Conversion:
    """Convert a PopXL checkpoint to a folder that `from_pretrained` loads.

    Args:
        checkpoint: A PopXL checkpoint's folder, or a live session.
        out: The folder to create.
        dtype: Of the weights. Default: that of the run that `like` names, or else the checkpoint's.
        format: "bin" writes torch files, which transformers 4.18 needs.
        tokenizer: A tokenizer to put into the folder: a path or a Hub id.
        labels: The names of a classifier's classes, in order: a list, or one text with commas.
        optimizer: Also write optimizer.pt, for torch's AdamW over two groups: the matrices, and the rest.
        like: Write the optimizer as this earlier run has it: a Trainer's checkpoint folder, or an optimizer's file.
            From a folder, the scheduler and the Trainer's state come too, moved on by the steps made since, and the
            weights are torch files if its own are.
        lr: The optimizer's learning rate. Default: as recorded. Without any, the export is refused.
        betas: Its two betas. Default: as recorded, or 0.9 and 0.999.
        eps: Its epsilon. Default: as recorded, or 1e-6.
        weight_decay: Its decay of the matrices. Default: as recorded, or 0.01.
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of its preset. It may be left out if only one fits the shapes.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show that.
        salvage: Take a checkpoint that is stale, mixed or larger than its config, which is otherwise refused.
        allow_config_mismatch: Accept a config that only an adapted graph computes.
        overwrite: Replace `out` if it is one checkpoint, or empty.
        dry_run: Make every check that needs no weights, and write nothing.
        resume: Continue an interrupted run with the same source and options.
        sync: Flush the output to the disk, so that it survives a power cut.
        jobs: How many threads to use. Default: one for each core, up to 16.
        mpi: Share the work among the processes that mpiexec started.
        progress: Called with the bytes that are done, and the total.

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

    def plan() -> Planned:
        hints = Hints(
            config=config,
            app_config=app_config,
            preset=preset,
            from_tp=from_tp,
            from_tp2=from_tp2,
            graph=graph,
            salvage=salvage,
            tokenizer={} if tokenizer is None else read_tokenizer(tokenizer),
        )
        export = Export(
            dtype=dtype,
            file_format=format,
            labels=labels,
            optimizer=optimizer,
            like=like,
            hyperparameters=Hyperparameters(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay),
        )
        return planned_export(checkpoint, hints, export, allow_config_mismatch)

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
