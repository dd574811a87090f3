"""Picking one model's tensors out of a saved file, whatever prefixes and wrappers a training run gave their names."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from typing import Iterable, Mapping, NamedTuple, Sequence

from gptmap import limits
from gptmap.errors import GptmapError, listed, option, warn
from gptmap.formats.inert_pickle import Placeholder
from gptmap.formats.stored import LazyArray, as_stored
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.huggingface.weight_files import FileContents, Saved, SavedEntry, entries_of, is_tensor, whole_object
from gptmap.kinds import Globs
from gptmap.layer_names import LAYER_NUMBER
from gptmap.model.config import ModelConfig, ModelType

WRAPPERS = ("model", "state_dict", "model_state_dict", "module")
# What torch.compile, FSDP and activation checkpointing put into the names of the modules that they wrap.
INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
LEADING_WRAPPER = re.compile(rf"({'|'.join(WRAPPERS)})\.")

QUANTIZED = re.compile(r"\.(qweight|qzeros|g_idx|SCB|absmax|quant_map|quant_state)\b")


def without_inner_wrappers(name: str) -> str:
    """Remove the parts that torch.compile, FSDP and activation checkpointing add to a tensor's name."""
    return INNER_WRAPPERS.sub("", name)


def without_wrappers(name: str) -> list[str]:
    """Return a tensor's name with zero, one or more leading prefixes such as `module.` removed."""
    names = [without_inner_wrappers(name)]
    while match := LEADING_WRAPPER.match(names[-1]):
        names.append(names[-1][match.end() :])
    return names


def common_prefix(names: Sequence[str]) -> str:
    """Return the dotted prefix that all the names share.

    >>> common_prefix(["run.student.body", "run.student_ema.body"])
    'run.'
    """
    parts_in_step = zip(*(name.split(".")[:-1] for name in names))
    shared = takewhile(lambda parts: len(set(parts)) == 1, parts_in_step)
    return "".join(f"{parts[0]}." for parts in shared)


def shorter_names(name: str, prefix: str) -> list[str]:
    """Return a name, and each shorter name that results from removing one more part of the prefix from it.

    >>> shorter_names("run.student.head.weight", "run.student.body.")
    ['run.student.head.weight', 'student.head.weight', 'head.weight']
    """
    shared_parts = common_prefix([name, prefix]).count(".")
    return [name.split(".", count)[-1] for count in range(shared_parts + 1)]


class SplitName(NamedTuple):
    prefix: str  # whatever stands before the family's own name
    name: str


class TensorNames:
    """Recognises the names that one family's tensors can have, under any prefix and in any layer."""

    def __init__(self, model_type: ModelType) -> None:
        conventions = model_type.conventions
        weights = (name for weight in model_type.table.sample_weights for name in weight.hf)
        templates = [LAYER_NUMBER.sub(r"\1{n}.", name) for name in weights]
        templates += [conventions.head, *conventions.aliases, *conventions.copies, *conventions.buffers]
        self._known = re.compile(rf"(?<![^.])({_any_of(templates)})\Z")
        self._buffers = re.compile(_any_of(conventions.buffers))
        self._aliases = conventions.aliases
        self._meaningless = {*WRAPPERS, *conventions.prefix.split(".")}

    def split(self, name: str) -> SplitName | None:
        """Split a tensor's name into a prefix and the name that transformers uses. Return None if it is unknown."""
        name = without_inner_wrappers(name)
        match = self._known.search(name)
        return SplitName(name[: match.start()], self._aliases.get(match[1], match[1])) if match else None

    def owner(self, prefix: str) -> tuple[str, ...]:
        """Return the parts of a tensor's prefix that identify its model, such as `student` in `module.student.`."""
        return tuple(part for part in prefix.split(".") if part and part not in self._meaningless)

    def distinguishing_part(self, prefix: str) -> str:
        """Return what the user should pass as `prefix` to select one of several models in a file."""
        parts = prefix.split(".")
        while parts and not self.owner(parts[-1]):
            parts.pop()
        return ".".join(parts)

    def is_buffer(self, name: str) -> bool:
        return bool(self._buffers.fullmatch(name))


