"""The commands that write a Hugging Face model."""

from typing import TYPE_CHECKING, Optional

from typing_extensions import Annotated

import gptmap
from gptmap.cli import options as o
from gptmap.cli.running import convert

if TYPE_CHECKING:
    from gptmap.running.share_writer import Progress


def to_hf(
    checkpoint: o.Checkpoint,
    out: o.Out,
    dtype: o.HfDtype = None,
    format: o.Format = "safetensors",
    tokenizer: Annotated[Optional[str], o.option("PATH_OR_ID", "Put this tokenizer into the folder.")] = None,
    labels: Annotated[Optional[str], o.option("A,B,C", "The names of a classifier's classes.")] = None,
    optimizer: Annotated[bool, o.flag("--optimizer", "Also write optimizer.pt, for torch's AdamW.")] = False,
    like: Annotated[
        Optional[str], o.option("PATH", "Continue this Trainer folder, or write an optimizer like this file.")
    ] = None,
    lr: o.Lr = None,
    betas: o.Betas = None,
    eps: o.Eps = None,
    weight_decay: o.WeightDecay = None,
    config: o.Config = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    salvage: o.Salvage = False,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    no_sync: o.NoSync = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
) -> None:
    """Convert a PopXL checkpoint to a Hugging Face model."""

    def run(progress: Optional["Progress"]) -> "gptmap.Conversion":
        return gptmap.to_hf(
            checkpoint,
            out,
            dtype=dtype,
            format=format,
            tokenizer=tokenizer,
            labels=labels,
            optimizer=optimizer,
            like=like,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            config=config,
            app_config=app_config,
            preset=preset,
            from_tp=from_tp,
            from_tp2=from_tp2,
            graph=graph,
            salvage=salvage,
            allow_config_mismatch=allow_config_mismatch,
            overwrite=overwrite,
            dry_run=dry_run,
            resume=resume,
            sync=not no_sync,
            jobs=jobs,
            mpi=mpi,
            progress=progress,
        )

    convert(run, mpi=mpi, dry_run=dry_run)


def widen(
    source: o.Source,
    out: o.Out,
    tp: Annotated[int, o.option("N", "The degree that is to divide the new head count.")],
    dtype: o.WideDtype = "float32",
    format: o.Format = "safetensors",
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    no_sync: o.NoSync = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
) -> None:
    """Give a model more heads, so that a degree divides them.

    The result is an ordinary Hugging Face model that computes the same logits.
    """

    def run(progress: Optional["Progress"]) -> "gptmap.Conversion":
        return gptmap.widen(
            source,
            out,
            tp=tp,
            dtype=dtype,
            format=format,
            config=config,
            revision=revision,
            prefix=prefix,
            ignore=ignore,
            adapter=adapter,
            overwrite=overwrite,
            dry_run=dry_run,
            resume=resume,
            sync=not no_sync,
            jobs=jobs,
            mpi=mpi,
            progress=progress,
        )

    convert(run, mpi=mpi, dry_run=dry_run)
