"""Proving a checkpoint or a session against its source."""

from __future__ import annotations

from gptmap.errors import GptmapError, os_errors
from gptmap.extras import require
from gptmap.huggingface.hub import waiting_once
from gptmap.huggingface.source import Choice, Reading
from gptmap.kinds import ConfigLike, Globs, Graph, PathLike, TorchLike
from gptmap.verification.result import Verification
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import PopxlLike, is_popxl


@os_errors()
@waiting_once()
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
    salvage: bool = False,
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
        salvage: Pass a checkpoint that is stale, mixed or larger than its config, which otherwise fails.
        allow_config_mismatch: Accept a config that only an adapted graph computes, and check that graph.

    Returns:
        What was found. It is false if the checkpoint fails.

    Raises:
        MismatchError: The tensors or the variables are not those that the config describes.
        GptmapError: The two cannot be compared, or torch or a transformers that has the model is not installed.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.verify(start, model).passed
    True
    """
    require("verify", "torch", "transformers")
    if is_popxl(source):
        raise GptmapError("The source is in a PopXL layout. Give the checkpoint first, then the Hugging Face model.")
    hints = Hints(
        app_config=app_config, preset=preset, from_tp=from_tp, from_tp2=from_tp2, graph=graph, salvage=salvage
    )
    reading = Reading(config, revision, Choice(prefix=prefix, ignore=ignore, adapter=adapter))
    from gptmap.workflows.proving import Trial, verified  # which imports torch

    return verified(checkpoint, hints, source, reading, Trial(text, optimizer, allow_config_mismatch))
