"""Preparing a model and its optimizer state for the IPU, from Hugging Face, a checkpoint or random weights."""

from __future__ import annotations

from dataclasses import replace

from gptmap.classifier import with_counted_tokens
from gptmap.errors import GptmapError, option, warn
from gptmap.formats.documents import read_json
from gptmap.huggingface.assembly import assemble_model
from gptmap.huggingface.configs import ModelDescription
from gptmap.huggingface.optimizer_reader import with_optimizer
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.ipu.checkpoint import SESSION_INFO
from gptmap.ipu.sharding import check_trains
from gptmap.kinds import TorchLike
from gptmap.model.config import HeadTie
from gptmap.model.dims import matrix_shape
from gptmap.model.table import Layout, Role
from gptmap.model.unsharded import Model, Origin
from gptmap.tensors.computed import RandomArray
from gptmap.tensors.matrix import ArrayMatrix, ConstantMatrix, Matrix

FRESH = "fresh"


def is_fresh(optimizer: object) -> bool:
    return isinstance(optimizer, str) and optimizer == FRESH


def model_for_ipu(source: HfStateDict, layout: Layout, optimizer: TorchLike | None) -> Model:
    """Build the unsharded model of a Hugging Face source, with fresh or saved optimizer state if that is asked for."""
    model = assemble_model(source, layout)
    if optimizer is None:
        return model
    check_trains(source.config.model_type)
    if is_fresh(optimizer):
        return model.with_fresh_adam()
    check_not_adapted(source)
    return with_optimizer(model, source, optimizer)


def check_not_adapted(source: HfStateDict) -> None:
    if source.adapted:
        raise GptmapError(
            "An adapter's optimizer has state for the adapter's own matrices, and none for the merged weights.\n"
            f"Leave out {option('optimizer')}, or pass {option('optimizer', FRESH)}."
        )


def initial_model(description: ModelDescription, layout: Layout, seed: int) -> Model:
    """Build a new model with random matrices, norm weights of one, and biases of zero. A score head is added later."""
    config = (
        with_counted_tokens(description.config, description.tokenizer_files)
        if layout.classifies
        else description.config
    )
    model = Model(config, layout, {}, origin=Origin(description.files), tokenizer_files=description.tokenizer_files)
    is_tied = config.is_tied and config.model_type.conventions.tie is HeadTie.WHILE_EQUAL
    embedding_key = next(weight.key for weight in model.table if weight.role is Role.WORD_EMBEDDING)
    weights: dict[str, Matrix] = {}
    for weight in model.table:
        shape = matrix_shape(weight.dims, config.sizes)
        if weight.role in (Role.SCORE, Role.SCORE_BIAS):
            continue
        if weight.role is Role.HEAD and is_tied:
            weights[weight.key] = weights[embedding_key].T
        elif len(weight.dims) == 2:
            weights[weight.key] = ArrayMatrix(RandomArray(weight.key, shape, seed))
        else:
            weights[weight.key] = ConstantMatrix(shape, 1 if weight.role is Role.GAIN else 0)
    return replace(model, weights=weights)


def carry_training(model: Model, layout: Layout, is_quantized: bool) -> Model:
    """Drop a model's optimizer state and training progress if training cannot continue in the new layout.

    That is so if the task changes, or if the weights are quantised.
    """
    if layout.task is model.layout.task and not is_quantized:
        return model
    files = dict(model.training_files)
    if SESSION_INFO in files and not any(read_json(files[SESSION_INFO]).values()):
        del files[SESSION_INFO]  # a new checkpoint's: there is nothing to lose
    dropped = ["the optimizer state", *files] if model.adam else list(files)
    if dropped:
        reason = "quantised weights cannot be trained" if is_quantized else f"{layout.name} is another task"
        warn(f"Dropping {', '.join(dropped)}: {reason}.")
    return replace(model, adam=None, training_files={})
