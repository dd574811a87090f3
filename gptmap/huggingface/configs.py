"""Getting a config from wherever the user has it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json
from gptmap.huggingface.hub import Repository, local_path
from gptmap.model.config import ModelConfig, parse_config

NANOGPT_NAMES = {"block_size": "n_positions", **{name: name for name in ("n_layer", "n_head", "n_embd", "vocab_size")}}


class FoundConfig(NamedTuple):
    config: ModelConfig
    folder: Path | None = None  # where its tokenizer may lie


def read_config(source: Any) -> FoundConfig:
    """From a path, a Hub id, a dict or a transformers config."""
    if isinstance(source, (str, os.PathLike)):
        path = local_path(source) or Repository(str(source)).folder
        if path.is_dir():
            candidates = [path / name for name in ("config.json", "gptmap.json") if (path / name).exists()]
            if not candidates:
                raise GptmapError(f"{source} has no config.json.")
            path = candidates[0]
        raw = read_json(path)
        is_manifest = "format_version" in raw and isinstance(raw.get("config"), dict)
        return FoundConfig(parse_config(raw["config"] if is_manifest else raw, str(path)), path.parent)
    if hasattr(source, "to_diff_dict"):
        source = source.to_diff_dict()
    if not isinstance(source, Mapping):
        raise GptmapError(
            f"A config is a path, a Hub id, a dict or a transformers config, not {type(source).__name__}."
        )
    return FoundConfig(parse_config(source, "The config"))


def config_of(live_model: Any) -> ModelConfig:
    module = getattr(live_model, "module", live_model)  # DistributedDataParallel
    if not hasattr(module, "config"):
        raise GptmapError(f"This {type(module).__name__} has no transformers config. Pass config=.")
    config, class_name = read_config(module.config).config, type(module).__name__
    # A classifier that was made from a language model's files keeps that model's `architectures`.
    if "architectures" not in config.fields or class_name.endswith("Classification"):
        return config.updated(architectures=[class_name])
    return config


def nanogpt_config(model_args: Mapping[str, Any], where: str) -> ModelConfig:
    absent = [name for name in NANOGPT_NAMES if name not in model_args]
    if absent:
        raise GptmapError(f"model_args in {where} lacks {', '.join(absent)}. Pass --config.")
    fields = {name: model_args[given] for given, name in NANOGPT_NAMES.items()}
    return parse_config({**fields, "model_type": "gpt2", "activation_function": "gelu"}, f"model_args in {where}")
