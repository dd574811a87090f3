"""PEFT's LoRA adapters: reading one, and merging it into a state dict as `merge_and_unload` does."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from gptmap.classifier import as_adapted_classifier
from gptmap.errors import GptmapError, option
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import FLOATS, LazyArray, as_stored
from gptmap.formats.tokenizer_files import preferring, tokenizer_files_in
from gptmap.huggingface.hub import Folder, Location, locate
from gptmap.huggingface.lora_modules import ModuleSettings
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.huggingface.tensor_names import IgnoreGlobs, TensorNames, names_of, shorter_names, without_inner_wrappers
from gptmap.huggingface.weight_files import (
    FileContents,
    SafetensorsReader,
    are_equal,
    as_saved,
    has_weights,
    read_contents,
)
from gptmap.layer_names import in_first_layer
from gptmap.model.config import ModelType
from gptmap.model.table import Role
from gptmap.model.unsharded import Origin
from gptmap.report import Report
from gptmap.tensors.computed import LowRankSum, ScaledSum

SETTINGS = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MLX_WEIGHTS = "adapters.safetensors"
DEFAULT_RANK_AND_ALPHA = 8
# These leave the base model as it was. The others subtract the adapter's first value from it.
PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT keeps adding variants, so any other field that is switched on is refused.
OBEYED_FIELDS = (
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "ensure_weight_tying"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
)
INERT_FIELDS = (
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "bias"),
    *("fan_in_fan_out", "merge_weights", "megatron_core", "qalora_group_size"),
    *("modules_to_tie", "target_modules_to_tie"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),  # init_lora_weights decides
)
MERGE_YOURSELF = "Merge it with PEFT's merge_and_unload(), and convert the result."

LINEAR_PAIR = ("lora_A.weight", "lora_B.weight")
EMBEDDING_PAIR = ("lora_embedding_A", "lora_embedding_B")
BIAS = "lora_B.bias"
MAGNITUDE = "lora_magnitude_vector"
PEFT_PREFIX = re.compile(r"\Abase_model\.model\.")
HOLDERS = re.compile(r"(?<=\.)(base_layer|modules_to_save)\.")
LIVE_HOLDERS = re.compile(r"(?<=\.)(base_layer|original_module)\.")
ADAPTERS_OWN = re.compile(r"\.(lora_\w+|modules_to_save)\.")
LOW_RANK_KEY = re.compile(
    rf"(?P<module>.+)\.(?P<part>{'|'.join(map(re.escape, (*LINEAR_PAIR, *EMBEDDING_PAIR, BIAS, MAGNITUDE)))})"
    r"(?:\.weight)?"
)


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter whose settings and tensor headers have been read."""

    where: str
    settings: Mapping[str, object]
    contents: FileContents
    files: tuple[SourceFile, ...]
    tokenizer_files: Mapping[str, Path]

    def locate_base(self, cache_dir: str | None) -> Location:
        base = self.settings.get("base_model_name_or_path")
        revision = self.settings.get("revision")
        way_out = f"Name the base model as the source, and pass {option('adapter', self.where)}."
        if not base or not isinstance(base, str):
            raise GptmapError(f"The adapter {self.where} names no base model.\n{way_out}")
        is_local = "\0" in base or os.path.exists(os.path.expanduser(base))
        try:
            place = locate(base, str(revision) if revision and not is_local else None, cache_dir)
        except (GptmapError, OSError, ValueError) as error:
            message = f"The base model of the adapter {self.where} was not found: {error}\n{way_out}"
            raise GptmapError(message) from error
        if is_adapter(place):
            raise GptmapError(f"The base model of the adapter {self.where}, {base}, is an adapter too.\n{way_out}")
        return place

    def rank(self, module: str) -> float:
        rank = self._for_module("r", "rank_pattern", module)
        if rank < 1:
            raise GptmapError(f"The adapter {self.where} gives {module} the rank {rank}.")
        return rank

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._for_module("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    @cached_property
    def modules(self) -> ModuleSettings:
        matches = (LOW_RANK_KEY.fullmatch(_short_name(str(name))) for name in self.contents.saved)
        return ModuleSettings(self.settings, {match["module"] for match in matches if match}, self.where)

    def _for_module(self, key: str, patterns_key: str, module: str) -> float:
        value = self.modules.look_up(patterns_key, module, self.settings.get(key, DEFAULT_RANK_AND_ALPHA))
        if not isinstance(value, (int, float)) or not abs(value) < 2**32:
            raise GptmapError(f"{key} of the adapter {self.where} is {value!r} for {module}; it must be a number.")
        return value


def has_adapter(folder: Folder) -> bool:
    return any(map(folder.has, (SETTINGS, *WEIGHTS)))


def is_adapter(place: Location) -> bool:
    """Whether a path or Hub repository is a LoRA adapter, and not a full model."""
    if place.file:
        return place.file in (SETTINGS, *WEIGHTS, MLX_WEIGHTS)
    return has_adapter(place.folder) and (MLX_WEIGHTS in place.folder.names or not has_weights(place.folder))


def read_adapter(place: Location, read_safetensors: SafetensorsReader) -> Adapter:
    folder = place.folder
    where = str(place.folder)
    weights = place.file if place.file not in (None, SETTINGS) else next(filter(folder.has, WEIGHTS), None)
    if weights in (None, MLX_WEIGHTS) and MLX_WEIGHTS in folder.names:
        raise GptmapError(
            f"{where} is an adapter of mlx-lm, and gptmap merges only PEFT's.\n"
            "Merge it with mlx_lm.fuse, and convert the result."
        )
    if weights is None or not folder.has(SETTINGS):
        folder.check_reached()
        raise GptmapError(f"{where} is no whole PEFT adapter, which is {SETTINGS} with {' or '.join(WEIGHTS)}.")
    settings_file = SourceFile(folder.fetch(SETTINGS))
    settings = read_json(settings_file.path)
    _check_variant(settings, where)
    contents = read_contents([SourceFile(folder.fetch(weights))], where, read_safetensors)
    if not contents.saved:
        raise GptmapError(f"The adapter {where} is empty: it was saved without its weights. Save it again.")
    return Adapter(where, settings, contents, (settings_file, *contents.origin.files), tokenizer_files_in(folder.path))


def split_live_adapter(model: Any) -> tuple[Mapping[str, object], Adapter | None]:
    """Separate a live PeftModel into its base model's state dict and its active adapter.

    The adapter is None if it has been merged already.
    """
    from peft import get_peft_model_state_dict

    where = "of the live model"
    (name, *others) = model.active_adapters
    layers = [module for module in model.modules() if hasattr(module, "merged_adapters")]
    if others or any(layer.disable_adapters or layer.merged_adapters not in ([], [name]) for layer in layers):
        raise GptmapError(f"The live model has several active adapters, or a disabled one.\n{MERGE_YOURSELF}")
    # Whatever an initialisation changes in the base, the live base has had changed.
    settings = {**model.peft_config[name].to_dict(), "init_lora_weights": True}
    _check_variant(settings, where)
    state = model.get_base_model().state_dict()
    base = {LIVE_HOLDERS.sub("", key): tensor for key, tensor in state.items() if not ADAPTERS_OWN.search(key)}
    tensors = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if any(layer.merged_adapters for layer in layers):
        tensors = {key: tensor for key, tensor in tensors.items() if not LOW_RANK_KEY.fullmatch(key)}
    contents = FileContents(as_saved(tensors, "The adapter"), where, Origin(in_memory=True))
    return base, Adapter(where, settings, contents, (), {}) if tensors else None


def _check_variant(settings: Mapping[str, object], where: str) -> None:
    kind = settings.get("peft_type")
    init = settings.get("init_lora_weights")
    if kind != "LORA":
        raise GptmapError(f"The adapter {where} has peft_type {kind}, and gptmap merges only LORA.\n{MERGE_YOURSELF}")
    if init not in PLAIN_INITS:
        raise GptmapError(
            f"The adapter {where} has init_lora_weights {init!r}, which changes the base model too.\n{MERGE_YOURSELF}"
        )
    for key, value in settings.items():
        if value and key not in (*OBEYED_FIELDS, *INERT_FIELDS):
            raise GptmapError(
                f"The adapter {where} uses {key}, a variant that gptmap does not merge.\n{MERGE_YOURSELF}"
            )


@dataclass
class LoraUpdate:
    """The tensors that an adapter has for one module, such as its A and B matrices."""

    module: str  # as the adapter names it
    parts: dict[str, LazyArray] = field(default_factory=dict)  # by their endings


@dataclass
class AdapterChanges:
    """The tensors that an adapter replaces, and those that it updates, by their names in the base model."""

    replacements: dict[str, LazyArray] = field(default_factory=dict)
    updates: dict[str, LoraUpdate] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.replacements, *self.updates}


