"""From a Hugging Face source to the logical model."""

from __future__ import annotations

from functools import partial
from typing import Mapping

from gptmap.errors import GptmapError, warn
from gptmap.formats.stored import Stored
from gptmap.huggingface.headers import are_equal
from gptmap.huggingface.key_check import check_keys, convert_the_body
from gptmap.huggingface.regularising import Source
from gptmap.model.conventions import HeadTie
from gptmap.model.dims import Sizes
from gptmap.model.layout import Layout, Task
from gptmap.model.logical import Model
from gptmap.model.rows import Role
from gptmap.model.table import Weight
from gptmap.spelling import option
from gptmap.tensors.matrix import Leaf, Matrix


def assembled_model(source: Source, layout: Layout) -> Model:
    """The weights that the layout needs, but for a score head that is still to be made."""
    check_keys(source, layout)
    config, tensors, sizes = source.config_for(layout), source.tensors, source.config.sizes
    if layout.classifies and config.default_layout.classifies and not config.classes:
        warn("The config is a classifier's, but the weights have no score head. The new one is untrained.")
    table = config.architecture.table.weights(layout, sizes["layers"])
    present = [weight for weight in table if weight.hf and weight.hf[0] in tensors]
    return Model(
        config,
        layout,
        weights={weight.key: assemble(weight, tensors, sizes) for weight in present},
        names={weight.key: " + ".join(tensors[name].name for name in weight.hf) for weight in present},
        origin=source.origin,
        companions=source.companions,
        checks=(partial(check_ties, source, layout),),
    )


def assemble(weight: Weight, tensors: Mapping[str, Stored], sizes: Sizes) -> Matrix:
    return weight.param.form.assemble([Leaf(tensors[name]) for name in weight.hf], sizes)


def check_no_head_is_lost(source: Source, layout: Layout) -> None:
    """For a layout that only the config's class has chosen. A head that is the embedding again is no loss."""
    architecture, tensors = source.config.architecture, source.tensors
    if layout.predicts_tokens:
        return
    for name in sorted(architecture.head_names - {architecture.table.hf_name(Role.SCORE)}):
        if name in tensors and not are_equal(tensors[name], tensors[architecture.embedding_name]):
            with_head = architecture.layout_for(Task.GENERATION).name
            raise GptmapError(
                f"The config names {layout.hf_class}, and yet the weights have a head of their own, "
                f"{tensors[name].name}.\nKeep it with {option('layout', with_head)}, "
                f"or drop it with {option('layout', layout.name)}."
            )


def check_ties(source: Source, layout: Layout) -> None:
    """Where a file has one tensor under two names, they must be equal."""
    for name, copies in source.copies.items():
        for copy in copies:
            if not are_equal(copy, source.tensors[name]):
                raise GptmapError(f"{copy.name} differs from {source.tensors[name].name}, but both name one tensor.")
    if layout.predicts_tokens:
        _check_tied_head(source)


def _check_tied_head(source: Source) -> None:
    architecture = source.config.architecture
    tie, head = architecture.conventions.tie, source.tensors.get(architecture.conventions.head)
    must_be_equal = tie is HeadTie.IN_GRAPH or (tie is HeadTie.WHILE_EQUAL and source.config.is_tied)
    embedding = source.tensors[architecture.embedding_name]
    if head is None or not must_be_equal or are_equal(head, embedding):
        return
    if tie is HeadTie.IN_GRAPH:
        raise GptmapError(
            f"{head.name} differs from {embedding.name}, but the IPU's head is tied to the embedding.\n"
            f"Tie them and fine-tune. {convert_the_body(source)}"
        )
    raise GptmapError(
        f"{head.name} differs from {embedding.name}, but the config says that they are tied.\n"
        "If the model has a head of its own, set tie_word_embeddings to false."
    )
