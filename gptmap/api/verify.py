"""The `verify` function, which checks a checkpoint or a session against its source."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Iterator, Mapping

from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, identify_model, read_state, remembered_model
from gptmap.bridge.preparation import check_not_adapted, is_fresh
from gptmap.bridge.runs import at_step
from gptmap.errors import GptmapError, os_errors, require
from gptmap.formats.documents import read_json
from gptmap.formats.stored import LazyArray
from gptmap.formats.tokenizer_files import preferring
from gptmap.huggingface.answers import ModelSettings, differing_answers
from gptmap.huggingface.configs import ModelDescription
from gptmap.huggingface.hub import waiting_once
from gptmap.huggingface.key_check import check_keys, check_ties
from gptmap.huggingface.optimizer_reader import ParameterState, is_sharded, read_named_adam, zero_state
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.huggingface.tokenizer_difference import tokenizer_difference
from gptmap.ipu.app_config import AppConfig, read_preset
from gptmap.ipu.checkpoint import SESSION_INFO, is_popxl
from gptmap.ipu.graph import build_graph
from gptmap.ipu.join import join_model
from gptmap.ipu.manifest import Manifest
from gptmap.ipu.probe import overflow_advice, with_epsilon_check
from gptmap.ipu.session import beyond_adaptation
from gptmap.ipu.sharding import OPTIM, Sharding, check_trains
from gptmap.ipu.state import State
from gptmap.ipu.target import Target
from gptmap.kinds import ConfigLike, Globs, GraphName, PathLike, StepChoice, TorchLike, checked_arguments, options_of
from gptmap.model.config import ModelConfig
from gptmap.model.dims import TOKENS
from gptmap.model.mismatches import ConfigMismatch, Severity, check_arithmetic, check_cache
from gptmap.model.table import Layout, Task
from gptmap.results.verification import Verification
from gptmap.verification.findings import Findings
from gptmap.verification.tokens import choose_tokens


@os_errors()
@waiting_once()
def verify(
    checkpoint: PopxlLike,
    source: TorchLike,
    *,
    text: PathLike | None = None,
    optimizer: TorchLike | None = None,
    step: StepChoice | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
) -> Verification:
    """Check that a checkpoint has its source's weights and gives its outputs, without an IPU.

    Every element is compared with the source's. Then each layer is run twice, shard by shard as the IPU's graph would
    and through transformers' own module, and the two outputs are compared.

    Args:
        checkpoint: A PopXL checkpoint's folder, or a live session.
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`.
        text: A UTF-8 file whose text is to be run. Default: a built-in passage.
        optimizer: Also compare the checkpoint's Adam state with this: a torch optimizer, its state dict, its file or a
            Trainer's checkpoint folder.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        salvage: Do not fail a checkpoint for being out of date, mixing two saves, or being larger than its source.
        allow_config_mismatch: Accept a config that the stock graph does not support, and assume that you have changed
            the graph to match it.

    Returns:
        The measured errors and any failures. The result counts as false if the checkpoint fails.

    Raises:
        MismatchError: The tensors or the variables are not those that the config describes.
        GptmapError: The two cannot be compared, torch is not installed, or transformers is too old for the model.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.verify(start, model).passed
    True
    """
    arguments = checked_arguments(
        locals(), SourceOptions, CheckpointOptions, own="checkpoint source text optimizer step allow_config_mismatch"
    )
    require("verify", "torch")
    checkpoint, source, optimizer = at_step(step, checkpoint, source, optimizer)
    if is_popxl(source):
        raise GptmapError("The source is in a PopXL layout. Give the checkpoint first, then the Hugging Face model.")
    # These import torch, which no other function needs.
    from gptmap.verification.distributed import TorchShardsReader
    from gptmap.verification.moments import OptimizerState, SourceOptimizer
    from gptmap.verification.proof import CheckpointUnderTest, prove
    from gptmap.verification.reference import ReferenceModel
    from gptmap.verification.weights import LibraryLoader

    loader = LibraryLoader()
    options = options_of(CheckpointOptions, arguments, config=None)
    raw = read_state(checkpoint)
    remembered = remembered_model(checkpoint)
    # An application's config serves a source that has none, as it serves the checkpoint.
    fallback = remembered
    if app_config and not config:
        fallback = ModelDescription(identify_model(raw, options, remembered).known_config())
    shards_reader = TorchShardsReader()
    source_options = options_of(
        SourceOptions, arguments, fallback_config=fallback, read_safetensors=loader, read_shards=shards_reader
    )
    state_dict = open_source(source, source_options)
    options = replace(options, config=ModelDescription(state_dict.config, state_dict.tokenizer_files))
    state = identify_model(raw, options, remembered)
    layout = state.layout
    named = read_preset(app_config, preset) if preset else None
    mismatches = [*state_dict.config.mismatches(layout), *_length_mismatches(state_dict.config, state, named)]
    check_arithmetic(beyond_adaptation(checkpoint, state_dict.config, mismatches), allow_config_mismatch)
    stored_config, sharding = state.fit_to_model(state.known_config(), with_optimizer=False)
    _check_source(state_dict, layout)
    state.check_graph_is_known()
    source_optimizer = None if optimizer is None else SourceOptimizer(*_read_moments(state_dict, layout, optimizer))
    loader.forget()

    moments = {name: array for name, array in state.variables.items() if name.startswith(OPTIM)}
    whole = replace(sharding, moments=state.form.moments)
    subject = CheckpointUnderTest(
        graph=build_graph(stored_config, sharding, state.variables, state_dict.tensors),
        optimizer=OptimizerState(moments, whole.variables()),
        dtype=sharding.dtype,
        session_vocab=_session_vocab(state, stored_config, sharding),
        description=whole.summary(),
        describe_overflow=partial(overflow_advice, model_type=stored_config.model_type),
    )
    tokenizer = preferring(state_dict.tokenizer_files, state.tokenizer_files)
    tokens = choose_tokens(tokenizer, text, state_dict.config, subject.graph.most_tokens)

    tokens = tokens._replace(ids=subject.graph.as_input(tokens.ids))
    subject.graph.reference = ReferenceModel(state_dict.config, subject.graph.stacks, len(tokens.ids))

    findings = Findings(notes=[*_notes(state_dict, stored_config, sharding, optimizer), *shards_reader.notes])
    if state.manifest:
        findings.failures += _config_faults(state.manifest, stored_config)
        findings.failures += _answer_faults(state_dict, state, state.manifest)
    findings.failures += _tokenizer_faults(state_dict, state, stored_config)
    findings.failures += _session_info_faults(state)
    if named:
        findings.failures += _preset_faults(named, state_dict, whole)
        findings.failures += _epsilon_faults(named, state, stored_config, sharding)
    (findings.notes if salvage else findings.failures).extend(state.faults(stored_config, sharding))
    result = prove(subject, state_dict.tensors, source_optimizer, tokens, findings)
    for origin in (state_dict.origin, state.origin):
        origin.check_unchanged()
    return result


def _length_mismatches(config: ModelConfig, state: State, preset: AppConfig | None) -> list[ConfigMismatch]:
    """List how the graph would differ from the model at the session's sequence length, if that is known."""
    length = preset and preset.settings(config.model_type, state.layout).get("sequence_length")
    length = length or state.sequence_length
    return config.length_mismatches(length, state.form.dtype) if length else []


def _check_source(source: HfStateDict, layout: Layout) -> None:
    model_type = source.config.model_type
    check_keys(source, model_type.layout_for(Task.CLASSIFICATION) if source.config.classes else layout)
    # Where the graph ties the head, the proof itself compares the source's head with the embedding.
    check_ties(source, model_type.layout_for(Task.BARE) if model_type.head_is_tied else layout)


def _preset_faults(preset: AppConfig, source: HfStateDict, sharding: Sharding) -> Iterator[str]:
    """Yield the reasons why a session that is built from this preset could not load the checkpoint."""
    layout = sharding.layout
    target = Target(app_preset=preset)
    wanted = target.choose_layout(source.config, layout)
    if sharding.moments and target.hides_weights_behind_optimizer(layout):
        yield f"{preset.where} does not train, so its session would not know the names that optimizer state brings."
    # The two-dimensional application generates with a one-dimensional model.
    if wanted.name != layout.name and not (preset.is_two_dimensional and layout.task is Task.GENERATION):
        yield f"{preset.where} is for {wanted.name}, so its session would not load all of this {layout.name}."
    settings = preset.settings(sharding.model_type, layout)
    check_cache(settings.get("use_cache"), sharding.dtype)
    for misfit in settings.describe(settings.misfits_of_form(sharding), "the checkpoint"):
        yield f"{preset.where} does not fit: {misfit}."


def _epsilon_faults(preset: AppConfig, state: State, config: ModelConfig, sharding: Sharding) -> Iterator[str]:
    settings = preset.settings(config.model_type, sharding.layout)
    try:
        if settings.near_epsilon(config):
            with_epsilon_check(join_model(state, config, sharding), settings).run_checks()
    except GptmapError as error:
        yield str(error)


def _session_vocab(state: State, config: ModelConfig, sharding: Sharding) -> int:
    """Return the session's vocabulary size, before padding.

    Without gptmap.json it is not known exactly, so the smallest size that fits the embedding's shape is returned.
    """
    if state.manifest:
        return sharding.sizes["vocab"]
    step = sharding.mesh.tp * (TOKENS.align if config.model_type.head_is_tied else 1)
    return max(config.vocab_size, sharding.sizes["vocab"] - (step - 1))


def _config_faults(manifest: Manifest, config: ModelConfig) -> Iterator[str]:
    recorded = _defining(manifest.config)
    for key, value in _defining(config).items():
        if recorded.get(key) != value:
            yield (
                f"{manifest.path} records {key} = {recorded.get(key)!r}, and the source has {value!r}. "
                "An export would get the recorded value."
            )


def _answer_faults(source: HfStateDict, state: State, manifest: Manifest) -> Iterator[str]:
    recorded = ModelSettings(state.config_as_stored(manifest.config), state.tokenizer_files)
    for key, own, of_source in differing_answers(recorded, ModelSettings(source.config, source.tokenizer_files)):
        yield f"{key} is {own!r} in the checkpoint and {of_source!r} in the source. An export would get the first."


def _tokenizer_faults(source: HfStateDict, state: State, config: ModelConfig) -> Iterator[str]:
    difference = tokenizer_difference(source.tokenizer_files, state.tokenizer_files, config)
    if difference:
        yield f"The source's tokenizer and the checkpoint's differ: {difference}. An export would get the checkpoint's."


def _session_info_faults(state: State) -> Iterator[str]:
    try:
        if SESSION_INFO in state.training_files:
            read_json(state.training_files[SESSION_INFO])
    except GptmapError as error:
        yield f"A session cannot load this checkpoint: {error}"


def _read_moments(
    source: HfStateDict, layout: Layout, optimizer: TorchLike
) -> tuple[Mapping[str, LazyArray], Mapping[str, LazyArray], Mapping[str, float]]:
    """Return Adam's first moments, second moments and step counts, each by the names of the source's tensors."""
    check_trains(source.config.model_type)
    states: Mapping[str, ParameterState] = {}
    if not is_fresh(optimizer):
        check_not_adapted(source)
        states = read_named_adam(source, layout, optimizer).states
    states = states or {name: zero_state(name, tensor.shape) for name, tensor in source.tensors.items()}
    first = {name: state.exp_avg for name, state in states.items()}
    second = {name: state.exp_avg_sq for name, state in states.items()}
    return first, second, {name: state.step for name, state in states.items()}


def _defining(config: ModelConfig) -> dict[str, object]:
    """Return the config's sizes and the settings that affect its outputs, for comparison with another config."""
    sizes = {key: getattr(config, key) for key in config.SIZE_KEYS.values()}
    return {"model_type": config.model_type.plain_name, **sizes, **config.arithmetic()}


def _notes(
    source: HfStateDict, stored_config: ModelConfig, sharding: Sharding, optimizer: TorchLike | None
) -> Iterator[str]:
    if stored_config.vocab_size > source.config.vocab_size:
        yield "The source lacks the new tokens PAD, SEP and CLS, so their rows need only be finite."
    mismatches = source.config.mismatches(sharding.layout)
    adapted = [entry.key for entry in mismatches if entry.severity is Severity.ADAPT]
    if adapted:
        yield (
            f"This checks an adapted graph, which follows the config's {', '.join(adapted)}. "
            "The stock graph computes another model."
        )
    for entry in mismatches:
        if entry.severity is Severity.SLIGHT:
            yield f"Both sides use the stock graph's {entry.key}, {entry.graph_value}, and not the config's."
    if sharding.layout.has_two_graphs:
        yield f"This checks the {sharding.graph} 2D graph."
    if source.origin.torch_files:
        yield "The source's torch files are read by the converter's own reader, so a misread could fool both."
    if isinstance(optimizer, (str, os.PathLike)) and not is_fresh(optimizer) and not is_sharded(optimizer):
        yield "The optimizer's torch file is read by the converter's own reader, so a misread could fool both."
