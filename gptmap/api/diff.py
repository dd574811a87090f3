"""Whether two models are the same."""

from __future__ import annotations

import math

from gptmap.errors import GptmapError, os_errors
from gptmap.huggingface.hub import waiting_once
from gptmap.huggingface.source import Choice, Reading
from gptmap.ipu.session import Session
from gptmap.kinds import (
    ConfigLike,
    Globs,
    Graph,
    PathLike,
    TorchLike,
)
from gptmap.spelling import option
from gptmap.workflows.comparing import Difference
from gptmap.workflows.diff_sides import compared
from gptmap.workflows.identifying import Hints


@os_errors()
@waiting_once()
def diff(
    a: TorchLike | Session,
    b: TorchLike | Session,
    *,
    tolerance: float | None = None,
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
) -> Difference:
    """Compare the weights of two models, whatever form each has.

    Each pair of tensors is cast to the narrower of its two dtypes. Shards and padding do not count. A side without a
    config takes `config` or `app_config`, or else the other side's.

    Args:
        a: A Hugging Face model in any form that `to_ipu` takes, a PopXL checkpoint's folder, or a live session.
        b: The same. Changes are relative to `a`.
        tolerance: Count a tensor as equal if its relative change is at most this.
        config: The config of a side that has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit, for a side that is on the Hub. Of two such sides, it is `b`'s.
        prefix: Take the model under this name, in each Hugging Face side that has one.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge into the Hugging Face side. Of two such sides, it is `b`'s.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of its preset. It may be left out if only one fits the shapes.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show that.
        jobs: How many threads to use. Default: one for each core, up to 16.

    Returns:
        The relative change of each tensor. It is true if the models are equal.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong, or the two are of different families.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.diff(start, model).equal
    True
    >>> gptmap.diff(start, gptmap.init("demo_model", "other", tp=1, seed=7).path).equal
    False
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise GptmapError(f"{option('tolerance', tolerance)} must be a number, and cannot be negative.")
    hints = Hints(config=config, app_config=app_config, preset=preset, from_tp=from_tp, from_tp2=from_tp2, graph=graph)
    reading = Reading(revision=revision, choice=Choice(prefix=prefix, ignore=ignore, adapter=adapter))
    return compared(a, b, hints, reading, tolerance, jobs)
