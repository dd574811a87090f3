"""The `to_ipu` function, which converts a Hugging Face model to a PopXL checkpoint."""

from __future__ import annotations

from gptmap.bridge.overwrite import output_of
from gptmap.bridge.preparation import model_for_ipu
from gptmap.bridge.runs import at_step
from gptmap.errors import GptmapError, command, option
from gptmap.execution.output import Output
from gptmap.huggingface.key_check import check_no_head_is_lost
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.tokenizer import warn_of_larger_tokenizer, warn_of_tokenizer_code
from gptmap.ipu.app_config import read_preset
from gptmap.ipu.checkpoint import is_popxl, plan_checkpoint
from gptmap.ipu.target import Target, check_scripts_load
from gptmap.kinds import (
    ConfigLike,
    Dtype,
    Globs,
    GraphName,
    PadRows,
    PathLike,
    StepChoice,
    TokenizerLike,
    TorchLike,
    checked_arguments,
    options_of,
)
from gptmap.model.mismatches import check_arithmetic
from gptmap.progress import Progress
from gptmap.results.conversion import Conversion


def to_ipu(
    source: TorchLike,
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
    memmap: bool = False,
    app_config: PathLike | None = None,
    preset: str | None = None,
    optimizer: TorchLike | None = None,
    step: StepChoice | None = None,
    tokenizer: TokenizerLike | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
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
    """Convert a Hugging Face model to a checkpoint that a PopXL session loads.

    Args:
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`.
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
        seed: The seed for a classifier's new tokens and a new score head. Default: 42.
        classes: The number of classes of a new score head. Default: the config's, or 3.
        quantize_group: Quantise GPT-J to 4 bits, with one scale for each group of this many weights. 0 turns
            quantisation off.
        quantize_dim: Whether those groups lie along a matrix's outputs (-1, the default) or its inputs (0).
        memmap: Write a memory-mapped folder, which a two-dimensional application reads in place.
        app_config: The application's YAML file. Its preset supplies the options that are not given.
        preset: The name of that preset.
        optimizer: Add Adam's state: "fresh" for zeros, or a torch optimizer, its state dict, its file or a Trainer's
            checkpoint folder.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        tokenizer: The tokenizer to use in place of the model's own: a live one, a path or a Hub id.
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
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
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong, or the output could not be written. Any earlier output is then as
            it was.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.inspect(gptmap.to_ipu(model, "for-four-ipus", tp=4).path).tp
    4
    """
    arguments = checked_arguments(
        locals(), Output, Target, SourceOptions, own="source app_config preset optimizer step"
    )
    output = output_of(arguments)
    with output.planning():
        target = options_of(Target, arguments, app_preset=read_preset(app_config, preset))
        source, optimizer = at_step(step, source, optimizer)
        if is_popxl(source):
            raise GptmapError(f"The source is in a PopXL layout already. Use {command('reshard')} to change its form.")
        state_dict = open_source(source, options_of(SourceOptions, arguments, headers_only=dry_run))
        chosen_layout = target.choose_layout(state_dict.config, state_dict.config.default_layout)
        check_arithmetic(state_dict.config.mismatches(chosen_layout), allow_config_mismatch)
        model = model_for_ipu(state_dict, chosen_layout, optimizer)
        if layout is None:
            check_no_head_is_lost(state_dict, chosen_layout)
        warn_of_tokenizer_code(model.tokenizer_files)
        if tokenizer is not None:
            warn_of_larger_tokenizer(model)
        check_scripts_load(model, target, f"without {option('optimizer')}")
        plan = plan_checkpoint(model, chosen_layout, target.with_preset(model.config, chosen_layout))
    return output.write(plan)
