"""Opening a model in any form: a Hugging Face source, a PopXL checkpoint or a live session."""

from __future__ import annotations

from typing import Union, cast

from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, PopxlSource, open_popxl
from gptmap.classifier import without_score_bias
from gptmap.huggingface.assembly import assemble_model
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict, fullest_layout
from gptmap.ipu.checkpoint import is_popxl
from gptmap.kinds import Arguments, TorchLike, options_of
from gptmap.model.mismatches import check_possible
from gptmap.model.unsharded import Model

Opened = Union[HfStateDict, PopxlSource]


def open_model(model: object, source_options: SourceOptions, checkpoint_options: CheckpointOptions) -> Opened:
    """Open a Hugging Face model or a PopXL checkpoint, and refuse the options that are for the other kind."""
    if is_popxl(model):
        source_options.refuse_for_popxl()
        return open_popxl(cast(PopxlLike, model), checkpoint_options)
    checkpoint_options.refuse_for_hugging_face()
    return open_source(cast(TorchLike, model), source_options)


def open_with(model: object, arguments: Arguments, headers_only: bool = False) -> Opened:
    """Open a model in any form, with options such as `config` and `revision` taken from `arguments`."""
    source_options = options_of(SourceOptions, arguments, headers_only=headers_only)
    return open_model(model, source_options, options_of(CheckpointOptions, arguments))


def as_hugging_face_model(opened: Opened) -> Model:
    """Return the whole, unsharded weights of a model or a checkpoint, ready for export to transformers."""
    if isinstance(opened, PopxlSource):
        opened.check_possible()
        return without_score_bias(opened.read()[0], "float32")
    layout = fullest_layout(opened)
    check_possible(opened.config.mismatches(layout))
    return assemble_model(opened, layout)
