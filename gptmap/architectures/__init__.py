"""Graphcore's applications, each in a folder, and the Hugging Face model types that run on them."""

from __future__ import annotations

from importlib import import_module
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.model.config import ModelConfig, ModelType, parse_as

# A model type is one module that defines MODEL_TYPE, and one line here.
MODULES = (
    "gpt2.mapping",
    "gptj.mapping",
    "llama.mapping",
    "gptneox.mapping",
    "t5.mapping",
    "bloom.mapping",
    "gpt2.sw3",
    "gptj.codegen",
    "llama.mistral",
    "llama.ministral",
    "llama.phi3",
    "llama.qwen2",
    "t5.mt5",
)
MODEL_TYPES: list[ModelType] = [import_module(f"{__name__}.{name}").MODEL_TYPE for name in MODULES]
APPLICATIONS = tuple(dict.fromkeys(model_type.application for model_type in MODEL_TYPES))


BYTE_LEVEL_TOKENIZER = "GPT2Tokenizer"  # transformers' class for a vocab.json with a merges.txt


def parse_config(raw: Mapping[str, object], where: str, is_recorded: bool = False) -> ModelConfig:
    """Parse the keys of a config.json into the typed config of the model type that they describe."""
    if raw.get("quantization_config"):
        raise GptmapError(
            f"{where} has a quantization_config, so it describes quantised weights (GPTQ or bitsandbytes).\n"
            "Dequantise them first. If they are floats already, as after a merge, remove that field."
        )
    for model_type in MODEL_TYPES:
        if _describes(raw, model_type):
            return parse_as(model_type, raw, where, is_recorded)
    supported = ", ".join(f"{entry.title} ({entry.name})" for entry in MODEL_TYPES)
    problem = f"has model_type {raw['model_type']!r}" if raw.get("model_type") else "names no model_type"
    raise GptmapError(f"{where} {problem}.\ngptmap supports {supported}.")


def _describes(raw: Mapping[str, object], model_type: ModelType) -> bool:
    if raw.get("model_type"):
        return raw["model_type"] == model_type.name
    # The earliest configs have no model_type, and some name no class either.
    if raw.get("architectures"):
        class_stem = model_type.name.replace("_", "")
        return f"'{class_stem}" in str(raw["architectures"]).lower()
    return model_type.config.recognises(raw)
