"""The commands that write a folder. Each passes its options on under their own names."""

from typing import Any, Dict, Optional, Tuple

from typing_extensions import Annotated

import gptmap
from gptmap.cli import options as o
from gptmap.cli.running import convert

NoSync = Annotated[bool, o.flag("--no-sync", "Flush nothing: faster, but a power cut may damage the output.")]


def _convert(function: str, flags: Dict[str, Any]) -> None:
    options = {name: value for name, value in flags.items() if name != "no_sync"}
    convert(
        lambda progress: getattr(gptmap, function)(**options, sync=not flags["no_sync"], progress=progress),
        mpi=flags["mpi"],
        dry_run=flags["dry_run"],
    )


def to_ipu(
    source: o.Source,
    out: o.Out,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    layout: o.Layout = None,
    dtype: o.NewDtype = None,
    pad_rows: o.PadRows = None,
    seed: o.Seed = None,
    classes: o.Classes = None,
    quantize_group: o.QuantizeGroup = None,
    quantize_dim: o.QuantizeDim = None,
    memmap: o.Memmap = False,
    app_config: o.AppConfig = None,
    preset: o.Preset = None,
    optimizer: Annotated[Optional[str], o.option("FILE|fresh", "Add a torch Adam's state, or zero state.")] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
    no_sync: NoSync = False,
) -> None:
    """Convert a Hugging Face model to a PopXL checkpoint."""
    _convert("to_ipu", locals())


def to_hf(
    checkpoint: o.Checkpoint,
    out: o.Out,
    dtype: o.KeptDtype = None,
    format: Annotated[str, o.choice(("safetensors", "bin"), "transformers 4.18 needs bin.")] = "safetensors",
    optimizer: Annotated[bool, o.flag("--optimizer", "Also write optimizer.pt, for torch's AdamW.")] = False,
    lr: Annotated[Optional[float], o.option("X", "For optimizer.pt. Default: as recorded, or 1e-5.")] = None,
    betas: Annotated[Optional[Tuple[float, float]], o.option("X Y", "Default: as recorded, or 0.9 0.999.")] = None,
    eps: Annotated[Optional[float], o.option("X", "Default: as recorded, or 1e-6.")] = None,
    weight_decay: Annotated[Optional[float], o.option("X", "Of the matrices. Default: as recorded, or 0.01.")] = None,
    config: o.Config = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
    no_sync: NoSync = False,
) -> None:
    """Convert a PopXL checkpoint to a Hugging Face model."""
    _convert("to_hf", locals())


def reshard(
    checkpoint: o.Checkpoint,
    out: o.Out,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    layout: o.Layout = None,
    dtype: o.KeptDtype = None,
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
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
    no_sync: NoSync = False,
) -> None:
    """Give a checkpoint another degree, layout or dtype."""
    _convert("reshard", locals())


def init(
    preset_or_config: Annotated[str, o.argument("PRESET_OR_CONFIG", "A preset such as gpt2_small, or a config.")],
    out: o.Out,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    layout: o.Layout = None,
    dtype: o.NewDtype = None,
    pad_rows: o.PadRows = None,
    seed: Annotated[int, o.option("N", "Gives the same model at every degree. Default: 42.")] = 42,
    classes: o.Classes = None,
    memmap: o.Memmap = False,
    optimizer: Annotated[Optional[str], o.choice(("fresh",), "Add zero optimizer state.")] = None,
    allow_config_mismatch: o.AllowMismatch = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
    no_sync: NoSync = False,
) -> None:
    """Write a freshly initialised PopXL checkpoint."""
    _convert("init", locals())
