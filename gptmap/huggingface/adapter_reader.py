"""Reading a PEFT adapter's files, and refusing the variants that are not merged."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.huggingface.companions import companions_in
from gptmap.huggingface.folders import Folder, Place, locate
from gptmap.huggingface.headers import Contents, SafetensorsReader, read_contents
from gptmap.huggingface.weight_files import has_weights
from gptmap.spelling import option

SETTINGS = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
DEFAULT_RANK_AND_ALPHA = 8
# These leave the base model as it was. The others subtract the adapter's first value from it.
PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")
# PEFT keeps adding variants, and switches most of them on with a field of the last two forms.
VARIANT = re.compile(
    r"trainable_token_indices|layer_replication|target_parameters|alora_invocation_tokens|enable_lora|use_.*|.*_config"
)
MERGED_VARIANTS = ("use_rslora", "use_dora", "eva_config", "runtime_config")
MERGE_YOURSELF = "Merge it with PEFT's merge_and_unload(), and convert the result."


@dataclass(frozen=True)
class Adapter:
    where: str
    settings: Mapping[str, object]
    contents: Contents
    files: tuple[SourceFile, ...]
    companions: Mapping[str, Path]

    def locate_base(self, cache_dir: str | None) -> Place:
        base, revision = self.settings.get("base_model_name_or_path"), self.settings.get("revision")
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
        rank, alpha = self.rank(module), self._for_module("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _for_module(self, key: str, patterns_key: str, module: str) -> float:
        patterns = self.settings.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise GptmapError(f"{patterns_key} of the adapter {self.where} must map module names to numbers.")
        try:
            matching = [value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
        except (re.error, RecursionError, OverflowError) as error:
            raise GptmapError(f"{patterns_key} of the adapter {self.where} has a wrong pattern: {error}.") from error
        value = matching[0] if matching else self.settings.get(key, DEFAULT_RANK_AND_ALPHA)
        if not isinstance(value, (int, float)) or not abs(value) < 2**32:
            raise GptmapError(f"{key} of the adapter {self.where} is {value!r} for {module}; it must be a number.")
        return value


def has_adapter(folder: Folder) -> bool:
    return any(map(folder.has, (SETTINGS, *WEIGHTS)))


def is_adapter(place: Place) -> bool:
    """Whether it is one of an adapter's files, or a folder that has no other weights."""
    if place.file:
        return place.file in (SETTINGS, *WEIGHTS)
    return has_adapter(place.folder) and not has_weights(place.folder)


def read_adapter(place: Place, read_safetensors: SafetensorsReader) -> Adapter:
    folder, where = place.folder, str(place.folder)
    weights = place.file if place.file not in (None, SETTINGS) else next(filter(folder.has, WEIGHTS), None)
    if weights is None or not folder.has(SETTINGS):
        folder.check_reached()
        raise GptmapError(f"{where} is no whole PEFT adapter, which is {SETTINGS} with {' or '.join(WEIGHTS)}.")
    settings_file = SourceFile(folder.fetch(SETTINGS))
    settings = read_json(settings_file.path)
    _check_variant(settings, where)
    contents = read_contents([SourceFile(folder.fetch(weights))], where, read_safetensors)
    if not contents.saved:
        raise GptmapError(f"The adapter {where} is empty: it was saved without its weights. Save it again.")
    return Adapter(where, settings, contents, (settings_file, *contents.files), companions_in(folder.path))


def _check_variant(settings: Mapping[str, object], where: str) -> None:
    kind, init = settings.get("peft_type"), settings.get("init_lora_weights")
    if kind != "LORA":
        raise GptmapError(f"The adapter {where} has peft_type {kind}, and gptmap merges only LORA.\n{MERGE_YOURSELF}")
    if init not in PLAIN_INITS:
        raise GptmapError(
            f"The adapter {where} has init_lora_weights {init!r}, which changes the base model too.\n{MERGE_YOURSELF}"
        )
    for key, value in settings.items():
        if value and VARIANT.fullmatch(key) and key not in MERGED_VARIANTS:
            raise GptmapError(
                f"The adapter {where} uses {key}, a variant that gptmap does not merge.\n{MERGE_YOURSELF}"
            )
