"""Bringing a checkpoint and its source before the proof. Importing this imports torch."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Iterator, Mapping

import numpy as np

from gptmap.formats.stored import MemoryArray
from gptmap.graphs.stages import Setting
from gptmap.huggingface.assembling import check_ties
from gptmap.huggingface.companions import preferring
from gptmap.huggingface.configs import FoundConfig
from gptmap.huggingface.key_check import check_keys
from gptmap.huggingface.optimizer_reader import read_named_adam
from gptmap.huggingface.regularising import Source
from gptmap.huggingface.source import Reading, open_source
from gptmap.ipu.app_config import read_preset
from gptmap.ipu.checkpoint_reader import SESSION_INFO
from gptmap.ipu.feasibility import check_trains
from gptmap.ipu.sharding import OPTIM, STOCK, Sharding
from gptmap.ipu.state import State
from gptmap.ipu.target import Degrees, Target
from gptmap.kinds import PathLike, TorchLike
from gptmap.model.arithmetic import Severity, check_arithmetic
from gptmap.model.config import ModelConfig
from gptmap.model.dims import TOKENS
from gptmap.model.layout import Layout, Task
from gptmap.verification.library_loader import LibraryLoader
from gptmap.verification.moments import OptimizerState, SourceOptimizer
from gptmap.verification.proof import Subject, prove
from gptmap.verification.records import config_faults, session_info_faults
from gptmap.verification.result import Findings, Verification
from gptmap.verification.tokens import choose_tokens
from gptmap.workflows.hf_sources import check_not_adapted, is_fresh
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import PopxlLike, open_popxl


@dataclass(frozen=True)
class Trial:
    """What to run and compare, beyond the weights."""

    text: PathLike | None
    optimizer: TorchLike | None
    allow_config_mismatch: bool


def verified(checkpoint: PopxlLike, hints: Hints, model: TorchLike, reading: Reading, trial: Trial) -> Verification:
    if hints.app_config and not reading.config:
        # An application's config serves a source that has none, as it serves the checkpoint.
        reading = replace(reading, fallback_config=FoundConfig(open_popxl(checkpoint, hints).known_config()))
    loader = LibraryLoader()
    source = open_source(model, replace(reading, read_safetensors=loader))
    popxl = open_popxl(checkpoint, replace(hints, config=FoundConfig(source.config, source.companions)))
    state, layout = popxl.state, popxl.state.found.layout
    check_arithmetic(source.config.departures(layout), trial.allow_config_mismatch)
    held, sharding = state.fit(popxl.known_config(), with_optimizer=False)
    _check_source(source, layout)
    popxl.check_graph_is_known()
    optimizer = None if trial.optimizer is None else _source_optimizer(source, layout, trial.optimizer)
    loader.forget()

    subject = _subject(state, held, replace(sharding, moments=state.found.moments), source)
    tokenizer = preferring(source.companions, state.companions)
    tokens = choose_tokens(tokenizer, trial.text, source.config.vocab_size, subject.graph.most_tokens)
    findings = Findings(list(_record_faults(state, held)), list(_notes(source, held, sharding, trial)))
    findings.failures += _preset_faults(hints, source, sharding)
    (findings.notes if hints.salvage else findings.failures).extend(popxl.faults(held, sharding))
    result = prove(subject, source.tensors, optimizer, tokens, findings)
    for origin in (source.origin, state.origin):
        origin.check_unchanged()
    return result


def _check_source(source: Source, layout: Layout) -> None:
    architecture = source.config.architecture
    check_keys(source, architecture.layout_for(Task.CLASSIFICATION) if source.config.classes else layout)
    # Where the graph ties the head, the proof itself compares the source's head with the embedding.
    check_ties(source, architecture.layout_for(Task.BARE) if architecture.head_is_tied else layout)


def _preset_faults(hints: Hints, source: Source, sharding: Sharding) -> Iterator[str]:
    """A preset that is named must build a session that has the checkpoint's variables."""
    preset = read_preset(hints.app_config, hints.preset) if hints.preset else None
    if preset is None:
        return
    layout = sharding.layout
    wanted = Target(Degrees(), preset=preset).choose_layout(source.config, layout)
    # The two-dimensional application generates with a one-dimensional model.
    if wanted.name != layout.name and not (preset.is_two_dimensional and layout.task is Task.GENERATION):
        yield f"{preset.where} is for {wanted.name}, so its session would not load all of this {layout.name}."
    settings = preset.settings(sharding.architecture, layout)
    for misfit in settings.describe(settings.misfits_of_form(sharding), "the checkpoint"):
        yield f"{preset.where} does not fit: {misfit}."


