"""Sorting an adapter's tensors by the base's tensor that each one changes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gptmap.formats.stored import FLOATS, Stored
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.adapter_reader import Adapter
from gptmap.huggingface.headers import are_equal
from gptmap.huggingface.naming import Ignoring, Names, cleaned, names_of, shortenings
from gptmap.model.architecture import Architecture
from gptmap.report import Report

LINEAR_PAIR, EMBEDDING_PAIR = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
BIAS, MAGNITUDE = "lora_B.bias", "lora_magnitude_vector"
PEFT_PREFIX = re.compile(r"\Abase_model\.model\.")
HOLDERS = re.compile(r"(?<=\.)(base_layer|modules_to_save)\.")
LOW_RANK_KEY = re.compile(
    rf"(?P<module>.+)\.(?P<part>{'|'.join(map(re.escape, (*LINEAR_PAIR, *EMBEDDING_PAIR, BIAS, MAGNITUDE)))})"
    r"(?:\.weight)?"
)


@dataclass
class Update:
    """The low-rank tensors of one module."""

    module: str  # as the adapter names it
    parts: dict[str, Stored] = field(default_factory=dict)  # by their endings


@dataclass
class Changes:
    """By the name of the base's tensor."""

    replacements: dict[str, Stored] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.replacements, *self.updates}


class _Key(NamedTuple):
    target: str  # the family's name of the base's tensor
    module: str = ""
    part: str = ""  # empty if the tensor replaces the base's


def sort_changes(adapter: Adapter, architecture: Architecture, ignoring: Ignoring, report: Report) -> Changes:
    """Whatever fits nowhere goes into the report."""
    names, prefix, changes = names_of(architecture), architecture.conventions.prefix, Changes()
    for stored_name, value in adapter.contents.saved.items():
        name = str(stored_name)
        short_name = PEFT_PREFIX.sub("", cleaned(name))
        key, tensor = _parse(short_name, names), as_stored(name, value)
        if ignoring.matches(name, *shortenings(short_name, prefix)) or ".original_module." in name:
            continue
        if key is None or tensor is None:
            report.unknown.append(name)
        elif names.is_buffer(key.target):  # with `bias: all`, PEFT saves whatever has that word in its name
            continue
        elif tensor.dtype not in FLOATS:
            report.malformed.append(f"{name} is {tensor.dtype}, expected floats")
        elif key.part:
            update = changes.updates.setdefault(key.target, Update(key.module))
            _put(update.parts, key.part, tensor, report)
        else:
            _put(changes.replacements, key.target, tensor, report)
    if not (changes.names or report.unknown or report.malformed):
        report.causes.append("It is empty: none of its tensors changes the model.")
    _resolve_copies(changes, architecture, report)
    return changes


def _parse(name: str, names: Names) -> _Key | None:
    low_rank = LOW_RANK_KEY.fullmatch(name)
    split = names.split(f"{low_rank['module']}.weight" if low_rank else HOLDERS.sub("", name))
    if split is None or names.owner(split.prefix):
        return None
    return _Key(split.name, low_rank["module"], low_rank["part"]) if low_rank else _Key(split.name)


def _put(tensors: dict[str, Stored], slot: str, tensor: Stored, report: Report) -> None:
    if slot in tensors and not are_equal(tensors[slot], tensor):
        report.causes.append(f"{tensors[slot].name} and {tensor.name} stand for one tensor, and differ.")
    tensors[slot] = tensor


def _resolve_copies(changes: Changes, architecture: Architecture, report: Report) -> None:
    """Where several modules share one tensor, a change to only some of them cannot be held."""
    copies = architecture.conventions.copies
    replaced = set(changes.replacements)
    for name, original in copies.items():
        sharers = {other for other in copies if copies[other] == original}
        is_replaced_everywhere = original in replaced or sharers <= replaced
        if name in changes.updates or (name in replaced and not is_replaced_everywhere):
            report.causes.append(f"It changes {name} by itself, but that is tied to {original}, as it is on the IPU.")
        changes.updates.pop(name, None)
        if name in replaced:
            _put(changes.replacements, original, changes.replacements.pop(name), report)
