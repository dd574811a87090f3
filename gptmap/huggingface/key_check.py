"""Holding a source's tensors against its family's table, with every key accounted for."""

from __future__ import annotations

from typing import Collection, Iterator

from gptmap.errors import GptmapError
from gptmap.formats.stored import FLOATS
from gptmap.huggingface.regularising import Source
from gptmap.model.layout import Layout, Task
from gptmap.model.rows import Role
from gptmap.report import Report, count_layers
from gptmap.spelling import option


def check_keys(source: Source, layout: Layout) -> None:
    if source.head_obstacle and layout.predicts_tokens:
        raise GptmapError(f"{source.head_obstacle}\n{convert_the_body(source)}")
    architecture, expected = source.config.architecture, _expected_shapes(source, layout)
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
    headline = f"The weights are not those of this {architecture.title} config in {layout.name}."
    report.raise_any(headline, _advice_on_extras(source))


def own_layout(source: Source) -> Layout:
    """The layout that has the heads that the source has tensors for."""
    architecture = source.config.architecture
    if source.config.classes:
        return architecture.layout_for(Task.CLASSIFICATION)
    has_head = any(name in source.tensors and name not in source.implied for name in architecture.head_names)
    return architecture.layout_for(Task.GENERATION if has_head else Task.BARE)


def fullest_layout(source: Source) -> Layout:
    """The same, but with a tied head too if the config calls the model a language model."""
    layout, default = own_layout(source), source.config.default_layout
    architecture = source.config.architecture
    has_tied_head = architecture.head_is_tied or architecture.conventions.head in source.implied
    is_language_model = layout.task is Task.BARE and default.predicts_tokens and not source.head_obstacle
    return default if is_language_model and has_tied_head else layout


def convert_the_body(source: Source) -> str:
    bare = source.config.architecture.layout_for(Task.BARE)
    return f"The body alone converts, with {option('layout', bare.name)}."


def _expected_shapes(source: Source, layout: Layout) -> dict[str, tuple[int, ...]]:
    config, architecture = source.config, source.config.architecture
    expected, head = architecture.table.hf_shapes(layout, config.sizes), architecture.conventions.head
    if not config.classes:  # a new score head is made later
        expected.pop(architecture.table.hf_name(Role.SCORE) or "", None)
    if layout.predicts_tokens and (head in source.tensors or config.tie_word_embeddings is False):
        expected[head] = expected[architecture.embedding_name]
    return expected


def _likely_causes(source: Source, layout: Layout, expected: Collection[str]) -> Iterator[str]:
    stated_layers, layers = source.config.sizes["layers"], count_layers(source.tensors)
    if layers and layers != stated_layers:
        yield f"The config has {stated_layers} layers and the weights have {layers}."
    score = source.config.architecture.table.hf_name(Role.SCORE)
    if score in source.tensors and score not in expected:
        yield f"The model is a classifier, and {layout.name} has no place for its score head."
    if any(0 in tensor.shape for tensor in source.tensors.values()):
        yield "Empty tensors come from a ZeRO-3 save that was not gathered: run zero_to_fp32.py."


def _missing(source: Source, expected: Collection[str]) -> list[str]:
    """Spelled as the source spells the others."""
    architecture = source.config.architecture
    is_prefixed = any(architecture.conventions.prefix in tensor.name for tensor in source.tensors.values())
    return [architecture.saved_name(name, is_prefixed) for name in expected if name not in source.tensors]


def _unexpected(source: Source, layout: Layout, expected: Collection[str]) -> list[str]:
    """A language model may lose its head to a layout that has none."""
    architecture = source.config.architecture
    droppable = () if layout.predicts_tokens else architecture.head_names - {architecture.table.hf_name(Role.SCORE)}
    return [tensor.name for name, tensor in source.tensors.items() if name not in expected and name not in droppable]


def _advice_on_extras(source: Source) -> str:
    if not source.extras:
        return ""
    name = next(iter(source.extras.values()))
    module, dot, _ = name.partition(".")
    is_own_module = any(own.startswith(module + dot) for own in source.tensors)
    is_prefix = module + dot == source.config.architecture.conventions.prefix
    glob = name if is_own_module or is_prefix or not dot else f"{module}.*"
    return f"If unknown tensors are no part of the model, drop them, as with {option('ignore', glob)}."
