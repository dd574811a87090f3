"""The `plan` function, which lists a model's sizes at each degree and writes a preset for it."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Mapping, cast

from gptmap.bridge.inputs import open_with
from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, PopxlSource
from gptmap.bridge.runs import at_step
from gptmap.classifier import config_on_the_ipu
from gptmap.errors import GptmapError, option, os_errors
from gptmap.formats.sharded import find_shards
from gptmap.huggingface.configs import CONFIG, read_named_model_or_config
from gptmap.huggingface.hub import LocalFolder
from gptmap.huggingface.key_check import check_body
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.huggingface.weight_files import has_weights
from gptmap.ipu.app_config import read_preset
from gptmap.ipu.checkpoint import has_manifest, is_popxl
from gptmap.ipu.preset_entry import as_yaml, at_degree, preset_entry
from gptmap.ipu.session import Session
from gptmap.ipu.sharding import Sharding, fitting_degrees, needed_vocab
from gptmap.ipu.target import Target, takes_sequence_length
from gptmap.kinds import (
    Arguments,
    ConfigLike,
    Dtype,
    Globs,
    PathLike,
    StepChoice,
    TorchLike,
    TransformersConfig,
    checked_arguments,
    options_of,
)
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Axis
from gptmap.model.mismatches import Severity, check_possible
from gptmap.model.table import Role, Task
from gptmap.presets import PRESETS
from gptmap.results.plan import Degree, Plan

LARGEST_POD = 64
MOMENT_BYTES = 2 * 4  # two of float32 for each weight


@os_errors()
def plan(
    source: TorchLike | ConfigLike | Session,
    *,
    tp: int | None = None,
    tp2: int | None = None,
    attention_tp: int | None = None,
    layout: str | None = None,
    dtype: Dtype | None = None,
    sequence_length: int | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    training: bool = False,
    yaml: bool = False,
    name: str | None = None,
    step: StepChoice | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
) -> Plan:
    """List the degrees that fit a model, with its sizes at each. No weights are read.

    Args:
        source: A Hugging Face model in any form, a PopXL checkpoint, a live session, or a config alone.
        tp: Plan for this degree alone.
        tp2: The second degree of a two-dimensional layout, which splits the hidden size.
        attention_tp: A smaller degree for attention alone, for Llama and GPT-NeoX. Default: the largest possible.
        layout: The name of the application's layout. Default: the one for the model's class.
        dtype: The weights' dtype. Default: "float16".
        sequence_length: The session's sequence length. You must give it for a model with a sliding window. Default:
            2048 for BLOOM, and otherwise 1024 or the model's maximum length, whichever is less.
        app_config: The application's YAML file. Its preset supplies the options that are not given.
        preset: The name of that preset.
        training: Plan for the application's training script, and not for inference.
        yaml: Also give an entry for the application's YAML file. It needs `tp`.
        name: What to call that entry. Default: the model type and the degree.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.

    Returns:
        The sizes at each degree, and what the stock graph cannot compute.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong, or the degree does not fit.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> [degree.tp for degree in gptmap.plan(model).degrees]
    [1, 2, 4]
    """
    arguments = checked_arguments(
        locals(), Target, SourceOptions, CheckpointOptions, own="source training yaml name step"
    )
    if (yaml or attention_tp is not None) and tp is None and app_config is None:
        raise GptmapError(f"{option('yaml', True) if yaml else option('attention_tp')} needs {option('tp')}.")
    if name is not None and not yaml:
        raise GptmapError(f"{option('name')} names the entry that {option('yaml', True)} gives. Pass both.")
    (source,) = at_step(step, source)
    if is_popxl(source):
        state_dict = _config_of_checkpoint(cast(PopxlLike, source), arguments)
    elif config is None and _is_config(source):
        description = read_named_model_or_config(cast(ConfigLike, source))
        state_dict = HfStateDict(description.config, {}, tokenizer_files=description.tokenizer_files)
    else:
        state_dict = open_source(cast(TorchLike, source), options_of(SourceOptions, arguments, headers_only=True))
    target = options_of(Target, arguments, app_preset=read_preset(app_config, preset))
    return _make_plan(state_dict, target, training, yaml, name)


def _config_of_checkpoint(checkpoint: PopxlLike, arguments: Arguments) -> HfStateDict:
    """Open a checkpoint only to read its model's config.

    `app_config` is consulted only if there is no `config` and no gptmap.json.
    """
    if arguments["config"] is not None or has_manifest(checkpoint):
        arguments = {**arguments, "app_config": None, "preset": None}
    opened = open_with(checkpoint, arguments)
    assert isinstance(opened, PopxlSource)
    config, sharding = opened.fit_to_model(opened.known_config(), with_optimizer=False)
    config = config.updated(architectures=[config.model_type.hf_class(sharding.layout)])
    return HfStateDict(config, {}, tokenizer_files=opened.tokenizer_files)


def _is_config(source: object) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return isinstance(source, TransformersConfig) or (isinstance(source, Mapping) and "model_type" in source)
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return (path / CONFIG).is_file() and not has_weights(LocalFolder(path)) and not find_shards(path)
    is_json = path.suffix.lower() == ".json" and "index" not in path.name and path.name != "adapter_config.json"
    return is_json if path.exists() else source in PRESETS


def _make_plan(source: HfStateDict, target: Target, training: bool, with_yaml: bool, name: str | None) -> Plan:
    model_type = source.config.model_type
    default = source.config.default_layout
    if training and not model_type.application.training:
        raise GptmapError(f"The {model_type.application.title} application does not train.")
    if training and not default.classifies:
        default = model_type.layout_for(Task.PRETRAINING)
    elif default.predicts_tokens:
        default = model_type.layout_for(Task.GENERATION)
    layout = target.choose_layout(source.config, default)
    target = target.with_preset(source.config, layout)
    length = target.sequence_length
    if not takes_sequence_length(model_type):
        target = replace(target, sequence_length=None)
    mismatches = source.config.mismatches(layout)
    if with_yaml:
        check_possible(mismatches)
    # A model that the graph has no place for has other tensors.
    if source.tensors and all(entry.severity is not Severity.REFUSE for entry in mismatches):
        check_body(source)

    config = config_on_the_ipu(source.config_for(layout), layout)
    degrees = _useful_degrees(config) if target.tp is None else [target.mesh().tp]
    shardings = [at_degree(target, config, tp).sharding(config, layout, moments=None) for tp in degrees]
    mismatches += config.length_mismatches(length, shardings[0].dtype)
    obstacles = [entry.text for entry in mismatches]
    if source.head_obstacle and layout.predicts_tokens:
        obstacles.append(source.head_obstacle)
    trains = training or layout.task in (Task.PRETRAINING, Task.CLASSIFICATION)
    name = name or f"{model_type.name}_tp{degrees[0]}"
    return Plan(
        architecture=model_type.name,
        layout=layout.name,
        dtype=shardings[0].dtype,
        degrees=tuple(map(_degree_of, shardings)),
        obstacles=tuple(obstacles),
        yaml=as_yaml(name, preset_entry(config, shardings[0], length, trains)) if with_yaml else None,
        may_overflow=shardings[0].dtype == "float16",
    )


def _useful_degrees(config: ModelConfig) -> list[int]:
    """List the tensor-parallel degrees that `plan` shows.

    Degrees above 64 are left out if they would need a smaller `attention_tp`.
    """
    model_type = config.model_type
    sizes = config.sizes
    within_a_pod = (tp for tp in fitting_degrees(model_type, sizes, Axis.TP) if tp <= LARGEST_POD)
    return sorted({*within_a_pod, *fitting_degrees(model_type, sizes)})


def _degree_of(sharding: Sharding) -> Degree:
    embedding = next(weight for weight in sharding.table if weight.role is Role.WORD_EMBEDDING)
    padded_vocab = sharding.geometry(embedding).rows.padded
    mesh = sharding.mesh
    weights_per_ipu = replace(sharding, dtype="uint8").bytes_per_ipu()  # at one byte each
    return Degree(
        tp=mesh.tp,
        tp2=mesh.tp2,
        attention_tp=mesh.attention_tp,
        padded_vocab=padded_vocab,
        padding_rows=padded_vocab - sharding.sizes["vocab"],
        vocab_size=needed_vocab(sharding),
        weight_bytes_per_ipu=sharding.bytes_per_ipu(),
        optimizer_bytes_per_ipu=MOMENT_BYTES * weights_per_ipu if sharding.model_type.application.training else None,
    )
