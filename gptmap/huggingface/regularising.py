"""A Hugging Face model made regular: one name for each tensor, one orientation, both halves of a tie, true sizes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping

import numpy as np

from gptmap.errors import GptmapError, warn
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import MemoryArray, Stored
from gptmap.huggingface.headers import Saved
from gptmap.huggingface.selecting import Selected
from gptmap.huggingface.tokenizer import special_ids, with_counted_tokens
from gptmap.model.config import ModelConfig
from gptmap.model.layout import Layout
from gptmap.model.logical import Origin
from gptmap.model.rows import Role


@dataclass(frozen=True)
class Source:
    config: ModelConfig
    tensors: Mapping[str, Stored]  # by transformers' names, without the family's prefix
    extras: Mapping[str, str] = field(default_factory=dict)  # see Selected
    copies: Mapping[str, tuple[Stored, ...]] = field(default_factory=dict)  # which must equal the tensor of that name
    flipped: frozenset[str] = frozenset()  # stored transposed
    implied: frozenset[str] = frozenset()  # no parameters of their own: omitted zeros, a tied head
    adapted: frozenset[str] = frozenset()  # changed by an adapter
    head_obstacle: str = ""  # why no layout with a language-model head can hold it
    origin: Origin = field(default_factory=Origin)
    companions: Mapping[str, Path] = field(default_factory=dict)
    torch_files: tuple[SourceFile, ...] = ()
    has_optimizer: bool = False  # in its file or beside it
    has_headers: bool = True  # if not, its tensors are only what its config implies

    def config_for(self, layout: Layout) -> ModelConfig:
        return with_counted_tokens(self.config, self.companions) if layout.classifies else self.config


class Flipped(Stored):
    is_column_major = True

    def __init__(self, inner: Stored) -> None:
        super().__init__(inner.name, inner.shape[::-1], inner.dtype)
        self.inner = inner

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self.inner.block(columns, rows).T


def regularise(selected: Selected, config: ModelConfig, saved: Saved) -> Source:
    source = _with_copies_apart(Source(config, selected.tensors, selected.extras))
    source = _in_usual_orientation(source)
    source = _with_omitted_zeros(source, saved)
    return _with_both_halves_of_tie(source)


def _with_copies_apart(source: Source) -> Source:
    tensors = dict(source.tensors)
    copies: dict[str, tuple[Stored, ...]] = {}
    for name, original in source.config.architecture.conventions.copies.items():
        if name in tensors and original in tensors:
            copies[original] = (*copies.get(original, ()), tensors.pop(name))
        elif name in tensors:
            tensors[original] = tensors.pop(name)
    return replace(source, tensors=tensors, copies=copies)


def _in_usual_orientation(source: Source) -> Source:
    names = source.config.architecture.conventions.flipped(source.tensors, source.config)
    turned = {name: Flipped(source.tensors[name]) for name in names}
    return replace(source, tensors={**source.tensors, **turned}, flipped=frozenset(names))


def _with_omitted_zeros(source: Source, saved: Saved) -> Source:
    config, architecture = source.config, source.config.architecture
    omitted = [name for name in architecture.conventions.omitted(saved, config) if name not in source.tensors]
    shapes = architecture.table.hf_shapes(config.default_layout, config.sizes) if omitted else {}
    return _implying(source, {name: zeros(name, shapes[name]) for name in omitted})


def _with_both_halves_of_tie(source: Source) -> Source:
    config, tensors, architecture = source.config, source.tensors, source.config.architecture
    conventions, embedding, head = architecture.conventions, architecture.embedding_name, architecture.conventions.head
    if head in tensors and embedding not in tensors and conventions.embedding_is_head(config):
        return replace(source, tensors={**tensors, embedding: tensors[head]})
    needs_head = head not in tensors and not architecture.head_is_tied
    if needs_head and embedding in tensors and conventions.head_is_embedding(config, tensors):
        return _implying(source, {head: tensors[embedding]})
    return source


def _implying(source: Source, implied: Mapping[str, Stored]) -> Source:
    return replace(source, tensors={**source.tensors, **implied}, implied=source.implied.union(implied))


def zeros(name: str, shape: tuple[int, ...]) -> Stored:
    return MemoryArray(name, np.broadcast_to(np.float32(0), shape))


def sized_by_tensors(source: Source) -> Source:
    """The tensors know the vocabulary and the classes better than the config does."""
    config, architecture = source.config, source.config.architecture
    vocab, score = _vocabulary(source), architecture.table.hf_name(Role.SCORE)
    if score and score in source.tensors:
        config = replace(config, classes=_height(source, score) or 1)
        warn_of_odd_labels(config)
        config = _with_pad_token(config, vocab, source.companions)
    if vocab != config.vocab_size and architecture.embedding_name not in source.adapted:
        warn(f"The config says vocab_size = {config.vocab_size}, but the embedding has {vocab} rows. Using {vocab}.")
    return replace(source, config=config.updated(vocab_size=vocab))


def _height(source: Source, name: str) -> int | None:
    """None for what is no matrix, which the key check reports."""
    shape = source.tensors[name].shape if name in source.tensors else ()
    return shape[0] if len(shape) == 2 and all(shape) else None


def _vocabulary(source: Source) -> int:
    architecture = source.config.architecture
    tokens, logits = _height(source, architecture.embedding_name), _height(source, architecture.conventions.head)
    if tokens and logits and tokens != logits:
        raise GptmapError(
            f"The embedding has {tokens} rows and the head has {logits}.\n"
            "Resize both with resize_token_embeddings(), and save the model again."
        )
    return tokens or source.config.vocab_size


def _with_pad_token(config: ModelConfig, vocab: int, companions: Mapping[str, Path]) -> ModelConfig:
    """For a classifier whose config is still its base model's."""
    if "pad_token_id" not in config.other and config.with_new_tokens().vocab_size == vocab:
        config = config.with_new_tokens()
    if "pad_token_id" in config.other:
        return config
    tokenizers_pad = special_ids(companions).get("pad_token_id")
    return config if tokenizers_pad is None else config.updated(pad_token_id=tokenizers_pad)


def warn_of_odd_labels(config: ModelConfig) -> None:
    labels = config.labels
    if labels is None or len(labels) not in (0, config.classes):
        warn(f"id2label does not name the classes 0 to {config.classes - 1}, so exports call them LABEL_0 and so on.")
