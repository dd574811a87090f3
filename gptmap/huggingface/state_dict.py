"""An opened Hugging Face model, whose tensors have the names and shapes that transformers gives them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping

import numpy as np

from gptmap.classifier import (
    as_tokenizer_shows,
    with_counted_tokens,
    with_score_head,
)
from gptmap.errors import GptmapError, warn
from gptmap.formats.sharded import ShardsReader, read_shards
from gptmap.formats.stored import LazyArray, MemoryArray
from gptmap.huggingface.weight_files import Saved
from gptmap.model.config import ModelConfig
from gptmap.model.table import Layout, Role, Task
from gptmap.model.unsharded import Origin


@dataclass(frozen=True)
class HfStateDict:
    """A Hugging Face model whose headers have been read: its config, its lazy tensors and its tokenizer's files."""

    config: ModelConfig
    tensors: Mapping[str, LazyArray]  # by transformers' names, without the family's prefix
    extras: Mapping[str, str] = field(default_factory=dict)  # other tensors: their names as stored, and unprefixed
    copies: Mapping[str, tuple[LazyArray, ...]] = field(default_factory=dict)  # must equal the tensor of that name
    flipped: frozenset[str] = frozenset()  # stored transposed
    implied: frozenset[str] = frozenset()  # no parameters of their own: omitted zeros, a tied head
    adapted: frozenset[str] = frozenset()  # changed by an adapter
    head_obstacle: str = ""  # why no layout with a language-model head can hold it
    origin: Origin = field(default_factory=Origin)
    tokenizer_files: Mapping[str, Path] = field(default_factory=dict)
    read_shards: ShardsReader = read_shards  # for its optimizer, which may be in the same save
    has_optimizer: bool = False  # in its file or beside it

    def config_for(self, layout: Layout) -> ModelConfig:
        return with_counted_tokens(self.config, self.tokenizer_files) if layout.classifies else self.config


class TransposedArray(LazyArray):
    is_column_major = True

    def __init__(self, inner: LazyArray) -> None:
        super().__init__(inner.name, inner.shape[::-1], inner.dtype)
        self.inner = inner

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self.inner.block(columns, rows).T


def normalise_tensors(source: HfStateDict, saved: Saved) -> HfStateDict:
    """Undo the quirks of a saved model: transpose matrices that were stored flipped, and restore tied tensors."""
    source = _with_copies_apart(source)
    source = _in_usual_orientation(source)
    source = _with_omitted_zeros(source, saved)
    return _with_both_halves_of_tie(source)


def _with_copies_apart(source: HfStateDict) -> HfStateDict:
    tensors = dict(source.tensors)
    copies: dict[str, tuple[LazyArray, ...]] = {}
    for name, original in source.config.model_type.conventions.copies.items():
        if name in tensors and original in tensors:
            copies[original] = (*copies.get(original, ()), tensors.pop(name))
        elif name in tensors:
            tensors[original] = tensors.pop(name)
    return replace(source, tensors=tensors, copies=copies)


def _in_usual_orientation(source: HfStateDict) -> HfStateDict:
    names = source.config.model_type.conventions.flipped(source.tensors, source.config)
    turned = {name: TransposedArray(source.tensors[name]) for name in names}
    return replace(source, tensors={**source.tensors, **turned}, flipped=frozenset(names))


def _with_omitted_zeros(source: HfStateDict, saved: Saved) -> HfStateDict:
    config = source.config
    model_type = source.config.model_type
    omitted = [name for name in model_type.conventions.omitted(saved, config) if name not in source.tensors]
    shapes = model_type.table.hf_shapes(config.default_layout, config.sizes) if omitted else {}
    return _implying(source, {name: zeros(name, shapes[name]) for name in omitted})


def _with_both_halves_of_tie(source: HfStateDict) -> HfStateDict:
    config = source.config
    tensors = source.tensors
    model_type = source.config.model_type
    conventions = model_type.conventions
    embedding = model_type.embedding_name
    head = model_type.conventions.head
    if head in tensors and embedding not in tensors and conventions.embedding_is_head(config):
        return replace(source, tensors={**tensors, embedding: tensors[head]})
    needs_head = head not in tensors and not model_type.head_is_tied
    if needs_head and embedding in tensors and conventions.head_is_embedding(config, tensors):
        return _implying(source, {head: tensors[embedding]})
    return source


def _implying(source: HfStateDict, implied: Mapping[str, LazyArray]) -> HfStateDict:
    return replace(source, tensors={**source.tensors, **implied}, implied=source.implied.union(implied))


def zeros(name: str, shape: tuple[int, ...]) -> LazyArray:
    return MemoryArray(name, np.broadcast_to(np.float32(0), shape))


def sized_by_tensors(source: HfStateDict) -> HfStateDict:
    """Correct the config's vocabulary size and number of classes to match the tensors."""
    config = source.config
    model_type = source.config.model_type
    vocab = _vocabulary(source)
    score = model_type.table.hf_name(Role.SCORE)
    if score and score in source.tensors:
        config = with_score_head(config, _height(source, score) or 1, vocab, source.tokenizer_files)
    if vocab != config.vocab_size and model_type.embedding_name not in source.adapted:
        warn(f"The config says vocab_size = {config.vocab_size}, but the embedding has {vocab} rows. Using {vocab}.")
    return replace(source, config=as_tokenizer_shows(config.updated(vocab_size=vocab), source.tokenizer_files))


def _height(source: HfStateDict, name: str) -> int | None:
    """Return a tensor's number of rows, or None if it is absent or is not a matrix."""
    shape = source.tensors[name].shape if name in source.tensors else ()
    return shape[0] if len(shape) == 2 and all(shape) else None


def _vocabulary(source: HfStateDict) -> int:
    model_type = source.config.model_type
    tokens = _height(source, model_type.embedding_name)
    logits = _height(source, model_type.conventions.head)
    if tokens and logits and tokens != logits:
        raise GptmapError(
            f"The embedding has {tokens} rows and the head has {logits}.\n"
            "Resize both with resize_token_embeddings(), and save the model again."
        )
    return tokens or source.config.vocab_size


def own_layout(source: HfStateDict) -> Layout:
    """Return the layout that matches the model's weights: a classifier, a language model, or one without a head."""
    model_type = source.config.model_type
    if source.config.classes:
        return model_type.layout_for(Task.CLASSIFICATION)
    has_head = any(name in source.tensors and name not in source.implied for name in model_type.head_names)
    return model_type.layout_for(Task.GENERATION if has_head else Task.BARE)


def fullest_layout(source: HfStateDict) -> Layout:
    """Return the layout that keeps all of the model's weights, including a head that is tied to the embedding."""
    layout = own_layout(source)
    default = source.config.default_layout
    model_type = source.config.model_type
    has_tied_head = model_type.head_is_tied or model_type.conventions.head in source.implied
    is_language_model = layout.task is Task.BARE and default.predicts_tokens and not source.head_obstacle
    return default if is_language_model and has_tied_head else layout
