"""The commands that write a PopXL checkpoint."""

from typing import TYPE_CHECKING, Optional

from typing_extensions import Annotated

import gptmap
from gptmap.cli import options as o
from gptmap.cli.running import convert

if TYPE_CHECKING:
    from gptmap.running.share_writer import Progress


def to_ipu(
    source: o.Source,
    out: o.Out,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    attention_tp: o.AttentionTp = None,
    dp: o.Dp = None,
    layout: o.Layout = None,
    graph: o.NewGraph = None,
    dtype: o.NewDtype = None,
    sequence_length: o.SequenceLength = None,
    pad_rows: o.PadRows = None,
    seed: o.Seed = None,
    classes: o.Classes = None,
    quantize_group: o.QuantizeGroup = None,
    quantize_dim: o.QuantizeDim = None,
    memmap: o.Memmap = False,
    app_config: o.AppConfig = None,
    preset: o.Preset = None,
    optimizer: Annotated[
        Optional[str], o.option("PATH|fresh", "Add Adam's state: a torch file's, a Trainer folder's, or zeros.")
    ] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    no_sync: o.NoSync = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
) -> None:
    """Convert a Hugging Face model to a PopXL checkpoint."""

    def run(progress: Optional["Progress"]) -> "gptmap.Conversion":
        return gptmap.to_ipu(
            source,
            out,
            tp=tp,
            tp2=tp2,
            attention_tp=attention_tp,
            dp=dp,
            layout=layout,
            graph=graph,
            dtype=dtype,
            sequence_length=sequence_length,
            pad_rows=pad_rows,
            seed=seed,
            classes=classes,
            quantize_group=quantize_group,
            quantize_dim=quantize_dim,
            memmap=memmap,
            app_config=app_config,
            preset=preset,
            optimizer=optimizer,
            config=config,
            revision=revision,
            prefix=prefix,
            ignore=ignore,
            adapter=adapter,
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


def reshard(
    checkpoint: o.Checkpoint,
    out: o.Out,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    attention_tp: o.AttentionTp = None,
    dp: o.Dp = None,
    layout: o.Layout = None,
    graph: o.NewGraph = None,
    dtype: o.KeptDtype = None,
    sequence_length: o.SequenceLength = None,
    pad_rows: o.PadRows = None,
    seed: o.Seed = None,
    classes: o.Classes = None,
    quantize_group: o.QuantizeGroup = None,
    quantize_dim: o.QuantizeDim = None,
    requantize: Annotated[bool, o.flag("--requantize", "Accept the loss of quantising a second time.")] = False,
    memmap: o.Memmap = False,
    app_config: o.AppConfig = None,
    preset: o.Preset = None,
    drop_optimizer: Annotated[bool, o.flag("--drop-optimizer", "Leave the optimizer state behind.")] = False,
    config: o.Config = None,
    from_preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    from_graph: o.InputGraph = None,
    salvage: o.Salvage = False,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    no_sync: o.NoSync = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
) -> None:
    """Give a checkpoint another degree, layout or dtype."""

    def run(progress: Optional["Progress"]) -> "gptmap.Conversion":
        return gptmap.reshard(
            checkpoint,
            out,
            tp=tp,
            tp2=tp2,
            attention_tp=attention_tp,
            dp=dp,
            layout=layout,
            graph=graph,
            dtype=dtype,
            sequence_length=sequence_length,
            pad_rows=pad_rows,
            seed=seed,
            classes=classes,
            quantize_group=quantize_group,
            quantize_dim=quantize_dim,
            requantize=requantize,
            memmap=memmap,
            app_config=app_config,
            preset=preset,
            drop_optimizer=drop_optimizer,
            config=config,
            from_preset=from_preset,
            from_tp=from_tp,
            from_tp2=from_tp2,
            from_graph=from_graph,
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


def init(
    preset_or_config: Annotated[str, o.argument("PRESET_OR_CONFIG", "One of gptmap's named models, or a config.")],
    out: o.Out,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    attention_tp: o.AttentionTp = None,
    dp: o.Dp = None,
    layout: o.Layout = None,
    graph: o.NewGraph = None,
    dtype: o.NewDtype = None,
    sequence_length: o.SequenceLength = None,
    pad_rows: o.PadRows = None,
    seed: Annotated[int, o.option("N", "The same seed gives the same model at every degree. Default: 42.")] = 42,
    classes: o.Classes = None,
    memmap: o.Memmap = False,
    optimizer: Annotated[Optional[str], o.choice(("fresh",), "Add Adam's state, all zero.")] = None,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    no_sync: o.NoSync = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
) -> None:
    """Write a freshly initialised PopXL checkpoint."""

    def run(progress: Optional["Progress"]) -> "gptmap.Conversion":
        return gptmap.init(
            preset_or_config,
            out,
            tp=tp,
            tp2=tp2,
            attention_tp=attention_tp,
            dp=dp,
            layout=layout,
            graph=graph,
            dtype=dtype,
            sequence_length=sequence_length,
            pad_rows=pad_rows,
            seed=seed,
            classes=classes,
            memmap=memmap,
            optimizer=optimizer,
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
