"""A Hugging Face state dict: made regular, checked against its table, and turned into the logical model and back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Collection, Iterator, Mapping

import numpy as np

from gptmap.architectures import edits_of
from gptmap.errors import GptmapError, option, warn
from gptmap.execution.steps import Step
from gptmap.formats.sharded import ShardsReader, read_shards
from gptmap.formats.sharded.shards import Shards
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import FLOATS, ArraySpec, LazyArray, MemoryArray
from gptmap.huggingface.tensor_names import SelectedTensors
from gptmap.huggingface.tokenizer import as_tokenizer_shows, special_ids, with_counted_tokens
from gptmap.huggingface.weight_files import Saved, are_equal
from gptmap.layer_names import count_layers
from gptmap.model.config import HeadTie, ModelConfig
from gptmap.model.dims import Sizes
from gptmap.model.logical import Model, Origin
from gptmap.model.table import Layout, Role, Task, Weight
from gptmap.report import Report
from gptmap.tensors.matrix import ArrayMatrix, Matrix, concat, same_values

FOREIGN_SCORE = "score.weight"  # transformers' name for a classifier's head, in a family whose table has none


@dataclass(frozen=True)
class HfStateDict:
    config: ModelConfig
    tensors: Mapping[str, LazyArray]  # by transformers' names, without the family's prefix
    extras: Mapping[str, str] = field(default_factory=dict)  # as in SelectedTensors
    copies: Mapping[str, tuple[LazyArray, ...]] = field(default_factory=dict)  # must equal the tensor of that name
    flipped: frozenset[str] = frozenset()  # stored transposed
    implied: frozenset[str] = frozenset()  # no parameters of their own: omitted zeros, a tied head
    adapted: frozenset[str] = frozenset()  # changed by an adapter
    head_obstacle: str = ""  # why no layout with a language-model head can hold it
    origin: Origin = field(default_factory=Origin)
    companions: Mapping[str, Path] = field(default_factory=dict)
    torch_files: tuple[SourceFile, ...] = ()
    shards: Shards | None = None  # if it is a sharded save
    read_shards: ShardsReader = read_shards  # for its optimizer, which may be in the same save
    has_optimizer: bool = False  # in its file or beside it
    has_headers: bool = True  # if not, its tensors are only what its config implies

    def config_for(self, layout: Layout) -> ModelConfig:
        return with_counted_tokens(self.config, self.companions) if layout.classifies else self.config


class TransposedArray(LazyArray):
    is_column_major = True

    def __init__(self, inner: LazyArray) -> None:
        super().__init__(inner.name, inner.shape[::-1], inner.dtype)
        self.inner = inner

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self.inner.block(columns, rows).T


def regularise(selected: SelectedTensors, config: ModelConfig, saved: Saved) -> HfStateDict:
    source = _with_copies_apart(HfStateDict(config, selected.tensors, selected.extras))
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
    config, model_type = source.config, source.config.model_type
    omitted = [name for name in model_type.conventions.omitted(saved, config) if name not in source.tensors]
    shapes = model_type.table.hf_shapes(config.default_layout, config.sizes) if omitted else {}
    return _implying(source, {name: zeros(name, shapes[name]) for name in omitted})


def _with_both_halves_of_tie(source: HfStateDict) -> HfStateDict:
    config, tensors, model_type = source.config, source.tensors, source.config.model_type
    conventions, embedding, head = model_type.conventions, model_type.embedding_name, model_type.conventions.head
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
    """The tensors know the vocabulary and the classes better than the config does."""
    config, model_type = source.config, source.config.model_type
    vocab, score = _vocabulary(source), model_type.table.hf_name(Role.SCORE)
    if score and score in source.tensors:
        config = replace(config, classes=_height(source, score) or 1)
        warn_of_odd_labels(config)
        config = _with_pad_token(config, vocab, source.companions)
    if vocab != config.vocab_size and model_type.embedding_name not in source.adapted:
        warn(f"The config says vocab_size = {config.vocab_size}, but the embedding has {vocab} rows. Using {vocab}.")
    return replace(source, config=as_tokenizer_shows(config.updated(vocab_size=vocab), source.companions))


def _height(source: HfStateDict, name: str) -> int | None:
    """Count a tensor's rows. Return None for what is no matrix, which the key check reports."""
    shape = source.tensors[name].shape if name in source.tensors else ()
    return shape[0] if len(shape) == 2 and all(shape) else None


def _vocabulary(source: HfStateDict) -> int:
    model_type = source.config.model_type
    tokens, logits = _height(source, model_type.embedding_name), _height(source, model_type.conventions.head)
    if tokens and logits and tokens != logits:
        raise GptmapError(
            f"The embedding has {tokens} rows and the head has {logits}.\n"
            "Resize both with resize_token_embeddings(), and save the model again."
        )
    return tokens or source.config.vocab_size


