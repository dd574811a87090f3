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
    architecture, tensors = config.architecture, dict(selected.tensors)
    conventions, embedding = architecture.conventions, architecture.embedding_name
    copies: dict[str, tuple[Stored, ...]] = {}
    for name, original in conventions.copies.items():
        if name in tensors and original in tensors:
            copies[original] = (*copies.get(original, ()), tensors.pop(name))
        elif name in tensors:
            tensors[original] = tensors.pop(name)
    flipped = frozenset(conventions.flipped(tensors, config))
    tensors.update({name: Flipped(tensors[name]) for name in flipped})

    implied: dict[str, Stored] = {}
    shapes = architecture.table.hf_shapes(config.default_layout, config.sizes)
    for name in set(conventions.omitted(saved, config)) - set(tensors):
        implied[name] = MemoryArray(name, np.zeros(shapes[name], np.float32))
    has_head, has_embedding = conventions.head in tensors, embedding in tensors
    lacks_own_head = not has_head and not architecture.head_is_tied
    if has_head and not has_embedding and conventions.embedding_is_head(config):
        tensors[embedding] = tensors[conventions.head]
    elif has_embedding and lacks_own_head and conventions.head_is_embedding(config, tensors):
        implied[conventions.head] = tensors[embedding]
    return Source(config, {**tensors, **implied}, selected.extras, copies, flipped, frozenset(implied))


def sized_by_tensors(source: Source, expects_new_size: bool = False) -> Source:
    """The tensors know the vocabulary and the classes better than the config does."""
    config, architecture = source.config, source.config.architecture
    rows = {name: t.shape[0] for name, t in source.tensors.items() if len(t.shape) == 2 and all(t.shape)}
    embedding, head, score = architecture.embedding_name, architecture.conventions.head, _score_name(source)
    vocab = rows.get(embedding, config.vocab_size)
    if embedding in rows and rows.get(head, vocab) != vocab:
        raise GptmapError(
            f"The embedding has {vocab} rows and the head has {rows[head]}.\n"
            "Resize both with resize_token_embeddings(), and save the model again."
        )
    if score:
        config = replace(config, classes=rows.get(score, 1))
        warn_of_odd_labels(config)
        if "pad_token_id" not in config.other and config.with_new_tokens().vocab_size == vocab:
            config = config.with_new_tokens()  # the config is the base model's
        if "pad_token_id" not in config.other and "pad_token_id" in special_ids(source.companions):
            config = config.updated(pad_token_id=special_ids(source.companions)["pad_token_id"])
    if vocab != config.vocab_size and not expects_new_size:
        warn(f"The config says vocab_size = {config.vocab_size}, but the embedding has {vocab} rows. Using {vocab}.")
    return replace(source, config=config.updated(vocab_size=vocab))


def _score_name(source: Source) -> str | None:
    name = source.config.architecture.table.hf_name(Role.SCORE)
    return name if name in source.tensors else None


def warn_of_odd_labels(config: ModelConfig) -> None:
    labels = config.labels
    if labels is None or len(labels) not in (0, config.classes):
        warn(f"id2label does not name the classes 0 to {config.classes - 1}, so exports call them LABEL_0 and so on.")