class _AdapterKey(NamedTuple):
    target: str  # the family's name of the base's tensor
    module: str = ""
    part: str = ""  # empty if the tensor replaces the base's


def sort_changes(adapter: Adapter, model_type: ModelType, ignoring: IgnoreGlobs, report: Report) -> AdapterChanges:
    """Sort an adapter's tensors into whole replacements and low-rank updates. Any others are added to `report`."""
    names = names_of(model_type)
    prefix = model_type.conventions.prefix
    changes = AdapterChanges()
    for stored_name, value in adapter.contents.saved.items():
        name = str(stored_name)
        short_name = _short_name(name)
        key = _parse(short_name, names)
        tensor = as_stored(name, value)
        if ignoring.matches(name, *shorter_names(short_name, prefix)) or ".original_module." in name:
            continue
        if key is None or tensor is None:
            report.unknown.append(name)
        elif names.is_buffer(key.target):  # with `bias: all`, PEFT saves whatever has that word in its name
            continue
        elif tensor.dtype not in FLOATS:
            report.malformed.append(f"{name} is {tensor.dtype}, expected floats")
        elif key.part and not (adapter.modules.is_targeted(key.module) or _is_tied_head(adapter, model_type, key)):
            report.causes.append(f"{name} is for a module that {SETTINGS} does not target, so PEFT would not load it.")
        elif key.part:
            update = changes.updates.setdefault(key.target, LoraUpdate(key.module))
            _put(update.parts, key.part, tensor, report)
        else:
            _put(changes.replacements, key.target, tensor, report)
    if not (changes.names or report.unknown or report.malformed):
        report.causes.append("It is empty: none of its tensors changes the model.")
    _resolve_copies(changes, model_type, report)
    return changes


