"""The `init` function, which writes a checkpoint of random weights."""

from __future__ import annotations

from gptmap.bridge.overwrite import output_of
from gptmap.bridge.preparation import FRESH, initial_model, is_fresh
from gptmap.errors import GptmapError, option
from gptmap.execution.output import Output
from gptmap.huggingface.configs import read_named_model_or_config
from gptmap.ipu.app_config import read_preset
from gptmap.ipu.checkpoint import plan_checkpoint
from gptmap.ipu.target import Target, check_scripts_load
from gptmap.kinds import ConfigLike, Dtype, GraphName, PadRows, PathLike, checked_arguments, options_of
from gptmap.model.mismatches import check_arithmetic
from gptmap.progress import Progress
from gptmap.results.conversion import Conversion
from gptmap.tensors.computed import DEFAULT_SEED, check_seed


def init(
    preset_or_config: ConfigLike,
    out: PathLike,
    *,
    tp: int | None = None,
    tp2: int | None = None,
    attention_tp: int | None = None,
    dp: int | None = None,
    layout: str | None = None,
    graph: GraphName | None = None,
    dtype: Dtype | None = None,
    sequence_length: int | None = None,
    pad_rows: PadRows | None = None,
    seed: int = DEFAULT_SEED,
    classes: int | None = None,
    memmap: bool = False,
    app_config: PathLike | None = None,
    preset: str | None = None,
    optimizer: str | None = None,
    patched_script: bool = False,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | bool | None = None,
) -> Conversion:
    """Write a freshly initialised PopXL checkpoint.

    Args:
        preset_or_config: The name of one of `gptmap.presets.PRESETS`, or a config: a path, a Hub id, a dict or a
            transformers config.
        out: The folder to create.
        tp: The tensor-parallel degree: how many IPUs share each layer. It must divide the heads.
        tp2: The second degree of a two-dimensional layout, which splits the hidden size.
        attention_tp: A smaller degree for attention alone, for Llama and GPT-NeoX. Default: `tp`.
        dp: The run's data-parallel degree. With `tp2`, it changes the shapes of some of Adam's moments.
        layout: The name of the layout to write, such as those that `plan` shows. Default: the one for the model's
            class.
        graph: Which two-dimensional graph to write for. "stock" folds the QKV bias. Default: "stock".
        dtype: The weights' dtype. Default: "float16".
        sequence_length: The session's sequence length. You must give it for a model with a sliding window, or for BLOOM
            with `memmap`. Default: 2048.
        pad_rows: Fill all padding with the "mean" row or with "zero". Default: the mean row in the head or a tied
            embedding, and zero elsewhere.
        seed: The same seed gives the same model at every degree.
        classes: The number of classes of a new score head. Default: the config's, or 3.
        memmap: Write a memory-mapped folder, which a two-dimensional application reads in place.
        app_config: The application's YAML file. Its preset supplies the options that are not given.
        preset: The name of that preset.
        optimizer: "fresh" adds Adam's state, all zero.
        patched_script: Allow optimizer state for GPT-2, whose script you have changed to put Adam's variables into
            `session.state`.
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
        GptmapError: The input or an option is wrong, or the output could not be written. Any earlier output is then as
            it was.

    >>> import gptmap
    >>> gptmap.inspect(gptmap.init("demo_model", "start", tp=2).path).layers
    2
    """
    arguments = checked_arguments(locals(), Output, Target, own="preset_or_config app_config preset optimizer")
    output = output_of(arguments)
    with output.planning():
        check_seed(seed)
        if optimizer is not None and not is_fresh(optimizer):
            raise GptmapError(f"A new model's optimizer state can only be {option('optimizer', FRESH)}.")
        target = options_of(Target, arguments, app_preset=read_preset(app_config, preset), allow_overflow=True)
        description = read_named_model_or_config(preset_or_config)
        chosen_layout = target.choose_layout(description.config, description.config.default_layout)
        check_arithmetic(description.config.mismatches(chosen_layout), allow_config_mismatch)
        model = initial_model(description, chosen_layout, seed)
        if optimizer:
            model = model.with_fresh_adam()
        check_scripts_load(model, target, f"without {option('optimizer')}")
        plan = plan_checkpoint(model, chosen_layout, target.with_preset(model.config, chosen_layout))
    return output.write(plan)
