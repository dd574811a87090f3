"""A PopXL checkpoint from nothing."""

from __future__ import annotations

from dataclasses import replace

from gptmap.errors import GptmapError
from gptmap.huggingface.configs import preset_or_config as find_preset_or_config
from gptmap.huggingface.tokenizer import with_counted_tokens
from gptmap.ipu.target import Degrees, Filling, Room, Target
from gptmap.kinds import (
    ConfigLike,
    Dtype,
    Graph,
    PadRows,
    PathLike,
)
from gptmap.model.arithmetic import check_arithmetic
from gptmap.model.fresh_model import initial_model
from gptmap.running.output import Output, Planned
from gptmap.running.results import Conversion
from gptmap.running.share_writer import Progress
from gptmap.spelling import option
from gptmap.tensors.sampling import DEFAULT_SEED, check_seed
from gptmap.workflows.checkpoint_plans import check_scripts_load, planned_checkpoint
from gptmap.workflows.hf_sources import FRESH, is_fresh
from gptmap.workflows.replaceable import why_no_checkpoint


def init(
    preset_or_config: ConfigLike,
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
    seed: int = DEFAULT_SEED,
    classes: int | None = None,
    memmap: bool = False,
    optimizer: str | None = None,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | None = None,
) -> Conversion:
    """Write a freshly initialised PopXL checkpoint.

    Args:
        preset_or_config: The name of one of `gptmap.presets.PRESETS`, or a config: a path, a Hub id, a dict or a
            transformers config.
        out: The folder to create.
        tp: The tensor-parallel degree: how many IPUs share each layer. It must divide the heads.
        tp2: The second degree, of a two-dimensional layout. It cuts the hidden size.
        attention_tp: Cut attention fewer ways than the rest, where the family's graph can. Default: `tp`.
        dp: The run's data-parallel degree, which changes the shapes of some moments on a two-dimensional mesh.
        layout: Whose variables to write: the name of one application's layout. Default: follows the model.
        graph: Which two-dimensional graph to write for. "stock" folds the QKV bias. Default: "stock".
        dtype: Of the weights. Default: "float16".
        sequence_length: The session's, for a family whose variables depend on it. Default: 2048, but not with `memmap`.
        pad_rows: Fill all padding tokens with the "mean" or with "zero". Default: the mean, in the weight that gives
            the logits.
        seed: The same seed gives the same model at every degree.
        classes: The classes of a new score head. Default: as the config has labels, or 3.
        memmap: Write the flat, headerless folder that a two-dimensional application maps.
        optimizer: "fresh" adds Adam's state, all zero.
        allow_config_mismatch: Accept a config that only an adapted graph computes, or optimizer state that only a
            patched script loads.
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
        GptmapError: The input or an option is wrong, or the output could not be written. Any earlier output is then as
            it was.

    >>> import gptmap
    >>> gptmap.inspect(gptmap.init("demo_model", "start", tp=2).path).layers
    2
    """

    def plan() -> Planned:
        check_seed(seed)
        if optimizer is not None and not is_fresh(optimizer):
            raise GptmapError(f"A new model's optimizer state can only be {option('optimizer', FRESH)}.")
        target = Target(
            Degrees(tp=tp, tp2=tp2, attention_tp=attention_tp, dp=dp),
            layout=layout,
            dtype=dtype,
            graph=graph,
            memmap=memmap,
            filling=Filling(pad_rows=pad_rows, seed=seed, classes=classes),
            room=Room(sequence_length=sequence_length),
        )
        found = find_preset_or_config(preset_or_config)
        chosen = target.choose_layout(found.config, found.config.default_layout)
        check_arithmetic(found.config.departures(chosen), allow_config_mismatch)
        config = with_counted_tokens(found.config, found.companions) if chosen.classifies else found.config
        model = initial_model(config, chosen, seed)
        model = replace(model, companions=found.companions, origin=model.origin.including(*found.files))
        if optimizer:
            model = model.with_fresh_adam()
        check_scripts_load(model, target, allow_config_mismatch, f"without {option('optimizer')}")
        return planned_checkpoint(model, chosen, target)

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
