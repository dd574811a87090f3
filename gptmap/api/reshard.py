"""The `reshard` function, which converts one PopXL checkpoint into another."""

from __future__ import annotations

from dataclasses import replace

from gptmap.bridge.overwrite import output_of
from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, input_options, open_popxl
from gptmap.bridge.preparation import carry_training
from gptmap.bridge.runs import at_step
from gptmap.errors import GptmapError, option, warn
from gptmap.execution.output import Output
from gptmap.ipu.app_config import read_preset
from gptmap.ipu.checkpoint import has_manifest, plan_checkpoint
from gptmap.ipu.probe import with_epsilon_check
from gptmap.ipu.sharding import CORRECTED
from gptmap.ipu.split import check_requantize
from gptmap.ipu.target import Target, check_scripts_load
from gptmap.kinds import (
    ConfigLike,
    Dtype,
    GraphName,
    PadRows,
    PathLike,
    StepChoice,
    checked_arguments,
    options_of,
)
from gptmap.model.table import Layout
from gptmap.model.unsharded import Model
from gptmap.progress import Progress
from gptmap.results.conversion import Conversion


def reshard(
    checkpoint: PopxlLike,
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
    seed: int | None = None,
    classes: int | None = None,
    quantize_group: int | None = None,
    quantize_dim: int | None = None,
    requantize: bool = False,
    memmap: bool = False,
    app_config: PathLike | None = None,
    preset: str | None = None,
    drop_optimizer: bool = False,
    step: StepChoice | None = None,
    config: ConfigLike | None = None,
    from_preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    from_graph: GraphName | None = None,
    salvage: bool = False,
    patched_script: bool = False,
    allow_config_mismatch: bool = False,
    allow_overflow: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | bool | None = None,
) -> Conversion:
    """Give a checkpoint another degree, layout or dtype.

    The result has the same bytes as a fresh conversion of the same weights. Optimizer state and the run's own files are
    copied too. An option that is not given keeps the checkpoint's value, except for `memmap` and `attention_tp`.

    Args:
        checkpoint: A PopXL checkpoint's folder, or a live session.
        out: The folder to create.
        tp: The tensor-parallel degree: how many IPUs share each layer. It must divide the heads.
        tp2: The second degree of a two-dimensional layout, which splits the hidden size.
        attention_tp: A smaller degree for attention alone, for Llama and GPT-NeoX. Default: `tp`.
        dp: The run's data-parallel degree. With `tp2`, it changes the shapes of some of Adam's moments.
        layout: The name of the layout to write, such as those that `plan` shows.
        graph: Which two-dimensional graph to write for. "stock" folds the QKV bias.
        dtype: The weights' dtype.
        sequence_length: The session's sequence length, if variables, rotary tables or a sliding window depend on it.
        pad_rows: Fill all padding with the "mean" row or with "zero". Default: the mean row in the head or a tied
            embedding, and zero elsewhere.
        seed: The seed for a classifier's new tokens and a new score head. Default: 42.
        classes: The number of classes of a new score head. Default: the config's, or 3.
        quantize_group: Quantise GPT-J to 4 bits, with one scale for each group of this many weights. 0 turns
            quantisation off.
        quantize_dim: Whether those groups lie along a matrix's outputs (-1, the default) or its inputs (0).
        requantize: Allow 4-bit weights to be decoded and quantised again, which loses precision. That is done only for
            weights whose groups would change.
        memmap: Write a memory-mapped folder, which a two-dimensional application reads in place.
        app_config: The application's YAML file. Its preset supplies the options that are not given.
        preset: The name of that preset.
        drop_optimizer: Do not copy the optimizer's state.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        from_preset: In place of `config`, the preset in `app_config` that the checkpoint was saved under.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        from_graph: Whether a two-dimensional input is for the "stock" or the "corrected" graph, if gptmap cannot tell.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        patched_script: Allow optimizer state for GPT-2, whose script you have changed to put Adam's variables into
            `session.state`.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.
        allow_overflow: Do not check that the activations fit float16.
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
    >>> gptmap.inspect(gptmap.reshard(start, "for-four-ipus", tp=4).path).tp
    4
    """
    arguments = checked_arguments(
        locals(),
        Output,
        Target,
        CheckpointOptions,
        own="checkpoint requantize drop_optimizer step from_preset from_graph",
    )
    output = output_of(arguments)
    with output.planning():
        (checkpoint,) = at_step(step, checkpoint)
        # One YAML file may describe the input, the output or both.
        describes_input = from_preset is not None or (config is None and not has_manifest(checkpoint))
        describes_output = preset is not None or not describes_input
        target = options_of(Target, arguments, app_preset=read_preset(app_config, preset) if describes_output else None)
        source = open_popxl(checkpoint, input_options(arguments, app_config if describes_input else None))
        source.check_config(allow_config_mismatch)
        old = source.form
        config_as_stored = source.config_as_stored(source.known_config())

        new_layout = target.choose_layout(config_as_stored, old.layout)
        target = target.with_preset(config_as_stored, new_layout).inheriting(source, config_as_stored, new_layout)
        stock_mesh = target.mesh() if new_layout.has_two_graphs and target.graph != CORRECTED else None
        model, _ = source.read(not drop_optimizer, stock_mesh)
        model = with_epsilon_check(model, source.settings)
        _check_nothing_is_dropped_unasked(model, new_layout, target)
        model = carry_training(model, new_layout, is_quantized=bool(target.quantize_group))
        if model.adam and target.hides_weights_behind_optimizer(new_layout):
            warn("Dropping the optimizer state: the preset has no training section, so its script would load nothing.")
            model = replace(model, adam=None)
        if source.has_unasked_moments:
            way_out = f"on with {option('drop_optimizer', True)}"
            check_scripts_load(model, target, way_out)
        if old.quantization:
            check_requantize(model, target.sharding(model.config, new_layout, moments=None), requantize)
        plan = plan_checkpoint(model, new_layout, target)
    return output.write(plan)


def _check_nothing_is_dropped_unasked(model: Model, layout: Layout, target: Target) -> None:
    if target.layout or layout.task is model.layout.task:
        return
    if model.layout.classifies or (model.adam and model.adam.step and not target.app_preset):
        lost = "score head" if model.layout.classifies else "optimizer state"
        raise GptmapError(
            f"These options need {layout.name}, which is another task than {model.layout.name}, so the {lost} would "
            f"be dropped.\nIf you mean that, pass {option('layout', layout.name)}."
        )
