"""What a model or a checkpoint is."""

from __future__ import annotations

from typing import cast

from gptmap.errors import os_errors
from gptmap.huggingface.source import Choice, Reading, open_source
from gptmap.ipu.session import Session
from gptmap.kinds import (
    ConfigLike,
    Globs,
    Graph,
    PathLike,
    TorchLike,
)
from gptmap.workflows.describing import Inspection, inspect_hugging_face, inspect_popxl
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import PopxlLike, is_popxl, open_popxl


@os_errors()
def inspect(
    path_or_id: TorchLike | Session,
    *,
    values: bool = False,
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
    jobs: int | None = None,
) -> Inspection:
    """Describe a Hugging Face model, a PopXL checkpoint or a live session, and check its names and shapes.

    Args:
        path_or_id: A Hugging Face model in any form that `to_ipu` takes, a PopXL checkpoint's folder, or a live
            session.
        values: Also read every value, to check the run's health. Otherwise only headers are read, and no weights are
            fetched.
        config: The model's config, where the input has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of its preset. It may be left out if only one fits the shapes.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show that.
        jobs: How many threads to use. Default: one for each core, up to 16.

    Returns:
        The description. With `values`, its `faults` say what is wrong with the run.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> found = gptmap.inspect(start, values=True)
    >>> found.kind, found.tp, found.faults
    ('popxl', 2, ())
    """
    choice = Choice(prefix=prefix, ignore=ignore, adapter=adapter)
    hints = Hints(config=config, app_config=app_config, preset=preset, from_tp=from_tp, from_tp2=from_tp2, graph=graph)
    if is_popxl(path_or_id):
        choice.refuse_for_popxl()
        return inspect_popxl(open_popxl(cast(PopxlLike, path_or_id), hints), values, jobs)
    hints.refuse_for_hugging_face()
    reading = Reading(config, revision, choice, headers_only=not values)
    return inspect_hugging_face(open_source(cast(TorchLike, path_or_id), reading), values, jobs)