def _short_name(name: str) -> str:
    return PEFT_PREFIX.sub("", without_inner_wrappers(name))


def _is_tied_head(adapter: Adapter, model_type: ModelType, key: _AdapterKey) -> bool:
    return bool(adapter.settings.get("ensure_weight_tying")) and key.target == model_type.conventions.head


def _parse(name: str, names: TensorNames) -> _AdapterKey | None:
    low_rank = LOW_RANK_KEY.fullmatch(name)
    split = names.split(f"{low_rank['module']}.weight" if low_rank else HOLDERS.sub("", name))
    if split is None or names.owner(split.prefix):
        return None
    return _AdapterKey(split.name, low_rank["module"], low_rank["part"]) if low_rank else _AdapterKey(split.name)


def _put(tensors: dict[str, LazyArray], slot: str, tensor: LazyArray, report: Report) -> None:
    if slot in tensors and not are_equal(tensors[slot], tensor):
        report.causes.append(f"{tensors[slot].name} and {tensor.name} stand for one tensor, and differ.")
    tensors[slot] = tensor


def _resolve_copies(changes: AdapterChanges, model_type: ModelType, report: Report) -> None:
    """Rename an adapter's tensors so that a weight with several names, such as T5's embedding, is changed once.

    An adapter that changes the weight under only some of its names is reported as an error.
    """
    copies = model_type.conventions.copies
    replaced = set(changes.replacements)
    for name, original in copies.items():
        sharers = {other for other in copies if copies[other] == original}
        is_replaced_everywhere = original in replaced or sharers <= replaced
        if name in changes.updates or (name in replaced and not is_replaced_everywhere):
            report.causes.append(f"It changes {name} by itself, but that is tied to {original}, as it is on the IPU.")
        changes.updates.pop(name, None)
        if name in replaced:
            _put(changes.replacements, original, changes.replacements.pop(name), report)


