"""The `load_into` function, which fills a live session with a model."""

from __future__ import annotations

from typing import cast

from gptmap import limits
from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, input_options, open_popxl, remember_model
from gptmap.bridge.runs import at_step
from gptmap.bridge.session_loader import SessionLoader
from gptmap.errors import GptmapError, option, os_errors
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.ipu.checkpoint import is_popxl
from gptmap.ipu.session import Session, SessionVariables, adaptation_of, known_length
from gptmap.kinds import (
    ConfigLike,
    Globs,
    GraphName,
    PadRows,
    PathLike,
    StepChoice,
    TorchLike,
    checked_arguments,
    options_of,
)
from gptmap.model.mismatches import check_cache
from gptmap.tensors.computed import DEFAULT_SEED


@os_errors()
def load_into(
    session: Session,
    source: TorchLike | Session,
    *,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    optimizer: TorchLike | None = None,
    step: StepChoice | None = None,
    graph: GraphName | None = None,
    sequence_length: int | None = None,
    pad_rows: PadRows | None = None,
    seed: int = DEFAULT_SEED,
    requantize: bool = False,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    from_graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
    allow_overflow: bool = False,
    jobs: int | None = None,
) -> None:
    """Write a model into a session, in the session's own layout, degrees and dtype.

    Names, shapes and values are checked first. The session is then fetched, and written once, with one variable in
    memory at a time. It keeps its score head unless the source has one, and its optimizer state unless one is given.

    Args:
        session: A `TaskSession` or a `HostSession`.
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`. It
            may also be a PopXL checkpoint or session of any degree.
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        optimizer: "fresh" for zero state, or a torch optimizer, its state dict, its file or a Trainer's checkpoint
            folder. A PopXL source brings its own.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        graph: Whether a two-dimensional session runs the "stock" or the "corrected" graph, if gptmap cannot tell.
        sequence_length: The session's sequence length. A model with a sliding window needs it.
        pad_rows: Fill all padding with the "mean" row or with "zero". Default: the mean row in the head or a tied
            embedding, and zero elsewhere.
        seed: The seed for a classifier's new tokens.
        requantize: Decode 4-bit weights that the session stores differently, although that loses precision.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        from_graph: Whether a two-dimensional input is for the "stock" or the "corrected" graph, if gptmap cannot tell.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.
        allow_overflow: Do not check that the activations fit float16.
        jobs: How many threads to use. Default: one for each core, up to 16.

    Raises:
        MismatchError: The source's tensors or the session's variables are not those that the config describes.
        GptmapError: The input or an option is wrong. The session is then as it was, unless the message says that the
            source's files changed while it was written.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> session = gptmap.HostSession("demo_model", tp=4)
    >>> gptmap.load_into(session, start)
    >>> gptmap.diff(start, session).equal
    True
    """
    arguments = checked_arguments(
        locals(),
        SessionLoader,
        SourceOptions,
        CheckpointOptions,
        own="session source optimizer step requantize from_graph jobs",
    )
    source, optimizer = at_step(step, source, optimizer)
    variables = SessionVariables.of(session)
    has_cache = variables.form.model_type.application.has_cache
    check_cache(has_cache and has_cache(session), variables.form.dtype)
    length = _session_length(session, sequence_length)
    loader = options_of(
        SessionLoader, arguments, variables=variables, sequence_length=length, adaptation=adaptation_of(session)
    )
    source_options = options_of(SourceOptions, arguments)
    if is_popxl(source):
        source_options.refuse_for_popxl()
        checkpoint = open_popxl(cast(PopxlLike, source), input_options(arguments))
        steps, model, probe = loader.from_popxl(checkpoint, optimizer, requantize)
    else:
        steps, model, probe = loader.from_hugging_face(open_source(cast(TorchLike, source), source_options), optimizer)
    variables.write(session, steps, probe, model.origin, jobs)
    remember_model(session, model)


def _session_length(session: Session, given: int | None) -> int | None:
    known = known_length(session)
    if given is None:
        return known
    length = limits.check_size(option("sequence_length"), given, limits.DIMENSION)
    if known not in (None, length):
        raise GptmapError(f"The session has {known} positions, which contradicts {option('sequence_length', length)}.")
    return length
