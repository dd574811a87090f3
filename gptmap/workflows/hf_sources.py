"""A Hugging Face source as a model that is bound for the IPU."""

from __future__ import annotations

from gptmap.errors import GptmapError
from gptmap.huggingface.assembling import assembled_model
from gptmap.huggingface.optimizer_reader import with_optimizer
from gptmap.huggingface.regularising import Source
from gptmap.ipu.feasibility import check_trains
from gptmap.kinds import TorchLike
from gptmap.model.arithmetic import check_arithmetic
from gptmap.model.layout import Layout
from gptmap.model.logical import Model
from gptmap.spelling import option

FRESH = "fresh"


def is_fresh(optimizer: object) -> bool:
    return isinstance(optimizer, str) and optimizer == FRESH


def model_for_ipu(source: Source, layout: Layout, optimizer: TorchLike | None, allow_mismatch: bool) -> Model:
    check_arithmetic(source.config.departures(layout), allow_mismatch)
    model = assembled_model(source, layout)
    if optimizer is None:
        return model
    check_trains(source.config.architecture)
    if is_fresh(optimizer):
        return model.with_fresh_adam()
    check_not_adapted(source)
    return with_optimizer(model, source, optimizer)


def check_not_adapted(source: Source) -> None:
    if source.adapted:
        raise GptmapError(
            "An adapter's optimizer has state for the adapter's own matrices, and none for the merged weights.\n"
            f"Leave out {option('optimizer')}, or pass {option('optimizer', FRESH)}."
        )
