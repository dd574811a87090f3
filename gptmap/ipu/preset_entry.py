"""Writing a preset for an application's YAML file, so that the application builds a given model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Dict

from gptmap.errors import GptmapError, option
from gptmap.ipu.sharding import Sharding, best_attention_degree, needed_vocab
from gptmap.ipu.target import Target
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Axis

USUAL_LENGTH = 1024

Entry = Dict[str, Any]  # one preset, as nested sections


def at_degree(target: Target, config: ModelConfig, tp: int) -> Target:
    """Return the conversion's options with `tp` set. `attention_tp` defaults to the largest valid value."""
    target = replace(target, tp=tp)
    if config.model_type.table.has_axis(Axis.ATTENTION):
        return target.or_else(attention_tp=best_attention_degree(config.model_type, config.sizes, tp))
    return target


def preset_entry(config: ModelConfig, sharding: Sharding, length: int | None, trains: bool) -> Entry:
    """Return the preset for this model and sharding. A preset for training gets Graphcore's own training settings."""
    schema = config.model_type.application.schema_for(sharding.layout.two_dimensional)
    mesh = sharding.mesh
    of_the_session = {
        "vocab": needed_vocab(sharding),
        "dtype": sharding.dtype,
        "tp": mesh.tp,
        "tp2": mesh.tp2,
        "attention_tp": mesh.attention_tp if mesh.attention_tp != mesh.tp else None,
        "classes": sharding.sizes["classes"] or None,
        "sequence_length": _sequence_length(config, sharding, length),
        "eval": not trains,
        "dropout": config.dropout if trains else None,
    }
    entry: Entry = {}
    for name, setting in schema.settings.items():
        of_the_model = getattr(config, setting.key) if setting.key else None
        value = of_the_session.get(name, of_the_model)
        if value is not None or setting.null_is_a_value:
            put(entry, setting.path, value)
    if trains:
        for path, value in schema.recipe_for(sharding.layout.task).items():
            put(entry, path, value)
    return entry


def _sequence_length(config: ModelConfig, sharding: Sharding, given: int | None) -> int:
    """Choose the preset's sequence length, or check the one that was given."""
    positions = sharding.sizes.get("positions")
    if given is None and config.window:
        raise GptmapError(f"sliding_window is {config.window}, so the preset needs {option('sequence_length')}.")
    # An application gives a position beyond its table a zero embedding, in silence.
    if given and positions and given > positions:
        raise GptmapError(f"{option('sequence_length', given)} is beyond the model's {positions} positions.")
    return given or sharding.sizes.get("sequence_length", usual_length(config))


def usual_length(config: ModelConfig) -> int:
    """Return the default sequence length: 1024, or the model's maximum length if that is shorter."""
    trained = config.sizes.get("positions") or config.other.get("max_position_embeddings")
    return min(USUAL_LENGTH, trained) if isinstance(trained, int) else USUAL_LENGTH


def put(entry: Entry, path: str, value: object) -> None:
    """Set the value at a dotted path, such as `model.attention.heads`."""
    *sections, key = path.split(".")
    for section in sections:
        entry = entry.setdefault(section, {})
    entry[key] = value


def as_yaml(name: str, entry: Entry) -> str:
    """Return an application's YAML file with this one preset."""
    import yaml

    return yaml.safe_dump({"release": {name: entry}}, sort_keys=False, allow_unicode=name.isprintable())