@lru_cache(maxsize=None)
def names_of(model_type: ModelType) -> TensorNames:
    return TensorNames(model_type)


def _any_of(templates: Iterable[str]) -> str:
    return "|".join(re.escape(template).replace(r"\{n\}", "[0-9]{1,18}") for template in dict.fromkeys(templates))


def _as_tuple(globs: object) -> tuple[str, ...]:
    given = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    if not all(isinstance(glob, str) for glob in given):
        raise GptmapError(f"{option('ignore')} takes globs as text, such as 'v_head.*'.")
    return given


class IgnoreGlobs:
    """The user's `ignore` patterns, with a record of which ones have matched a tensor."""

    def __init__(self, globs: Globs | None) -> None:
        self.globs = _as_tuple(globs or ())
        self._unused = list(self.globs)

    def matches(self, *spellings: str) -> bool:
        matching = [glob for glob in self.globs if any(fnmatchcase(name, glob) for name in spellings)]
        self._unused = [glob for glob in self._unused if glob not in matching]
        return bool(matching)

    def warn_of_unused(self) -> None:
        for glob in self._unused:
            warn(f"{option('ignore', glob)} matches no tensor.")


class PrefixError(GptmapError):
    """No tensor's name starts with the prefix that the user chose."""


def wrapper_scope(contents: FileContents) -> str:
    """Return the keys, such as `state_dict.`, under which a saved dict keeps the model's weights.

    Anything under other keys, such as a moving average of the weights, is ignored.
    """
    scope = ""
    wrapped = _wrapped_in(contents.saved)
    while wrapped:
        if len(wrapped) > 1:
            keys = " and ".join(wrapped)
            raise GptmapError(f"{contents.where} holds weights under both {keys}. Choose with {option('prefix')}.")
        key, inner = wrapped.popitem()
        scope = f"{scope}{key}."
        wrapped = _wrapped_in(inner)
    return scope


def _wrapped_in(saved: Saved) -> dict[str, Saved]:
    values = {key: saved.get(key) for key in WRAPPERS}
    return {key: value for key, value in values.items() if isinstance(value, Mapping) and _is_state_dict(value)}


def _is_state_dict(saved: Saved) -> bool:
    """Whether the dict holds tensors, and not settings."""
    return not saved or any(is_tensor(entry.value) or entry.key.endswith("weight") for entry in entries_of(saved))


def under_prefix(entries: Sequence[SavedEntry], prefix: str, where: str) -> list[SavedEntry]:
    if not isinstance(prefix, str):
        raise GptmapError(f"{option('prefix')} takes one name as text, such as 'student'.")
    start = without_inner_wrappers(prefix.rstrip(".") + ".")
    kept = []
    dropped = []
    for entry in entries:
        if any(name.startswith(start) for name in without_wrappers(entry.path)):
            kept.append(entry)
        elif is_tensor(entry.value):
            dropped.append(entry)
    others = listed(dict.fromkeys(map(_first_name, dropped)))
    if not kept:
        raise PrefixError(f"{option('prefix', prefix)} matches nothing in {where}, whose tensors are under {others}.")
    if dropped:
        warn(f"{option('prefix', prefix)} drops {len(dropped)} tensors of {where}, under {others}.")
    return kept


def _first_name(entry: SavedEntry) -> str:
    """Return the first part of a saved tensor's name, after skipping wrappers such as `module` and `state_dict`."""
    return without_wrappers(entry.path)[-1].partition(".")[0]


def _check_is_plain(stored_name: str) -> None:
    """Refuse a tensor that belongs to an unmerged adapter, or to quantised weights."""
    if "lora_" in stored_name:
        raise GptmapError(
            f"{stored_name} belongs to an unmerged LoRA adapter. Merge it first, with PEFT's merge_and_unload(), "
            f"or save the adapter alone and pass it as {option('adapter')}."
        )
    if QUANTIZED.search(stored_name):
        raise GptmapError(f"{stored_name} belongs to GPTQ or bitsandbytes weights. Dequantise them first.")


class _ModelTensors(NamedTuple):
    names: dict[str, str]  # from the path of each of its entries to the family's name
    container: str  # the keys that lead to the innermost dict that holds them all
    prefix: str  # what all of their paths have before the family's names


