"""The preset that a launched script is given: the model's sizes, the degrees, and the training settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, cast

from gptmap.classifier import config_on_the_ipu
from gptmap.errors import GptmapError, option
from gptmap.ipu.app_config import AppConfig, read_presets
from gptmap.ipu.preset_entry import Entry, at_degree, preset_entry, put, usual_length
from gptmap.ipu.target import Target, takes_sequence_length
from gptmap.launcher.script import Script
from gptmap.launcher.start import Start
from gptmap.model.application import ATTENTION_DEGREE, ONE_DEGREE, TRAINING_SETTINGS, TWO_DEGREES
from gptmap.model.config import ModelConfig
from gptmap.model.mismatches import check_possible

BORROWED_SECTIONS = ("training", "execution")
DEGREE_PATHS = {setting.path for degrees in (ONE_DEGREE, TWO_DEGREES, ATTENTION_DEGREE) for setting in degrees.values()}
HIGHEST_RATE = "training.optimizer.learning_rate.maximum"


def build_preset(script: Script, start: Start, target: Target, borrowed_name: str | None) -> Entry:
    """Build the script's preset from the model's config, the application's defaults and the optimizer's settings."""
    layout = script.layout
    config = config_on_the_ipu(start.config_for(layout), layout)
    check_possible(config.mismatches(layout))
    borrowed = _read_preset(script, borrowed_name) if borrowed_name else None
    target = _with_degrees(target, script, start, borrowed, config)
    length = target.sequence_length or start.sequence_length
    if length is None and config.window:
        length = min(config.window, usual_length(config))
    target = replace(target, sequence_length=length if takes_sequence_length(config.model_type) else None)
    entry = preset_entry(config, target.sharding(config, layout, moments=None), length, script.job.trains)

    settings = _borrowed_settings(borrowed) if borrowed else {}
    if script.job.trains:
        settings.update(_settings_of_run(script, start))
    elif start.sharding and start.sharding.quantization:
        schema = config.model_type.application.schema_for(layout.two_dimensional).settings
        settings[schema["quantize_group"].path] = start.sharding.quantization.group
        settings[schema["quantize_dim"].path] = start.sharding.quantization.dim
    for path, value in settings.items():
        put(entry, path, value)
    return entry


def _read_preset(script: Script, name: str) -> AppConfig:
    file = script.path.parent / "config" / script.job.yaml
    presets = read_presets(file)
    if name not in presets:
        raise GptmapError(f"{file} has no preset {name!r}.\nThe presets: {', '.join(presets)}.")
    return presets[name]


def _with_degrees(
    target: Target, script: Script, start: Start, borrowed: AppConfig | None, config: ModelConfig
) -> Target:
    """Fill in the degrees that the user did not give, from the named preset or else from the checkpoint."""
    layout = script.layout
    if target.tp2 not in (None, 1) and not layout.two_dimensional:
        raise GptmapError(f"The {script.application.title} application has only one degree. Leave out {option('tp2')}.")
    if borrowed:
        usual = borrowed.settings(config.model_type, layout).mesh
    elif start.sharding:
        usual = start.sharding.mesh
    elif target.tp is None:
        raise GptmapError(f"Give the tensor-parallel degree with {option('tp')}, or name a {option('preset')}.")
    else:
        usual = target.mesh()
    target = target.or_else(
        tp2=usual.tp2 if layout.two_dimensional else None, dtype=start.sharding.dtype if start.sharding else None
    )
    return at_degree(target, config, target.tp or usual.tp)


def _borrowed_settings(preset: AppConfig) -> dict[str, object]:
    """Return a preset's training and execution settings, without degrees, under keys like `training.steps`."""
    sections = cast("Mapping[str, Any]", preset.node)
    settings = _flattened({name: sections[name] for name in BORROWED_SECTIONS if name in sections})
    return {path: value for path, value in settings.items() if path not in DEGREE_PATHS}


def _flattened(section: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    settings: dict[str, object] = {}
    for key, value in section.items():
        settings.update(_flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return settings


def _settings_of_run(script: Script, start: Start) -> dict[str, object]:
    """Return the settings that a preset needs to continue an earlier run, such as the learning rate and betas."""
    adam = start.adam_settings(script.layout)
    first_beta, second_beta = adam.get("betas", (None, None))
    planned_steps = start.planned_steps() if script.job.counts_steps else None
    settings = {
        HIGHEST_RATE: adam.get("initial_lr", adam.get("lr")),
        TRAINING_SETTINGS["beta1"].path: first_beta,
        TRAINING_SETTINGS["beta2"].path: second_beta,
        TRAINING_SETTINGS["weight_decay"].path: adam.get("weight_decay"),
        "training.steps": planned_steps and planned_steps - 1,  # the last step's number, counted from 0
    }
    return {path: value for path, value in settings.items() if value is not None}
