"""Reading a PEFT adapter's files, and refusing the variants that are not merged."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.huggingface.companions import companions_in
from gptmap.huggingface.folders import Folder, locate
from gptmap.huggingface.headers import Contents, SafetensorsReader, read_contents
from gptmap.spelling import option

SETTINGS = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These leave the base model as it was. The others subtract the adapter's first value from it.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
VARIANTS = (
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "enable_lora",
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

    def locate_base(self, cache_dir: str | None) -> tuple[Folder, str | None]:
        base, revision = self.settings.get("base_model_name_or_path"), self.settings.get("revision")
        way_out = f"Name the base model as the source, and pass {option('adapter', self.where)}."
        if not base or not isinstance(base, str):
            raise GptmapError(f"The adapter {self.where} names no base model.\n{way_out}")
        try:
            is_on_hub = revision and not Path(base).expanduser().exists()
            return locate(base, str(revision) if is_on_hub else None, cache_dir)
        except GptmapError as error:
            raise GptmapError(
                f"The base model of the adapter {self.where} was not found: {error}\n{way_out}"
            ) from error

    def rank_and_scale(self, module: str) -> tuple[float, float]:
        rank, alpha = (
            self._for_module("r", "rank_pattern", module),
            self._for_module("lora_alpha", "alpha_pattern", module),
        )
        if rank < 1:
            raise GptmapError(f"The adapter {self.where} gives {module} the rank {rank}.")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _for_module(self, key: str, patterns_key: str, module: str) -> float:
        patterns = self.settings.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise GptmapError(f"{patterns_key} of the adapter {self.where} must map module names to numbers.")
        try:
            own = [value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
        except (re.error, RecursionError, OverflowError) as error:
            raise GptmapError(f"{patterns_key} of the adapter {self.where} has a wrong pattern: {error}.") from error
        value = own[0] if own else self.settings.get(key, 8)  # peft's default for both
        if not isinstance(value, (int, float)) or not abs(value) < 2**32:
            raise GptmapError(f"{key} of the adapter {self.where} is {value!r} for {module}; it must be a number.")
        return value


def names_adapter(name: str) -> bool:
    return name in (SETTINGS, *WEIGHTS)


def has_adapter(folder: Folder) -> bool:
    return any(map(names_adapter, folder.names))


def read_adapter(folder: Folder, read_safetensors: SafetensorsReader) -> Adapter:
    weights = next((name for name in WEIGHTS if name in folder.names), None)
    if weights is None or SETTINGS not in folder.names:
        raise GptmapError(f"{folder} is no whole PEFT adapter, which is {SETTINGS} with {' or '.join(WEIGHTS)}.")
    settings_file = SourceFile(folder.fetch(SETTINGS))
    settings = read_json(settings_file.path)
    _check_variant(settings, str(folder))
    contents = read_contents([SourceFile(folder.fetch(weights))], str(folder), read_safetensors)
    if not contents.saved:
        raise GptmapError(f"The adapter {folder} is empty: it was saved without its weights. Save it again.")
    return Adapter(str(folder), settings, contents, (settings_file, *contents.files), companions_in(folder.path))


def _check_variant(settings: Mapping[str, object], where: str) -> None:
    kind, init = settings.get("peft_type"), settings.get("init_lora_weights", True)
    if kind != "LORA":
        raise GptmapError(f"The adapter {where} has peft_type {kind}, and gptmap merges only LORA.\n{MERGE_YOURSELF}")
    if init is not None and init not in PLAIN_INITS:
        raise GptmapError(
            f"The adapter {where} has init_lora_weights {init!r}, which changes the base model too.\n{MERGE_YOURSELF}"
        )
    for key, value in settings.items():
        is_variant = key in VARIANTS or key.startswith("use_") or key.endswith("_config")
        if value and is_variant and key not in MERGED_VARIANTS:
            raise GptmapError(
                f"The adapter {where} uses {key}, a variant that gptmap does not merge.\n{MERGE_YOURSELF}"
            )
