"""Narrowing a file to the part that holds the model: by a usual wrapper, or by the user's prefix."""

from __future__ import annotations

from typing import Mapping, Sequence

from gptmap.errors import GptmapError, warn
from gptmap.huggingface.headers import Contents, Entry, Saved, entries_of, is_tensor
from gptmap.huggingface.naming import WRAPPERS, cleaned, peeled
from gptmap.report import listed
from gptmap.spelling import option


class PrefixError(GptmapError):
    """Nothing lies under the prefix that the user chose."""


def wrapper_scope(contents: Contents) -> str:
    """The usual keys that lead to the weights. They win over other entries, such as an average of the weights."""
    scope, wrapped = "", _wrapped_in(contents.saved)
    while wrapped:
        if len(wrapped) > 1:
            keys = " and ".join(wrapped)
            raise GptmapError(f"{contents.where} holds weights under both {keys}. Choose with {option('prefix')}.")
        key, inner = wrapped.popitem()
        scope, wrapped = f"{scope}{key}.", _wrapped_in(inner)
    return scope


def _wrapped_in(saved: Saved) -> dict[str, Saved]:
    values = {key: saved.get(key) for key in WRAPPERS}
    return {key: value for key, value in values.items() if isinstance(value, Mapping) and _is_state_dict(value)}


def _is_state_dict(saved: Saved) -> bool:
    """As against a dict of settings."""
    return not saved or any(is_tensor(entry.value) or entry.key.endswith("weight") for entry in entries_of(saved))


def under_prefix(entries: Sequence[Entry], prefix: str, where: str) -> list[Entry]:
    if not isinstance(prefix, str):
        raise GptmapError(f"{option('prefix')} takes one name as text, such as 'student'.")
    start = cleaned(prefix.rstrip(".") + ".")
    kept, dropped = [], []
    for entry in entries:
        if any(name.startswith(start) for name in peeled(entry.path)):
            kept.append(entry)
        elif is_tensor(entry.value):
            dropped.append(entry)
    others = listed(dict.fromkeys(map(_first_name, dropped)))
    if not kept:
        raise PrefixError(f"{option('prefix', prefix)} matches nothing in {where}, whose tensors lie under {others}.")
    if dropped:
        warn(f"{option('prefix', prefix)} drops {len(dropped)} tensors of {where}, under {others}.")
    return kept


def _first_name(entry: Entry) -> str:
    """After the usual wrappers."""
    return peeled(entry.path)[-1].partition(".")[0]
