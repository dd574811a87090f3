"""Picking one model's tensors out of all that a file holds, under the family's own names."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Sequence

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.inert_pickle import Placeholder
from gptmap.formats.stored import Stored
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.headers import Contents, Entry, entries_of, is_tensor, whole_object
from gptmap.huggingface.naming import WRAPPERS, Ignoring, Names, cleaned, common_prefix, peeled, shortenings
from gptmap.huggingface.scoping import under_prefix, wrapper_scope
from gptmap.report import LAYER_NUMBER, listed
from gptmap.spelling import option

QUANTIZED = re.compile(r"\.(qweight|qzeros|g_idx|SCB|absmax|quant_map|quant_state)\b")


@dataclass
class Selected:
    tensors: dict[str, Stored] = field(default_factory=dict)  # by the family's names, without its buffers
    extras: dict[str, str] = field(default_factory=dict)  # the others' names as stored, and without the prefix

    def add_weight(self, name: str, tensor: Stored) -> None:
        if name in self.tensors:
            raise GptmapError(f"{self.tensors[name].name} and {tensor.name} are both {name}. Keep one of them.")
        self.tensors[name] = tensor

    def add_extra(self, stored_name: str, short_name: str) -> None:
        if "lora_" in stored_name:
            raise GptmapError(
                f"{stored_name} belongs to an unmerged LoRA adapter. Merge it first, with PEFT's merge_and_unload(), "
                f"or save the adapter alone and pass it as {option('adapter')}."
            )
        if QUANTIZED.search(stored_name):
            raise GptmapError(f"{stored_name} belongs to GPTQ or bitsandbytes weights. Dequantise them first.")
        self.extras[stored_name] = short_name


@dataclass(frozen=True)
class _FoundModel:
    names: dict[str, str]  # from the path of each of its entries to the family's name
    container: str  # the keys that lead to the innermost dict that holds them all
    prefix: str  # what all of their paths have before the family's names


def select(contents: Contents, names: Names, prefix: str | None, ignoring: Ignoring) -> Selected:
    scope = "" if prefix else wrapper_scope(contents)
    entries = _entries_in(contents, scope)
    if prefix:
        entries = under_prefix(entries, prefix, contents.where)
    # Globs are tried twice: now, so that they can drop a whole model, and again once the model's prefix is known.
    entries = [entry for entry in entries if not ignoring.matches(entry.key, entry.path, *peeled(entry.path))]
    model = _find_model(entries, names, contents.where)
    if not prefix and not scope:  # what lies beside an unusual wrapper is the training script's
        entries = [entry for entry in entries if entry.container.startswith(model.container)]

    selected = Selected()
    for entry in entries:
        own_name, spellings = model.names.get(entry.path), shortenings(cleaned(entry.path), model.prefix)
        if ignoring.matches(*spellings, own_name or entry.path):
            continue
        stored_name = shortenings(entry.path, model.container or scope)[-1]
        if own_name and not names.is_buffer(own_name):
            selected.add_weight(own_name, _as_tensor(stored_name, entry.value, contents.where))
        elif not own_name and is_tensor(entry.value):
            selected.add_extra(stored_name, spellings[-1])
    return selected


def _entries_in(contents: Contents, scope: str) -> list[Entry]:
    entries = list(entries_of(contents.saved))
    limits.enforce(f"The number of tensors in {contents.where}", len(entries), limits.VARIABLES)
    return [entry for entry in entries if entry.container.startswith(scope) and not entry.is_optimizer_state]


def _find_model(entries: Sequence[Entry], names: Names, where: str) -> _FoundModel:
    """The entries that have the family's names under one prefix. Only a prefix with layers counts as a model's."""
    known = [(entry, split) for entry in entries if (split := names.split(entry.path))]
    prefixes = {names.owner(split.prefix): split.prefix for _, split in known if LAYER_NUMBER.match(split.name)}
    if len(prefixes) > 1:
        raise _several_models(list(prefixes.values()), names, where)
    if not prefixes:
        _refuse_whole_object(entries, where)
    owner = next(iter(prefixes), ())
    own = [(entry, split) for entry, split in known if names.owner(split.prefix) == owner]
    return _FoundModel(
        names={entry.path: split.name for entry, split in own},
        container=common_prefix([entry.container for entry, _ in own]),
        prefix=common_prefix([split.prefix for _, split in own]),
    )


def _several_models(prefixes: Sequence[str], names: Names, where: str) -> GptmapError:
    all_prefixes = listed((prefix or "no prefix" for prefix in prefixes), most=12)
    example = max(map(names.telling_part, prefixes), key=lambda part: (bool(part), part.count(".")))
    return GptmapError(
        f"{where} holds several models, under {all_prefixes}\n"
        f"Choose one, as with {option('prefix', example)}, or drop the others with {option('ignore')}."
    )


def _refuse_whole_object(entries: Sequence[Entry], where: str) -> None:
    """In a file that has no layers of a model, an object under a usual key is the model. So is a lone one."""
    objects = {entry.key: entry.value for entry in entries if isinstance(entry.value, Placeholder)}
    for key, value in objects.items():
        if key in WRAPPERS or len(entries) == 1:
            raise whole_object(where, value)


def _as_tensor(name: str, value: object, where: str) -> Stored:
    tensor = as_stored(name, value)
    if tensor is None:
        raise GptmapError(
            f"{name} in {where} is no dense tensor, but a {getattr(value, 'name', value)}, and gptmap never runs a "
            "checkpoint's code.\nGather or dequantise the weights, and save them as plain tensors."
        )
    return tensor
