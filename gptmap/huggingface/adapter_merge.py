"""Putting a LoRA adapter's tensors onto a source's, as PEFT's `merge_and_unload` does."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Mapping

from gptmap.formats.stored import FLOATS, Stored
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.adapter_reader import Adapter
from gptmap.huggingface.companions import preferring
from gptmap.huggingface.headers import NotFetched
from gptmap.huggingface.naming import Ignoring, cleaned, names_of
from gptmap.huggingface.regularising import Source
from gptmap.model.conventions import HeadTie
from gptmap.model.layout import Task
from gptmap.model.rows import Role
from gptmap.report import Report, in_first_layer
from gptmap.spelling import option
from gptmap.tensors.low_rank import LowRankSum, ScaledSum
from gptmap.tensors.matrix import Leaf, same_values

KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:"
    r"(?P<part>lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?"
    r"|(?P<holder>base_layer\.|modules_to_save\.|original_module\.)?(?P<kind>weight|bias))"
)
LINEAR_PAIR, EMBEDDING_PAIR = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
BIAS, MAGNITUDE = "lora_B.bias", "lora_magnitude_vector"


@dataclass
class _Parts:
    """An adapter's tensors, by the name of the base's tensor that they change."""

    replacements: dict[str, Stored] = field(default_factory=dict)
    low_rank: dict[str, dict[str, Stored]] = field(default_factory=lambda: defaultdict(dict))
    modules: dict[str, str] = field(default_factory=dict)  # as the adapter names them


def merge_adapter(source: Source, adapter: Adapter, ignoring: Ignoring) -> Source:
    report, architecture = Report(), source.config.architecture
    parts = _sort_parts(source, adapter, ignoring, report)
    tensors = {**source.tensors, **parts.replacements}
    for name, own in parts.low_rank.items():
        if name in tensors:
            tensors.update(_merged(name, own, tensors, source, adapter, parts.modules[name], report))
        elif not (name == architecture.conventions.head and architecture.head_is_tied):
            report.unknown += [tensor.name for tensor in own.values()]
    advice = f"To drop tensors that are no part of the model, pass {option('ignore')}." if report.unknown else ""
    report.raise_any(f"The adapter {adapter.where} does not fit this {architecture.title}.", advice)

    changed = {*parts.replacements, *parts.low_rank}
    merged = replace(
        source,
        tensors=tensors,
        copies={name: copies for name, copies in source.copies.items() if name not in changed},
        implied=source.implied - changed,
        adapted=frozenset(name for name, tensor in tensors.items() if tensor is not source.tensors.get(name)),
        origin=source.origin.including(*adapter.files),
        companions=preferring(adapter.companions, source.companions),
        torch_files=source.torch_files + adapter.contents.torch_files,
    )
    if architecture.table.hf_name(Role.SCORE) in parts.replacements:
        return _as_classifier(merged)
    return _with_tie_settled(merged, source, parts, adapter.where)


def _sort_parts(source: Source, adapter: Adapter, ignoring: Ignoring, report: Report) -> _Parts:
    names, parts = names_of(source.config.architecture), _Parts()
    originals = source.config.architecture.conventions.copies
    for key, value in adapter.contents.saved.items():
        name, tensor = cleaned(str(key)), as_stored(str(key), value)
        match = KEY.fullmatch(name)
        found = names.split(f"{match['module']}.{match['kind'] or 'weight'}") if match else None
        if ignoring.matches(name, name.replace("base_model.model.", "", 1)):
            continue
        if not match or not found or names.owner(found[0]) or tensor is None:
            report.unknown.append(str(key))
        elif tensor.dtype not in FLOATS:
            report.malformed.append(f"{key} is {tensor.dtype}, expected floats")
        elif match["holder"] != "original_module.":
            target = originals.get(found[1], found[1])
            place, slot = (parts.low_rank[target], match["part"]) if match["part"] else (parts.replacements, target)
            if slot in place and not _are_equal(place[slot], tensor):
                report.causes.append(f"{place[slot].name} and {key} both change {target}, and differ.")
            place[slot], parts.modules[target] = tensor, match["module"]
    if not (parts.replacements or parts.low_rank or report.unknown or report.malformed):
        report.causes.append("It is empty: none of its tensors changes the model.")
    return parts


def _merged(
    name: str,
    own: Mapping[str, Stored],
    tensors: Mapping[str, Stored],
    source: Source,
    adapter: Adapter,
    module: str,
    report: Report,
) -> dict[str, Stored]:
    """The weight of this name with its pair added, and its bias if the adapter has one."""
    base, bias_name = tensors[name], name[: -len("weight")] + "bias"
    samples = source.config.architecture.table.sample_weights()
    param = next((weight.param for weight in samples if in_first_layer(name) in weight.hf), None)
    is_out_in = param is None or param.form.transposed  # a head that the graph ties has no row
    is_embedding = param is not None and param.role in (Role.WORD_EMBEDDING, Role.LOOKUP)
    rank, scale = adapter.rank_and_scale(module)
    outputs, inputs = base.flat_shape if is_out_in else base.flat_shape[::-1]
    down, up = EMBEDDING_PAIR if is_embedding else LINEAR_PAIR
    expected: dict[str, tuple[float, ...]] = {down: (rank, inputs), up: (outputs, rank)}
    if adapter.settings.get("use_dora"):
        expected[MAGNITUDE] = (outputs,)
    if BIAS in own and bias_name in tensors:
        expected[BIAS] = tensors[bias_name].shape

    report.missing += [f"{module}.{part}" for part in expected if part not in own]
    for part, tensor in own.items():
        if part in expected and len(base.shape) == 2:
            report.compare(tensor.name, tensor.shape, expected[part])
        else:
            report.unknown.append(tensor.name)
    if not set(own).issuperset(expected):
        return {}
    merged: dict[str, Stored] = {name: LowRankSum(base, own[down], own[up], scale, is_out_in, own.get(MAGNITUDE))}
    if BIAS in expected:
        merged[bias_name] = ScaledSum(tensors[bias_name], own[BIAS], scale)
    return merged


def _as_classifier(source: Source) -> Source:
    architecture = source.config.architecture
    config = source.config.updated(architectures=[architecture.layout_for(Task.CLASSIFICATION).hf_class])
    if len(config.labels or ()) == 1:  # some language models' configs have one, which means nothing
        config = config.with_labels([])
    tensors = {name: tensor for name, tensor in source.tensors.items() if name != architecture.conventions.head}
    return replace(source, config=config, tensors=tensors)


def _with_tie_settled(merged: Source, base: Source, parts: _Parts, where: str) -> Source:
    architecture = base.config.architecture
    embedding, head = architecture.embedding_name, architecture.conventions.head
    pair = {embedding, head}
    was_tied = base.config.is_tied or head in base.implied
    if not was_tied or embedding not in merged.tensors or not pair & {*parts.replacements, *parts.low_rank}:
        return merged
    if pair & set(parts.low_rank):
        obstacle = (
            f"The adapter {where} has LoRA on half of a tied pair, the embedding and the head. PEFT would merge it "
            "into both, which is not the model that was trained."
        )
        return _headless(merged, obstacle)
    new_head = merged.tensors.get(head, base.tensors[embedding])
    if _are_equal(merged.tensors[embedding], new_head):
        return merged
    if architecture.conventions.tie is HeadTie.IN_GRAPH:
        obstacle = f"The adapter {where} unties the head from the embedding, but the IPU's head is tied to it."
        return _headless(merged, obstacle)
    return replace(merged, config=merged.config.updated(tie_word_embeddings=False), implied=merged.implied - {head})


def _headless(source: Source, obstacle: str) -> Source:
    head = source.config.architecture.conventions.head
    tensors = {name: tensor for name, tensor in source.tensors.items() if name != head}
    return replace(source, tensors=tensors, implied=source.implied - {head}, head_obstacle=obstacle)


def _are_equal(first: Stored, second: Stored) -> bool:
    if isinstance(first, NotFetched) or isinstance(second, NotFetched):
        return first.shape == second.shape
    return same_values(Leaf(first), Leaf(second))