def _source_optimizer(source: Source, layout: Layout, optimizer: TorchLike) -> SourceOptimizer:
    check_trains(source.config.architecture)
    if not is_fresh(optimizer):
        check_not_adapted(source)
        states = read_named_adam(source, layout, optimizer).states
        if states:
            return SourceOptimizer(
                first={name: state.exp_avg for name, state in states.items()},
                second={name: state.exp_avg_sq for name, state in states.items()},
                steps={name: state.step for name, state in states.items()},
            )
    # An optimizer that has made no step stands for zeros.
    zero = np.float32(0)
    zeros = {name: MemoryArray(name, np.broadcast_to(zero, tensor.shape)) for name, tensor in source.tensors.items()}
    return SourceOptimizer(zeros, zeros, dict.fromkeys(zeros, 0.0))


def _subject(state: State, config: ModelConfig, sharding: Sharding, source: Source) -> Subject:
    weights = {name: stored for name, stored in state.variables.items() if not name.startswith(OPTIM)}
    optimizer = OptimizerState(
        {name: stored for name, stored in state.variables.items() if name not in weights}, sharding.variables()
    )
    setting = Setting(weights, frozenset(source.tensors), sharding.mesh.tp2, is_stock=sharding.graph == STOCK)
    graph = config.architecture.load_graph()(config, setting)
    return Subject(graph, optimizer, sharding.dtype, _session_vocab(state, config, sharding), sharding.summary())


def _session_vocab(state: State, config: ModelConfig, sharding: Sharding) -> int:
    """Without a record, shapes show it only to within its padding, so take the least that has those shapes."""
    if state.manifest:
        return sharding.sizes["vocab"]
    step = sharding.mesh.tp * (TOKENS.align if config.architecture.head_is_tied else 1)
    return max(config.vocab_size, sharding.sizes["vocab"] - (step - 1))


def _record_faults(state: State, config: ModelConfig) -> Iterator[str]:
    if state.manifest:
        yield from config_faults(state.manifest.path, _defining(state.manifest.config), _defining(config))
    if SESSION_INFO in state.training_files:
        yield from session_info_faults(state.training_files[SESSION_INFO])


def _defining(config: ModelConfig) -> dict[str, object]:
    """The sizes and the arithmetic. Whether the head is tied is left out, since an export asks the weights."""
    keys = [key for key in config.declared_keys() if key != "tie_word_embeddings"]
    values = {key: getattr(config, key) for key in keys}
    spelled = {key: _in_one_spelling(value) for key, value in values.items() if isinstance(value, Mapping)}
    return {"model_type": config.architecture.model_type, **values, **spelled}


def _in_one_spelling(settings: Mapping[str, object]) -> dict[str, object]:
    return {"rope_type" if key == "type" else key: value for key, value in settings.items()}


def _notes(source: Source, held: ModelConfig, sharding: Sharding, trial: Trial) -> Iterator[str]:
    if held.vocab_size > source.config.vocab_size:
        yield "The source lacks the new tokens PAD, SEP and CLS, so their rows need only be finite."
    departures = source.config.departures(sharding.layout)
    adapted = [entry.key for entry in departures if entry.severity is Severity.ADAPT]
    if adapted:
        yield (
            f"This checks an adapted graph, which follows the config's {', '.join(adapted)}. "
            "The stock graph computes another model."
        )
    for entry in departures:
        if entry.severity is Severity.SLIGHT:
            yield f"Both sides use the stock graph's {entry.key}, {entry.graph_value}, and not the config's."
    if sharding.layout.stock_graph:
        yield f"This checks the {sharding.graph} 2D graph."
    if source.torch_files:
        yield "The source's torch files are read by the converter's own reader, so a misread could fool both."
    if isinstance(trial.optimizer, (str, os.PathLike)) and not is_fresh(trial.optimizer):
        yield "The optimizer's torch file is read by the converter's own reader, so a misread could fool both."