def _with_pad_token(config: ModelConfig, vocab: int, companions: Mapping[str, Path]) -> ModelConfig:
    """Find the pad token of a classifier whose config is still its base model's."""
    if "pad_token_id" not in config.other and config.with_new_tokens().vocab_size == vocab > config.vocab_size:
        config = config.updated(vocab_size=vocab, pad_token_id=config.vocab_size)
    if "pad_token_id" in config.other:
        return config
    tokenizers_pad = special_ids(companions).get("pad_token_id")
    return config if tokenizers_pad is None else config.updated(pad_token_id=tokenizers_pad)


def warn_of_odd_labels(config: ModelConfig) -> None:
    labels = config.labels
    if labels is None or len(labels) not in (0, config.classes):
        warn(f"id2label does not name the classes 0 to {config.classes - 1}, so exports call them LABEL_0 and so on.")


def check_keys(source: HfStateDict, layout: Layout) -> None:
    if source.head_obstacle and layout.predicts_tokens:
        raise GptmapError(f"{source.head_obstacle}\n{convert_the_body(source)}")
    model_type, expected = source.config.model_type, _expected_shapes(source, layout)
    report = Report(
        causes=list(_likely_causes(source, layout, expected)),
        missing=_missing(source, expected),
        unknown=[*source.extras, *_unexpected(source, layout, expected)],
    )
    present = [name for name in source.tensors if name in expected]
    for name in present:
        for stored in (source.tensors[name], *source.copies.get(name, ())):
            report.compare(stored.name, stored.shape, expected[name])
            if stored.dtype not in FLOATS:
                report.malformed.append(f"{stored.name} is {stored.dtype}, expected floats: dequantise it first")
    headline = f"The weights are not those of this {model_type.title} config in {layout.name}."
    report.raise_any(headline, _advice_on_extras(source))


def own_layout(source: HfStateDict) -> Layout:
    """Return the layout that has the heads that the source has tensors for."""
    model_type = source.config.model_type
    if source.config.classes:
        return model_type.layout_for(Task.CLASSIFICATION)
    has_head = any(name in source.tensors and name not in source.implied for name in model_type.head_names)
    return model_type.layout_for(Task.GENERATION if has_head else Task.BARE)


def fullest_layout(source: HfStateDict) -> Layout:
    """Return `own_layout`, but with a tied head too if the config calls the model a language model."""
    layout, default = own_layout(source), source.config.default_layout
    model_type = source.config.model_type
    has_tied_head = model_type.head_is_tied or model_type.conventions.head in source.implied
    is_language_model = layout.task is Task.BARE and default.predicts_tokens and not source.head_obstacle
    return default if is_language_model and has_tied_head else layout


def convert_the_body(source: HfStateDict) -> str:
    bare = source.config.model_type.layout_for(Task.BARE)
    return f"The body alone converts, with {option('layout', bare.name)}."


def _expected_shapes(source: HfStateDict, layout: Layout) -> dict[str, tuple[int, ...]]:
    config, model_type = source.config, source.config.model_type
    expected, head = model_type.table.hf_shapes(layout, config.sizes), model_type.conventions.head
    if not config.classes:  # a new score head is made later
        expected.pop(model_type.table.hf_name(Role.SCORE) or "", None)
    if layout.predicts_tokens and (head in source.tensors or config.tie_word_embeddings is False):
        expected[head] = expected[model_type.embedding_name]
    return expected


def _likely_causes(source: HfStateDict, layout: Layout, expected: Collection[str]) -> Iterator[str]:
    stated_layers, layers = source.config.sizes["layers"], count_layers(source.tensors)
    if layers and layers != stated_layers:
        yield f"The config has {stated_layers} layers and the weights have {layers}."
    score = source.config.model_type.table.hf_name(Role.SCORE)
    if score in source.tensors and score not in expected:
        yield f"The model is a classifier, and {layout.name} has no place for its score head."
    if score is None and FOREIGN_SCORE in source.extras.values():
        yield f"The model is a classifier, and no IPU graph has a {source.config.model_type.title} classifier."
    if any(0 in tensor.shape for tensor in source.tensors.values()):
        yield "Empty tensors come from a ZeRO-3 save that was not gathered: run zero_to_fp32.py."


def _missing(source: HfStateDict, expected: Collection[str]) -> list[str]:
    """List the tensors that are missing, spelled as the source spells the others."""
    model_type = source.config.model_type
    is_prefixed = any(model_type.conventions.prefix in tensor.name for tensor in source.tensors.values())
    return [model_type.saved_name(name, is_prefixed) for name in expected if name not in source.tensors]


def _unexpected(source: HfStateDict, layout: Layout, expected: Collection[str]) -> list[str]:
    """A language model may lose its head to a layout that has none."""
    model_type = source.config.model_type
    droppable = () if layout.predicts_tokens else model_type.head_names - {model_type.table.hf_name(Role.SCORE)}
    return [tensor.name for name, tensor in source.tensors.items() if name not in expected and name not in droppable]


