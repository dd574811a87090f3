"""Checking that a state dict has exactly the tensors that its config describes, and that tied ones are equal."""

from __future__ import annotations

from typing import Collection, Iterator

from gptmap.errors import GptmapError, option
from gptmap.formats.stored import FLOATS
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.huggingface.weight_files import are_equal
from gptmap.layer_names import count_layers
from gptmap.model.config import HeadTie
from gptmap.model.table import Layout, Role, Task
from gptmap.report import Report

FOREIGN_SCORE = "score.weight"  # transformers' name for a classifier's head, in a family whose table has none


def check_keys(source: HfStateDict, layout: Layout) -> None:
    """Refuse a state dict whose tensors are missing, unknown or misshapen for this layout."""
    if source.head_obstacle and layout.predicts_tokens:
        raise GptmapError(f"{source.head_obstacle}\n{convert_the_body(source)}")
    model_type = source.config.model_type
    expected = _expected_shapes(source, layout)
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


def check_body(source: HfStateDict) -> None:
    """Check the names and shapes of a model's tensors, without requiring a language-model head."""
    task = Task.CLASSIFICATION if source.config.classes else Task.BARE
    check_keys(source, source.config.model_type.layout_for(task))


def convert_the_body(source: HfStateDict) -> str:
    bare = source.config.model_type.layout_for(Task.BARE)
    return f"The body alone converts, with {option('layout', bare.name)}."


def _expected_shapes(source: HfStateDict, layout: Layout) -> dict[str, tuple[int, ...]]:
    config = source.config
    model_type = source.config.model_type
    expected = model_type.table.hf_shapes(layout, config.sizes)
    head = model_type.conventions.head
    if not config.classes:  # a new score head is made later
        expected.pop(model_type.table.hf_name(Role.SCORE) or "", None)
    if layout.predicts_tokens and (head in source.tensors or config.tie_word_embeddings is False):
        expected[head] = expected[model_type.embedding_name]
    return expected


def _likely_causes(source: HfStateDict, layout: Layout, expected: Collection[str]) -> Iterator[str]:
    stated_layers = source.config.sizes["layers"]
    layers = count_layers(source.tensors)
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
    """List the names of the tensors that the source lacks, spelled as they would be in its file."""
    model_type = source.config.model_type
    is_prefixed = any(model_type.conventions.prefix in tensor.name for tensor in source.tensors.values())
    return [model_type.saved_name(name, is_prefixed) for name in expected if name not in source.tensors]


def _unexpected(source: HfStateDict, layout: Layout, expected: Collection[str]) -> list[str]:
    """List the tensors that the layout has no place for. A language-model head may be dropped, and is not listed."""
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


def check_no_head_is_lost(source: HfStateDict, layout: Layout) -> None:
    """Refuse a conversion that would drop a trained language-model head, unless the user chose the layout."""
    model_type = source.config.model_type
    tensors = source.tensors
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
    """Refuse a model whose file has different values for two tensors that must be tied."""
    for name, copies in source.copies.items():
        for copy in copies:
            if not are_equal(copy, source.tensors[name]):
                raise GptmapError(f"{copy.name} differs from {source.tensors[name].name}, but both name one tensor.")
    if layout.predicts_tokens:
        _check_tied_head(source)


def _check_tied_head(source: HfStateDict) -> None:
    model_type = source.config.model_type
    tie = model_type.conventions.tie
    head = source.tensors.get(model_type.conventions.head)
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
