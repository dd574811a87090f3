"""From one PopXL form to another."""

from __future__ import annotations

from gptmap.ipu.app_config import read_preset
from gptmap.ipu.target import Degrees, Filling, FourBit, Room, Target
from gptmap.kinds import (
    ConfigLike,
    Dtype,
    Graph,
    PadRows,
    PathLike,
)
from gptmap.running.output import Output, Planned
from gptmap.running.results import Conversion
from gptmap.running.share_writer import Progress
from gptmap.workflows.checkpoint_plans import planned_reshard
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import PopxlLike, has_manifest, open_popxl
from gptmap.workflows.replaceable import why_no_checkpoint


def reshard(
    checkpoint: PopxlLike,
    out: PathLike,
    *,
    tp: int | None = None,
    tp2: int | None = None,
    attention_tp: int | None = None,
    dp: int | None = None,
    layout: str | None = None,
    graph: Graph | None = None,
    dtype: Dtype | None = None,
    sequence_length: int | None = None,
    pad_rows: PadRows | None = None,
    seed: int | None = None,
    classes: int | None = None,
    quantize_group: int | None = None,
    quantize_dim: int | None = None,
    requantize: bool = False,
    memmap: bool = False,
    app_config: PathLike | None = None,
    preset: str | None = None,
    drop_optimizer: bool = False,
    config: ConfigLike | None = None,
    from_preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    from_graph: Graph | None = None,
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
    """Give a checkpoint another degree, layout or dtype.

    The result has the same bytes as a fresh conversion of the same weights. Optimizer state and the run's own files
    travel along. What is not given stays as the checkpoint has it, but for `memmap` and `attention_tp`.

    Args:
        checkpoint: A PopXL checkpoint's folder, or a live session.
        out: The folder to create.
        tp: The tensor-parallel degree: how many IPUs share each layer. It must divide the heads.
        tp2: The second degree, of a two-dimensional layout. It cuts the hidden size.
        attention_tp: Cut attention fewer ways than the rest, where the family's graph can. Default: `tp`.
        dp: The run's data-parallel degree, which changes the shapes of some moments on a two-dimensional mesh.
        layout: Whose variables to write: the name of one application's layout.
        graph: Which two-dimensional graph to write for. "stock" folds the QKV bias.
        dtype: Of the weights.
        sequence_length: The session's, for a family whose variables depend on it.
        pad_rows: Fill all padding tokens with the "mean" or with "zero". Default: the mean, in the weight that gives
            the logits.
        seed: Seeds a classifier's new tokens and a new score head. Default: 42.
        classes: The classes of a new score head. Default: as the config has labels, or 3.
        quantize_group: Quantise to 4 bits in groups of this size, where the family's graph can. 0 means not at all.
        quantize_dim: Group along the outputs (-1, the default) or the inputs (0).
        requantize: Accept the loss of decoding 4-bit weights, and perhaps of quantising them again.
        memmap: Write the flat, headerless folder that a two-dimensional application maps.
        app_config: The application's YAML file. Its preset supplies the options that are not given.
        preset: The name of that preset.
        drop_optimizer: Leave the optimizer state behind.
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        from_preset: In place of `config`, the preset in `app_config` that the checkpoint was saved under.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        from_graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show
            that.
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
    >>> gptmap.inspect(gptmap.reshard(start, "for-four-ipus", tp=4).path).tp
    4
    """

    def plan() -> Planned:
        # One file may describe the input, the output or both.
        describes_input = from_preset is not None or (config is None and not has_manifest(checkpoint))
        describes_output = preset is not None or not describes_input
        output_preset = read_preset(app_config, preset) if describes_output else None
        target = Target(
            Degrees(tp=tp, tp2=tp2, attention_tp=attention_tp, dp=dp),
            layout=layout,
            dtype=dtype,
            graph=graph,
            memmap=memmap,
            four_bit=FourBit(group=quantize_group, dim=quantize_dim),
            filling=Filling(pad_rows=pad_rows, seed=seed, classes=classes),
            room=Room(sequence_length=sequence_length),
            preset=output_preset,
        )
        hints = Hints(
            config=config,
            app_config=app_config if describes_input else None,
            preset=from_preset,
            from_tp=from_tp,
            from_tp2=from_tp2,
            graph=from_graph,
            salvage=salvage,
            option_prefix="from_",
        )
        source = open_popxl(checkpoint, hints)
        source.check_config(allow_config_mismatch)
        return planned_reshard(
            source,
            target,
            with_optimizer=not drop_optimizer,
            requantize=requantize,
            allow_mismatch=allow_config_mismatch,
        )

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