def _advice_on_extras(source: HfStateDict) -> str:
    if not source.extras:
        return ""
    if FOREIGN_SCORE in source.extras.values():
        bare = source.config.model_type.layout_for(Task.BARE).name
        return f"The body alone converts, with {option('ignore', 'score.*')} and {option('layout', bare)}."
    name = next(iter(source.extras.values()))
    module, dot, _ = name.partition(".")
    is_own_module = any(own.startswith(module + dot) for own in source.tensors)
    is_prefix = module + dot == source.config.model_type.conventions.prefix
    glob = name if is_own_module or is_prefix or not dot else f"{module}.*"
    return f"If unknown tensors are no part of the model, drop them, as with {option('ignore', glob)}."


def assemble_model(source: HfStateDict, layout: Layout) -> Model:
    """Return the weights that the layout needs, but for a score head that is still to be made."""
    check_keys(source, layout)
    config, tensors, sizes = source.config_for(layout), source.tensors, source.config.sizes
    if layout.classifies and config.default_layout.classifies and not config.classes:
        warn("The config is a classifier's, but the weights have no score head. The new one is untrained.")
    table = config.model_type.table.weights(layout, sizes["layers"])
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


def assemble(weight: Weight, tensors: Mapping[str, LazyArray], sizes: Sizes) -> Matrix:
    return weight.param.form.assemble([ArrayMatrix(tensors[name]) for name in weight.hf], sizes)


def check_no_head_is_lost(source: HfStateDict, layout: Layout) -> None:
    """Refuse a layout that only the config's class has chosen if it drops a head that is not the embedding again."""
    model_type, tensors = source.config.model_type, source.tensors
    if layout.predicts_tokens:
        return
    for name in sorted(model_type.head_names - {model_type.table.hf_name(Role.SCORE)}):
        if name in tensors and not are_equal(tensors[name], tensors[model_type.embedding_name]):
            with_head = model_type.layout_for(Task.GENERATION).name
            raise GptmapError(
                f"The config names {model_type.hf_class(layout)}, and yet the weights have a head of their own, "
                f"{tensors[name].name}.\nKeep it with {option('layout', with_head)}, "
                f"or drop it with {option('layout', layout.name)}."
            )


def check_ties(source: HfStateDict, layout: Layout) -> None:
    """Where a file has one tensor under two names, they must be equal."""
    for name, copies in source.copies.items():
        for copy in copies:
            if not are_equal(copy, source.tensors[name]):
                raise GptmapError(f"{copy.name} differs from {source.tensors[name].name}, but both name one tensor.")
    if layout.predicts_tokens:
        _check_tied_head(source)


def _check_tied_head(source: HfStateDict) -> None:
    model_type = source.config.model_type
    tie, head = model_type.conventions.tie, source.tensors.get(model_type.conventions.head)
    must_be_equal = tie is HeadTie.IN_GRAPH or (tie is HeadTie.WHILE_EQUAL and source.config.is_tied)
    embedding = source.tensors[model_type.embedding_name]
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


def hf_tensors(model: Model, matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """Return the model's weights, or their moments, under transformers' names without the prefix."""
    tensors: dict[str, Matrix] = {}
    sizes = model.config.sizes
    for weight in model.table:
        if weight.hf:
            for name, part in zip(weight.hf, weight.param.form.disassemble(matrices[weight.key], sizes)):
                tensors[name] = concat([tensors[name], part]) if name in tensors else part
    return tensors


def tensor_steps(model: Model, matrices: Mapping[str, Matrix], dtype: str, suffix: str = "") -> dict[str, Step]:
    """Return a step for each of transformers' parameters, in their order and under the same names."""
    model_type, tensors = model.config.model_type, hf_tensors(model, matrices)
    sources = {name: model.names.get(weight.key, weight.key) for weight in model.table for name in weight.hf}
    steps = {}
    for name, shape in model_type.table.hf_shapes(model.layout, model.config.sizes).items():
        saved_name = model_type.saved_name(name, has_head=model.layout.task is not Task.BARE)
        steps[name] = Step.plain(sources[name], tensors[name], ArraySpec(saved_name + suffix, shape, dtype), "joined")
    return steps


def head_equals_embedding(model: Model) -> bool:
    """Whether the two have the same values. It reads both, up to their first difference."""
    head, embedding = model.matrix_of(Role.HEAD), model.matrix_of(Role.WORD_EMBEDDING)
    return head is not None and embedding is not None and same_values(head.T, embedding)


def may_stay_tied(model: Model) -> bool:
    """Whether the model has a head that is a copy of its embedding, unless training has changed one."""
    can_be_tied = model.config.model_type.conventions.tie is HeadTie.WHILE_EQUAL
    return can_be_tied and model.config.is_tied and model.layout.predicts_tokens


def without_score_bias(model: Model, dtype: str) -> Model:
    """Return the model as Hugging Face's class can hold it."""
    classifier = edits_of(model.config.model_type).classifier
    return classifier.without_score_bias(model, dtype) if classifier and model.layout.classifies else model


def check_body(source: HfStateDict) -> None:
    """Check the names and shapes of the tensors that every layout needs."""
    task = Task.CLASSIFICATION if source.config.classes else Task.BARE
    check_keys(source, source.config.model_type.layout_for(task))
