"""Picking one model's tensors out of all that a file holds, under the family's own names."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Mapping, Sequence

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.formats.stored import Stored
from gptmap.formats.torch_reader import Placeholder
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.headers import Contents, Entry, Saved, entries_of, is_tensor, whole_object
from gptmap.huggingface.naming import WRAPPERS, Ignoring, Names, cleaned, peeled
from gptmap.report import LAYER_NUMBER, listed
from gptmap.spelling import option

OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states")
QUANTIZED = re.compile(r"\.(qweight|qzeros|g_idx|SCB|absmax|quant_map|quant_state)\b")


class PrefixError(GptmapError):
    """Nothing lies under the prefix that the user chose."""


@dataclass
class Selected:
    tensors: dict[str, Stored] = field(default_factory=dict)  # by the family's names, without its buffers
    extras: dict[str, str] = field(default_factory=dict)  # the others' names as stored, and without the prefix


def select(contents: Contents, names: Names, prefix: str | None, ignoring: Ignoring) -> Selected:
    where = contents.where
    entries = list(entries_of(contents.saved))
    limits.enforce(f"The number of tensors in {where}", len(entries), limits.VARIABLES)
    scope = None if prefix else _wrapper_scope(contents.saved, where)
    if prefix:
        entries = _under_prefix(entries, prefix, where)
    elif scope:
        entries = [entry for entry in entries if entry.container.startswith(scope)]
    entries = [entry for entry in entries if not ignoring.matches(entry.key, entry.path, *peeled(entry.path))]

    own = _one_model(entries, names, where)
    container = _common_prefix([entry.container for entry in own]) if own else scope or ""
    if not prefix and not scope:
        entries = [entry for entry in entries if entry.container.startswith(container)]
    model_prefix = _common_prefix([parts[0] for parts in (names.split(entry.path) for entry in own) if parts])
    selected, own_paths = Selected(), {entry.path for entry in own}
    for entry in entries:
        stored_name = _without(entry.path, container)
        short_name = _without_prefix(cleaned(entry.path), model_prefix)
        parts = names.split(entry.path) if entry.path in own_paths else None
        if _is_optimizer(entry) or ignoring.matches(short_name, *(parts[1:] if parts else ())):
            continue
        if parts and not names.is_buffer(parts[1]):
            _add(selected, parts[1], _as_tensor(stored_name, entry.value, where))
        elif not parts and is_tensor(entry.value):
            _refuse_if_known_stranger(stored_name)
            selected.extras[stored_name] = short_name
    return selected


def _wrapper_scope(saved: Saved, where: str) -> str:
    """The usual keys win over other entries, such as an average of the weights."""
    scope = ""
    for _ in WRAPPERS:
        inner = {key: value for key in WRAPPERS if isinstance(value := saved.get(key), Mapping)}
        inner = {key: value for key, value in inner.items() if not value or _holds_tensors(value)}
        if len(inner) > 1:
            raise GptmapError(
                f"{where} holds weights under both {' and '.join(inner)}. Choose with {option('prefix')}."
            )
        if not inner:
            break
        key, saved = inner.popitem()
        scope += f"{key}."
    return scope


def _holds_tensors(saved: Saved) -> bool:
    return any(is_tensor(entry.value) or entry.key.endswith("weight") for entry in entries_of(saved))


def _under_prefix(entries: Sequence[Entry], prefix: str, where: str) -> list[Entry]:
    start = cleaned(prefix.rstrip(".") + ".")
    kept, dropped = [], []
    for entry in entries:
        if any(name.startswith(start) for name in peeled(entry.path)):
            kept.append(entry)
        elif is_tensor(entry.value) and not _is_optimizer(entry):
            dropped.append(peeled(entry.path)[-1].partition(".")[0])
    others = listed(dict.fromkeys(dropped))
    if not kept:
        raise PrefixError(f"{option('prefix', prefix)} matches nothing in {where}, whose tensors lie under {others}.")
    if dropped:
        warn(f"{option('prefix', prefix)} drops {len(dropped)} tensors of {where}, under {others}.")
    return kept


def _one_model(entries: Sequence[Entry], names: Names, where: str) -> list[Entry]:
    """The entries that have the family's names under one prefix. Only a prefix with layers counts as a model's."""
    by_owner: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    models: dict[tuple[str, ...], str] = {}
    for entry in entries:
        parts = names.split(entry.path)
        if parts and not _is_optimizer(entry):
            by_owner[names.owner(parts[0])].append(entry)
            if LAYER_NUMBER.match(parts[1]):
                models.setdefault(names.owner(parts[0]), parts[0])
    if len(models) > 1:
        prefixes = listed((prefix or "no prefix" for prefix in models.values()), most=12)
        example = next(prefix.partition(owner[0])[0] + owner[0] for owner, prefix in models.items() if owner)
        raise GptmapError(
            f"{where} holds several models, under {prefixes}\n"
            f"Choose one, as with {option('prefix', example)}, or drop the others with {option('ignore')}."
        )
    if not models:
        for entry in entries:
            if isinstance(entry.value, Placeholder) and entry.key in WRAPPERS:
                raise whole_object(where, entry.value)
    return by_owner[next(iter(models), ())]


def _is_optimizer(entry: Entry) -> bool:
    return any(key in OPTIMIZER_KEYS for key in entry.container.split("."))


def _common_prefix(prefixes: list[str]) -> str:
    """Of whole parts."""
    parts_in_step = zip(*(prefix.split(".")[:-1] for prefix in prefixes))
    return "".join(f"{parts[0]}." for parts in takewhile(lambda parts: len(set(parts)) == 1, parts_in_step))


def _without(name: str, start: str) -> str:
    return name[len(start) :] if name.startswith(start) else name


def _without_prefix(name: str, model_prefix: str) -> str:
    """Without as much of the model's prefix as it has."""
    return _without(name, _common_prefix([name, model_prefix]))


def _as_tensor(name: str, value: object, where: str) -> Stored:
    tensor = as_stored(name, value)
    if tensor is None:
        raise GptmapError(
            f"{name} in {where} is no dense tensor, but a {getattr(value, 'name', value)}, and gptmap never runs a "
            "checkpoint's code.\nGather or dequantise the weights, and save them as plain tensors."
        )
    return tensor


def _add(selected: Selected, name: str, tensor: Stored) -> None:
    if name in selected.tensors:
        raise GptmapError(f"{selected.tensors[name].name} and {tensor.name} are both {name}. Keep one of them.")
    selected.tensors[name] = tensor


def _refuse_if_known_stranger(name: str) -> None:
    if "lora_" in name:
        raise GptmapError(
            f"{name} belongs to an unmerged LoRA adapter. Merge it first, with PEFT's merge_and_unload(), "
            f"or save the adapter alone and pass it as {option('adapter')}."
        )
    if QUANTIZED.search(name):
        raise GptmapError(f"{name} belongs to GPTQ or bitsandbytes weights. Dequantise them first.")
