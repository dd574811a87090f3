"""The model families. Each has a folder here, and one line in FAMILIES."""

from __future__ import annotations

from importlib import import_module
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.model.architecture import Architecture
from gptmap.model.config import ModelConfig
from gptmap.model.config_parsing import parse_as

FAMILIES = (
    "gpt2",
    "gptj",
    "llama",
    "gptneox",
    "t5",
    "bloom",
)
ARCHITECTURES: tuple[Architecture, ...] = tuple(import_module(f"{__name__}.{name}").ARCHITECTURE for name in FAMILIES)


def parse_config(raw: Mapping[str, object], where: str, is_recorded: bool = False) -> ModelConfig:
    """The typed config of whichever family these keys describe."""
    if raw.get("quantization_config"):
        raise GptmapError(f"{where} describes quantised weights (GPTQ or bitsandbytes). Dequantise them first.")
    for architecture in ARCHITECTURES:
        if _describes(raw, architecture):
            return parse_as(architecture, raw, where, is_recorded)
    supported = ", ".join(f"{entry.title} ({entry.model_type})" for entry in ARCHITECTURES)
    found = f"has model_type {raw['model_type']!r}" if raw.get("model_type") else "names no model_type"
    raise GptmapError(f"{where} {found}.\ngptmap supports {supported}.")


def _describes(raw: Mapping[str, object], architecture: Architecture) -> bool:
    if raw.get("model_type"):
        return raw["model_type"] == architecture.model_type
    # The earliest configs have no model_type, and some name no class either.
    if raw.get("architectures"):
        class_stem = architecture.model_type.replace("_", "")
        return f"'{class_stem}" in str(raw["architectures"]).lower()
    return architecture.config.recognises(raw)
