"""Proving a checkpoint or a session against its source."""

from __future__ import annotations

from dataclasses import replace

from gptmap.errors import GptmapError, os_errors
from gptmap.extras import require
from gptmap.huggingface.configs import FoundConfig
from gptmap.huggingface.key_check import check_keys
from gptmap.huggingface.source import Choice, Reading, open_source
from gptmap.kinds import ConfigLike, Globs, Graph, PathLike, TorchLike
from gptmap.model.arithmetic import check_arithmetic
from gptmap.model.dims import TOKENS
from gptmap.model.layout import Task
from gptmap.verification.proof import prove
from gptmap.verification.result import Verification
from gptmap.verification.tokens import choose_tokens
from gptmap.workflows.popxl_sources import Hints, PopxlLike, is_popxl, open_popxl


@os_errors()
def verify(
    checkpoint: PopxlLike,
    source: TorchLike,
    *,
    text: PathLike | None = None,
    optimizer: TorchLike | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: Graph | None = None,
    allow_config_mismatch: bool = False,
) -> Verification:
    """Prove a checkpoint against its source, without an IPU.

    Every element is compared in its place, and the shards are run through the graph's arithmetic beside transformers'
    own modules.

    Args:
        checkpoint: A PopXL checkpoint's folder, or a live session.
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`.
        text: A UTF-8 file whose text is to be run. Default: a built-in passage.
        optimizer: The torch optimizer that the checkpoint's state must equal: itself, its state dict, its file or a
            Trainer's checkpoint folder.
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of its preset. It may be left out if only one fits the shapes.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show that.
        allow_config_mismatch: Accept a config that only an adapted graph computes.

    Returns:
        What was found. It is false if the checkpoint fails.

    Raises:
        MismatchError: The tensors or the variables are not those that the config describes.
        GptmapError: The two cannot be compared, or torch or transformers is not installed.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.verify(start, model).passed
    True
    """
    require("verify", "torch", "transformers")
    if is_popxl(source):
        raise GptmapError("The source is in a PopXL layout. Give the checkpoint first, then the Hugging Face model.")
    hints = Hints(app_config=app_config, preset=preset, from_tp=from_tp, from_tp2=from_tp2, graph=graph)
    # An application's config serves a source that has none, as it serves the checkpoint.
    described = FoundConfig(open_popxl(checkpoint, hints).known_config()) if app_config and not config else None
    choice = Choice(prefix=prefix, ignore=ignore, adapter=adapter)
    opened = open_source(source, Reading(config, revision, choice, fallback_config=described))
    model = opened.config
    popxl = open_popxl(checkpoint, replace(hints, config=FoundConfig(model, opened.companions)))
    state = popxl.state
    check_arithmetic(model.departures(state.found.layout), allow_config_mismatch)
    if model.fields.get("rotary_dim", 0) is None:
        raise GptmapError("verify models the stock graph, which needs a number for rotary_dim.")
    held, sharding = state.fit(popxl.known_config(), with_optimizer=False)
    check_keys(opened, model.architecture.layout_for(Task.CLASSIFICATION) if model.classes else sharding.layout)

    notes = []
    if held.vocab_size > model.vocab_size:
        notes.append("The source lacks the new tokens PAD, SEP and CLS, so their rows are skipped.")
    if model.differences():
        notes.append(f"Both sides use the stock graph's {', '.join(model.differences())}, not the config's.")
    tokens = choose_tokens(opened.companions or state.companions, text, model.vocab_size, model.sizes["positions"])
    # Shapes show a session's vocabulary only to within its padding, so take the least that has them.
    session_vocab = sharding.sizes["vocab"] - (0 if state.manifest else TOKENS.align * sharding.mesh.tp - 1)
    session_vocab = max(session_vocab, held.vocab_size)
    return prove(state.variables, opened.tensors, held.fields, tokens, session_vocab, sharding.summary(), notes)
