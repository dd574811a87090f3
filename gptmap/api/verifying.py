"""Proving a checkpoint or a session against its source."""

from __future__ import annotations

import os
from typing import Any

from gptmap.api.sources import PopxlSource, is_popxl
from gptmap.api.target import summary
from gptmap.errors import GptmapError, os_errors
from gptmap.extras import require
from gptmap.huggingface.configs import FoundConfig
from gptmap.huggingface.reader import check_keys
from gptmap.huggingface.source import open_source
from gptmap.ipu.reader import check_uncorrected_bias
from gptmap.model.arithmetic import check_arithmetic, differences
from gptmap.model.table import TOKENS, Task
from gptmap.verification.proof import prove
from gptmap.verification.result import Verification
from gptmap.verification.tokens import choose_tokens


@os_errors()
def verify(
    checkpoint: Any,
    source: Any,
    *,
    text: str | os.PathLike[str] | None = None,
    config: Any = None,
    revision: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    allow_config_mismatch: bool = False,
) -> Verification:
    """Run a checkpoint's or a live session's shards through the graphs' arithmetic, beside transformers.

    A wrong value gives a result with `passed` false. Input that cannot be compared raises GptmapError.
    """
    require("verify", "torch", "transformers")
    if is_popxl(source):
        raise GptmapError("The source is in a PopXL layout. Give the checkpoint first, then the Hugging Face model.")
    opened = open_source(source, config, revision)
    model = opened.config
    check_arithmetic(model, allow_config_mismatch)
    if model.fields.get("rotary_dim", 0) is None:
        raise GptmapError("verify models the stock graph, which needs a number for rotary_dim.")
    state, _ = PopxlSource(checkpoint, FoundConfig(model), from_tp, from_tp2).open()
    has_new_tokens = state.manifest and state.manifest.config.has_new_tokens
    held, sharding = state.fit(model.with_new_tokens() if has_new_tokens else model, with_optimizer=False)
    check_uncorrected_bias(state, sharding)
    check_keys(opened, model.architecture.layout_for(Task.CLASSIFICATION) if model.classes else sharding.layout)

    notes = []
    if held.sizes.vocab > model.sizes.vocab:
        notes.append("The source lacks the new tokens PAD, SEP and CLS, so their rows are skipped.")
    if differences(model):
        notes.append(f"Both sides use the stock graph's {', '.join(differences(model))}, not the config's.")
    if sharding.layout.two_dimensional:
        notes.append("The 2D graph is modelled with its QKV bias corrected.")
    tokens = choose_tokens(opened.tokenizer or state.tokenizer, text, model.sizes.vocab, model.sizes.positions)
    # Shapes show a session's vocabulary only to within its padding, so take the least that has them.
    session_vocab = sharding.sizes.vocab - (0 if state.manifest else TOKENS.align * sharding.mesh.tp - 1)
    session_vocab = max(session_vocab, held.sizes.vocab)
    return prove(state.variables, opened.tensors, held.fields, tokens, session_vocab, summary(sharding), notes)
