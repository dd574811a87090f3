"""Into a live session."""

from __future__ import annotations

from typing import cast

from gptmap.errors import os_errors
from gptmap.huggingface.source import Choice, Reading, open_source
from gptmap.ipu.session import Session, SessionVariables
from gptmap.kinds import (
    ConfigLike,
    Globs,
    Graph,
    PadRows,
    PathLike,
    TorchLike,
)
from gptmap.tensors.sampling import DEFAULT_SEED
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import PopxlLike, is_popxl, open_popxl
from gptmap.workflows.session_loading import SessionLoader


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
    graph: Graph | None = None,
    pad_rows: PadRows | None = None,
    seed: int = DEFAULT_SEED,
    requantize: bool = False,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    from_graph: Graph | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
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
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        optimizer: "fresh" for zero state, or a torch optimizer, its state dict, its file or a Trainer's checkpoint
            folder. A PopXL source brings its own.
        graph: Which two-dimensional graph the session runs, where its variables do not show that.
        pad_rows: Fill all padding tokens with the "mean" or with "zero". Default: the mean, in the weight that gives
            the logits.
        seed: Seeds a classifier's new tokens.
        requantize: Accept the loss of decoding 4-bit weights that do not have the session's form.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        from_graph: Which two-dimensional graph a PopXL source is for, where nothing in it shows that.
        salvage: Take a checkpoint that is stale, mixed or larger than its config, which is otherwise refused.
        allow_config_mismatch: Accept a config that only an adapted graph computes.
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
    variables = SessionVariables.of(session)
    loader = SessionLoader(variables, graph, pad_rows, seed, allow_mismatch=allow_config_mismatch)
    choice = Choice(prefix=prefix, ignore=ignore, adapter=adapter)
    if is_popxl(source):
        choice.refuse_for_popxl()
        hints = Hints(
            config=config, from_tp=from_tp, from_tp2=from_tp2, graph=from_graph, salvage=salvage, option_prefix="from_"
        )
        steps, origin = loader.from_popxl(open_popxl(cast(PopxlLike, source), hints), optimizer, requantize)
    else:
        opened = open_source(cast(TorchLike, source), Reading(config, revision, choice))
        steps, origin = loader.from_hugging_face(opened, optimizer)
    variables.write(session, steps, origin, jobs)