def select(contents: FileContents, config: ModelConfig, prefix: str | None, ignoring: IgnoreGlobs) -> HfStateDict:
    """Pick one model's tensors out of a saved file, and give them transformers' names. Buffers are dropped."""
    names = names_of(config.model_type)
    scope = "" if prefix else wrapper_scope(contents)
    entries = _entries_in(contents, scope)
    if prefix:
        entries = under_prefix(entries, prefix, contents.where)
    # Globs are tried twice: now, so that they can drop a whole model, and again once the model's prefix is known.
    entries = [entry for entry in entries if not ignoring.matches(entry.key, entry.path, *without_wrappers(entry.path))]
    model = _find_model(entries, names, contents.where)
    if not prefix and not scope:  # tensors outside the model's dict belong to the training script
        entries = [entry for entry in entries if entry.container.startswith(model.container)]

    tensors: dict[str, LazyArray] = {}
    extras = {}
    for entry in entries:
        own_name = model.names.get(entry.path)
        spellings = shorter_names(without_inner_wrappers(entry.path), model.prefix)
        if ignoring.matches(*spellings, own_name or entry.path):
            continue
        stored_name = shorter_names(entry.path, model.container or scope)[-1]
        if own_name and not names.is_buffer(own_name):
            tensor = _as_tensor(stored_name, entry.value, contents.where)
            if own_name in tensors:
                raise GptmapError(f"{tensors[own_name].name} and {tensor.name} are both {own_name}. Keep one of them.")
            tensors[own_name] = tensor
        elif not own_name and is_tensor(entry.value):
            _check_is_plain(stored_name)
            extras[stored_name] = spellings[-1]
    return HfStateDict(config, tensors, extras, origin=contents.origin)


def _entries_in(contents: FileContents, scope: str) -> list[SavedEntry]:
    entries = list(entries_of(contents.saved))
    limits.enforce(f"The number of tensors in {contents.where}", len(entries), limits.VARIABLES)
    return [entry for entry in entries if entry.container.startswith(scope) and not entry.is_optimizer_state]


def _find_model(entries: Sequence[SavedEntry], names: TensorNames, where: str) -> _ModelTensors:
    """Find the tensors in a file that belong to the model, by their names. Refuse a file with several models."""
    known = [(entry, split) for entry in entries if (split := names.split(entry.path))]
    prefixes = {names.owner(split.prefix): split.prefix for _, split in known if LAYER_NUMBER.match(split.name)}
    if len(prefixes) > 1:
        raise _several_models(list(prefixes.values()), names, where)
    if not prefixes:
        _refuse_whole_object(entries, where)
    owner = next(iter(prefixes), ())
    own = [(entry, split) for entry, split in known if names.owner(split.prefix) == owner]
    return _ModelTensors(
        names={entry.path: split.name for entry, split in own},
        container=common_prefix([entry.container for entry, _ in own]),
        prefix=common_prefix([split.prefix for _, split in own]),
    )


def _several_models(prefixes: Sequence[str], names: TensorNames, where: str) -> GptmapError:
    all_prefixes = listed((prefix or "no prefix" for prefix in prefixes), most=12)
    example = max(map(names.distinguishing_part, prefixes), key=lambda part: (bool(part), part.count(".")))
    return GptmapError(
        f"{where} holds several models, under {all_prefixes}\n"
        f"Choose one, as with {option('prefix', example)}, or drop the others with {option('ignore')}."
    )


def _refuse_whole_object(entries: Sequence[SavedEntry], where: str) -> None:
    """Refuse a file in which the model was pickled as a whole object, and not saved as a state dict."""
    objects = {entry.key: entry.value for entry in entries if isinstance(entry.value, Placeholder)}
    for key, value in objects.items():
        if key in WRAPPERS or len(entries) == 1:
            raise whole_object(where, value)


def _as_tensor(name: str, value: object, where: str) -> LazyArray:
    tensor = as_stored(name, value)
    if tensor is None:
        raise GptmapError(
            f"{name} in {where} is no dense tensor, but a {getattr(value, 'name', value)}, and gptmap never runs a "
            "checkpoint's code.\nGather or dequantise the weights, and save them as plain tensors."
        )
    return tensor
