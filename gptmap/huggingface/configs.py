"""Reading a model's config from a file, a folder, the Hub, a dict or a transformers object."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping

from gptmap.architectures import parse_config
from gptmap.errors import GptmapError, option
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.formats.tokenizer_files import tokenizer_files_in
from gptmap.huggingface.hub import Folder, Location, locate, retrying
from gptmap.kinds import ConfigLike, TransformersConfig
from gptmap.model.config import ModelConfig
from gptmap.presets import PRESETS, get_preset

CONFIG = "config.json"
MANIFEST = "gptmap.json"


@dataclass(frozen=True)
class ModelDescription:
    """A model's config, with the tokenizer files beside it and the files that it was read from."""

    config: ModelConfig
    tokenizer_files: Mapping[str, Path] = field(default_factory=dict)  # those in the same folder
    files: tuple[SourceFile, ...] = ()


@retrying
def read_config(source: ConfigLike | ModelDescription) -> ModelDescription:
    """Read a config from a path, a Hub id, a dict or a transformers config."""
    if isinstance(source, ModelDescription):
        return source
    if isinstance(source, (str, os.PathLike)):
        return _config_at(locate(source))
    if isinstance(source, TransformersConfig):
        # transformers 4 leaves a true tie_word_embeddings out, whatever the family's own default is.
        fields = {"tie_word_embeddings": getattr(source, "tie_word_embeddings", None), **source.to_diff_dict()}
        # A model that was loaded into another type's class has kept its own type, and may have lost tensors.
        source = {**fields, "model_type": getattr(source, "model_type", None) or fields.get("model_type")}
    if not isinstance(source, Mapping):
        raise GptmapError(
            f"A config is a path, a Hub id, a dict or a transformers config, not {type(source).__name__}."
        )
    return ModelDescription(parse_config(_as_json(source), "The config"))


def _config_at(place: Location) -> ModelDescription:
    name = place.file or next(filter(place.folder.has, (CONFIG, MANIFEST)), None)
    if name is None:
        place.folder.check_reached()
        raise GptmapError(f"{place.folder} has no {CONFIG}.")
    return config_in(place.folder, name)


def config_in(folder: Folder, name: str = CONFIG) -> ModelDescription:
    file = SourceFile(folder.fetch(name))
    raw = read_json(file.path)
    is_manifest = "format_version" in raw and isinstance(raw.get("config"), dict)
    config = parse_config(raw["config"] if is_manifest else raw, str(file.path), is_recorded=is_manifest)
    return ModelDescription(config, tokenizer_files_in(folder.path), (file,))


def _as_json(fields: Mapping[str, object]) -> Mapping[str, object]:
    """Return a config as it would be read from JSON, with strings for keys and plain Python numbers."""

    def plain(value: object) -> object:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    try:
        return dict(json.loads(json.dumps(dict(fields), default=plain)))
    except (TypeError, ValueError, RecursionError) as error:
        raise GptmapError(f"The config cannot be written as JSON: {error}.") from error


def config_of(live_model: object) -> ModelConfig:
    """Return the config of a live transformers model."""
    module = unwrapped(live_model)
    class_name = type(module).__name__
    if not hasattr(module, "config"):
        raise GptmapError(f"This {class_name} has no transformers config. Pass {option('config')}.")
    config = read_config(module.config).config
    # A classifier that was made from a language model's files keeps that model's `architectures`.
    if "architectures" not in config.other or class_name.endswith("Classification"):
        return config.updated(architectures=[class_name])
    return config


def unwrapped(live_model: object) -> object:
    """Take the model out of its DistributedDataParallel wrapper, if it has one."""
    return getattr(live_model, "module", live_model)


def read_named_model_or_config(source: ConfigLike) -> ModelDescription:
    """Return the config of one of gptmap's named models, or else read one as `read_config` does.

    A name with an underscore and no slash is taken for a named model, and is not looked for on the Hub.
    """
    name = source if isinstance(source, str) else ""
    if name in PRESETS or ("_" in name and "/" not in name and not os.path.exists(name)):
        return read_config(get_preset(name).config)
    return read_config(source)
