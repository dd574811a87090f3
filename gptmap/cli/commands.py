"""The commands. Each hands its options to the function of its name."""

from typing import List, Mapping, Optional

import typer
from typing_extensions import Annotated

from gptmap.cli import options as o
from gptmap.cli import printing
from gptmap.cli.process import announce, convert, examine, messages, show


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
    allow_overflow: o.AllowOverflow = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    no_sync: o.NoSync = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
) -> None:
    """Convert a Hugging Face model to a PopXL checkpoint."""
    convert("to_ipu", locals())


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
    allow_overflow: o.AllowOverflow = False,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    resume: o.Resume = False,
    no_sync: o.NoSync = False,
    jobs: o.Jobs = None,
    mpi: o.Mpi = False,
) -> None:
    """Give a checkpoint another degree, layout or dtype."""
    convert("reshard", locals())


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
    app_config: o.AppConfig = None,
    preset: o.Preset = None,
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
    convert("init", locals())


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
    convert("to_hf", locals())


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
    convert("widen", locals())


def rescale(
    source: o.Source,
    out: o.Out,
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
    """Make a model's activations fit float16.

    The result is an ordinary Hugging Face model that computes the same function.
    """
    convert("rescale", locals())


def plan(
    source: o.Source,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    attention_tp: o.AttentionTp = None,
    layout: o.Layout = None,
    dtype: o.NewDtype = None,
    sequence_length: o.SequenceLength = None,
    app_config: o.AppConfig = None,
    preset: o.Preset = None,
    training: Annotated[bool, o.flag("--training", "Plan for the training script, and not for inference.")] = False,
    yaml: Annotated[bool, o.flag("--yaml", "Print an entry for the application's YAML file. It needs --tp.")] = False,
    name: Annotated[Optional[str], o.option("NAME", "What to call that entry.")] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    json: o.Json = False,
) -> None:
    """Say what a model comes to at each degree, from its headers."""
    result = examine("plan", locals())
    show(printing.as_json(result) if json else str(result))


def verify(
    checkpoint: o.Checkpoint,
    source: o.Source,
    text: Annotated[Optional[str], o.option("FILE", "UTF-8 text to run. Default: a built-in passage.")] = None,
    optimizer: Annotated[
        Optional[str], o.option("PATH", "The torch optimizer that the checkpoint's state must equal.")
    ] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    salvage: o.Salvage = False,
    allow_config_mismatch: o.AllowMismatch = False,
    json: o.Json = False,
) -> None:
    """Prove a checkpoint against its source, without an IPU.

    Compares every element, and runs the shards through the graph's arithmetic beside transformers' own layers.
    Exit status: 0 passes, 1 fails, 2 is bad input.
    """
    result = examine("verify", locals())
    show(printing.as_json(result) if json else str(result))
    raise typer.Exit(0 if result.passed else 1)


def run(
    checkpoint: o.Checkpoint,
    text: Annotated[Optional[str], o.option("FILE", "UTF-8 text to measure, or whose lines to classify.")] = None,
    prompt: Annotated[Optional[str], o.option("TEXT", "A text to continue greedily.")] = None,
    max_new_tokens: Annotated[Optional[int], o.option("N", "The most tokens to add. Default: 20.")] = None,
    sequence_length: Annotated[
        Optional[int], o.option("N", "The tokens in each window of --text. Default: 1024, or the positions if fewer.")
    ] = None,
    tokenizer: Annotated[Optional[str], o.option("PATH_OR_ID", "In place of the checkpoint's own.")] = None,
    config: o.Config = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    salvage: o.Salvage = False,
    allow_config_mismatch: o.AllowMismatch = False,
    json: o.Json = False,
) -> None:
    """Run a checkpoint's shards on the CPU, to measure or to write text.

    Exit status: 0 if it ran, 1 if float16 overflows, 2 for bad input.
    """
    result = examine("run", locals(), shows_progress=True)
    show(printing.as_json(result) if json else str(result))
    raise typer.Exit(0 if result else 1)


def inspect(
    path_or_id: Annotated[str, o.argument("PATH_OR_ID", "A Hugging Face model or a PopXL checkpoint.")],
    values: Annotated[bool, o.flag("--values", "Also read every value, to check a run's health.")] = False,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    jobs: o.Jobs = None,
    json: o.Json = False,
) -> None:
    """Say what a model or checkpoint is, from its headers.

    With --values, the exit status is 1 if a value is not finite, or the optimizer's state is not sound.
    """
    result = examine("inspect", locals())
    show(printing.as_json(result) if json else str(result))
    raise typer.Exit(1 if result.faults else 0)


def diff(
    a: Annotated[str, o.argument("A", "A Hugging Face model or a PopXL checkpoint.")],
    b: Annotated[str, o.argument("B", "Another, in any form.")],
    tolerance: Annotated[
        Optional[float], o.option("X", "Count a tensor as equal if its relative change is at most X.")
    ] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    jobs: o.Jobs = None,
    json: o.Json = False,
) -> None:
    """Say whether two models are the same, and what has changed.

    Exit status: 0 if they are equal in the narrower dtype, 1 if not, 2 for bad input.
    """
    result = examine("diff", locals())
    show(printing.as_json(result) if json else str(result))
    raise typer.Exit(0 if result.equal else 1)


def finetune(
    recipe: Annotated[str, o.argument("RECIPE", "A YAML file, its name in --recipes, or a name with -f=NAME.")],
    overrides: Annotated[Optional[List[str]], o.argument("KEY=VALUE", "Such as optimizer.lr=1e-4.")] = None,
    recipes: Annotated[str, o.option("FOLDER", "Where recipes are found by name. Default: here.")] = ".",
    no_sync: o.NoSync = False,
) -> None:
    """Fine-tune with PyTorch, and write epoch folders.

    Needs the extra `train`.
    """
    with messages():
        from gptmap.training import get_finetuner, prepare_finetune_configs

        settings = prepare_finetune_configs(recipe, overrides or (), recipes)
        if no_sync:
            settings.trainer.sync = False
        folders = get_finetuner(settings, _print_epochs).train()
    announce(f"Wrote {folders[-1]}")


def _print_epochs(metrics: Mapping[str, float]) -> None:
    if "validation_loss" in metrics:
        announce("  ".join(f"{name.replace('_', ' ')} {value:.5g}" for name, value in metrics.items()))
