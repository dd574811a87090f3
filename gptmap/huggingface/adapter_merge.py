"""Putting a LoRA adapter's tensors onto a source's, as PEFT's `merge_and_unload` does."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gptmap.formats.stored import Stored
from gptmap.huggingface.adapter_keys import BIAS, EMBEDDING_PAIR, LINEAR_PAIR, MAGNITUDE, Changes, Update, sort_changes
from gptmap.huggingface.adapter_reader import Adapter
from gptmap.huggingface.companions import preferring
from gptmap.huggingface.headers import are_equal
from gptmap.huggingface.naming import Ignoring
from gptmap.huggingface.regularising import Source
from gptmap.model.architecture import Architecture
from gptmap.model.conventions import HeadTie
from gptmap.model.layout import Task
from gptmap.model.rows import Role
from gptmap.report import Report, in_first_layer
from gptmap.spelling import option
from gptmap.tensors.low_rank import LowRankSum, ScaledSum


def merge_adapter(source: Source, adapter: Adapter, ignoring: Ignoring) -> Source:
    report, architecture = Report(), source.config.architecture
    changes = sort_changes(adapter, architecture, ignoring, report)
    merger = _Merger(architecture, adapter, {**source.tensors, **changes.replacements}, report)
    for name, update in changes.updates.items():
        merger.add(name, update)
    advice = f"To drop tensors that are no part of the model, pass {option('ignore')}." if report.unknown else ""
    report.raise_any(f"The adapter {adapter.where} does not fit this {architecture.title}.", advice)

    merged = replace(
        source,
        tensors=merger.tensors,
        copies={name: copies for name, copies in source.copies.items() if name not in changes.names},
        implied=source.implied - changes.names,
        adapted=frozenset(name for name, tensor in merger.tensors.items() if tensor is not source.tensors.get(name)),
        origin=source.origin.including(*adapter.files),
        companions=preferring(adapter.companions, source.companions),
        torch_files=source.torch_files + adapter.contents.torch_files,
    )
    if architecture.table.hf_name(Role.SCORE) in changes.replacements:
        return _as_classifier(merged)
    return _with_tie_settled(merged, source, changes, adapter.where)


@dataclass
class _Merger:
    architecture: Architecture
    adapter: Adapter
    tensors: dict[str, Stored]
    report: Report

    def add(self, name: str, update: Update) -> None:
        """Add the update to the weight of this name, and to its bias if it has one for that."""
        base, parts = self.tensors.get(name), update.parts
        if base is None and name == self.architecture.conventions.head and self.architecture.head_is_tied:
            return  # no layout that has this head is possible now
        if base is None or len(base.shape) != 2:
            self.report.unknown += [tensor.name for tensor in parts.values()]
            return
        is_embedding, is_out_in = self._kind_of(name)
        outputs, inputs = base.shape if is_out_in else base.shape[::-1]
        down, up = EMBEDDING_PAIR if is_embedding else LINEAR_PAIR
        rank, scale = self.adapter.rank(update.module), self.adapter.scale(update.module)
        bias = name.rpartition(".")[0] + ".bias"

        shapes: dict[str, tuple[float, ...]] = {down: (rank, inputs), up: (outputs, rank)}
        if self.adapter.settings.get("use_dora"):
            shapes[MAGNITUDE] = (outputs,)
        if bias in self.tensors and (BIAS in parts or self.adapter.settings.get("lora_bias")):
            shapes[BIAS] = self.tensors[bias].shape
        if not self._has_parts(update, shapes):
            return
        self.tensors[name] = LowRankSum(base, parts[down], parts[up], scale, is_out_in, parts.get(MAGNITUDE))
        if BIAS in shapes:
            self.tensors[bias] = ScaledSum(self.tensors[bias], parts[BIAS], scale)

    def _kind_of(self, name: str) -> tuple[bool, bool]:
        """Whether the weight is an embedding, and whether it is stored (out, in)."""
        for weight in self.architecture.table.sample_weights():
            if in_first_layer(name) in weight.hf:
                return weight.role in (Role.WORD_EMBEDDING, Role.LOOKUP), weight.param.form.transposed
        return False, True  # a head that the graph ties has no row

    def _has_parts(self, update: Update, shapes: dict[str, tuple[float, ...]]) -> bool:
        missing = [f"{update.module}.{part}" for part in shapes if part not in update.parts]
        self.report.missing += missing
        for part, tensor in update.parts.items():
            if part in shapes:
                self.report.compare(tensor.name, tensor.shape, shapes[part])
            else:
                self.report.unknown.append(tensor.name)
        return not missing


def _as_classifier(source: Source) -> Source:
    classifier = source.config.architecture.layout_for(Task.CLASSIFICATION)
    config = source.config.updated(architectures=[classifier.hf_class])
    if len(config.labels or ()) == 1:  # some language models' configs have one, which means nothing
        config = config.with_labels([])
    return _headless(replace(source, config=config))


def _with_tie_settled(merged: Source, base: Source, changes: Changes, where: str) -> Source:
    architecture = base.config.architecture
    embedding, head = architecture.embedding_name, architecture.conventions.head
    was_tied = embedding in base.tensors and (base.config.is_tied or head in base.implied)
    if not was_tied or changes.names.isdisjoint((embedding, head)):
        return merged
    if embedding in changes.updates or head in changes.updates:
        return _headless(
            merged,
            f"The adapter {where} has LoRA on half of a tied pair, the embedding and the head. PEFT would merge it "
            "into both, which is not the model that was trained.",
        )
    if are_equal(merged.tensors[embedding], merged.tensors.get(head, base.tensors[embedding])):
        return merged
    if architecture.conventions.tie is HeadTie.IN_GRAPH:
        obstacle = f"The adapter {where} unties the head from the embedding, but the IPU's head is tied to it."
        return _headless(merged, obstacle)
    return replace(merged, config=merged.config.updated(tie_word_embeddings=False), implied=merged.implied - {head})


def _headless(source: Source, obstacle: str = "") -> Source:
    head = source.config.architecture.conventions.head
    tensors = {name: tensor for name, tensor in source.tensors.items() if name != head}
    return replace(source, tensors=tensors, implied=source.implied - {head}, head_obstacle=obstacle)