def merge_adapter(source: HfStateDict, adapter: Adapter, ignoring: IgnoreGlobs) -> HfStateDict:
    """Return the state dict with the adapter merged into it. The sums are computed when they are read."""
    report = Report()
    model_type = source.config.model_type
    changes = sort_changes(adapter, model_type, ignoring, report)
    merger = _LoraMerger(model_type, adapter, {**source.tensors, **changes.replacements}, report)
    for name, update in changes.updates.items():
        merger.add(name, update)
    advice = f"To drop tensors that are no part of the model, pass {option('ignore')}." if report.unknown else ""
    report.raise_any(f"The adapter {adapter.where} does not fit this {model_type.title}.", advice)

    torch_files = source.origin.torch_files + adapter.contents.origin.torch_files
    merged = replace(
        source,
        tensors=merger.tensors,
        copies={name: copies for name, copies in source.copies.items() if name not in changes.names},
        implied=source.implied - changes.names,
        adapted=frozenset(name for name, tensor in merger.tensors.items() if tensor is not source.tensors.get(name)),
        origin=replace(source.origin.including(*adapter.files), torch_files=torch_files),
        tokenizer_files=preferring(adapter.tokenizer_files, source.tokenizer_files),
    )
    if model_type.table.hf_name(Role.SCORE) in changes.replacements:
        return _headless(replace(merged, config=as_adapted_classifier(merged.config)))
    return _with_tie_resolved(merged, source, changes, adapter)


@dataclass
class _LoraMerger:
    model_type: ModelType
    adapter: Adapter
    tensors: dict[str, LazyArray]
    report: Report

    def add(self, name: str, update: LoraUpdate) -> None:
        """Add a low-rank update to the weight of this name, and to its bias if the adapter trained one."""
        base = self.tensors.get(name)
        parts = update.parts
        if base is None and name == self.model_type.conventions.head and self.model_type.head_is_tied:
            return  # no layout that has this head is possible now
        if base is None or len(base.shape) != 2:
            self.report.unknown += [tensor.name for tensor in parts.values()]
            return
        is_embedding, is_out_in = self._kind_of(name)
        outputs, inputs = base.shape if is_out_in else base.shape[::-1]
        down, up = EMBEDDING_PAIR if is_embedding else LINEAR_PAIR
        rank = self.adapter.rank(update.module)
        scale = self.adapter.scale(update.module)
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
        """Return two facts about a weight that the adapter changes: if it is an embedding, and if it is transposed."""
        for weight in self.model_type.table.sample_weights:
            if in_first_layer(name) in weight.hf:
                return weight.role in (Role.WORD_EMBEDDING, Role.LOOKUP), weight.param.form.transposed
        return False, True  # a head that the graph ties has no row

    def _has_parts(self, update: LoraUpdate, shapes: dict[str, tuple[float, ...]]) -> bool:
        missing = [f"{update.module}.{part}" for part in shapes if part not in update.parts]
        self.report.missing += missing
        for part, tensor in update.parts.items():
            if part in shapes:
                self.report.compare(tensor.name, tensor.shape, shapes[part])
            else:
                self.report.unknown.append(tensor.name)
        return not missing


def _with_tie_resolved(
    merged: HfStateDict, base: HfStateDict, changes: AdapterChanges, adapter: Adapter
) -> HfStateDict:
    """Untie the head from the embedding if the adapter changes one of them but not the other.

    PEFT's own merge would change both, and so would not give the model that was trained.
    """
    model_type = base.config.model_type
    settings = adapter.settings
    embedding = model_type.embedding_name
    head = model_type.conventions.head
    was_tied = embedding in base.tensors and (base.config.is_tied or head in base.implied)
    if not was_tied or changes.names.isdisjoint((embedding, head)):
        return merged
    if settings.get("ensure_weight_tying") and embedding in changes.names and not settings.get("use_dora"):
        shared = {head: merged.tensors[embedding]} if head in merged.tensors else {}
        return replace(merged, tensors={**merged.tensors, **shared})
    has_update = embedding in changes.updates or head in changes.updates
    if not has_update and are_equal(merged.tensors[embedding], merged.tensors.get(head, base.tensors[embedding])):
        return merged
    untied = merged.config.updated(tie_word_embeddings=False)
    if model_type.head_is_tied or untied.arithmetic() != merged.config.arithmetic():
        change = "has LoRA on half of a tied pair, which unties" if has_update else "unties"
        obstacle = f"The adapter {adapter.where} {change} the head from the embedding, but this model needs them tied."
        return _headless(merged, obstacle)
    return replace(merged, config=untied, implied=merged.implied - {head})


def _headless(source: HfStateDict, obstacle: str = "") -> HfStateDict:
    head = source.config.model_type.conventions.head
    tensors = {name: tensor for name, tensor in source.tensors.items() if name != head}
    return replace(source, tensors=tensors, implied=source.implied - {head}, head_obstacle=obstacle)
