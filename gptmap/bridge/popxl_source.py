"""Opening a PopXL checkpoint or session, and finding out which model it holds."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, Mapping, Union, get_args

from gptmap import limits
from gptmap.classifier import warn_of_odd_labels, with_vocabulary_of_state
from gptmap.errors import GptmapError, option, warn
from gptmap.formats.tokenizer_files import preferring, tokenizer_files_in
from gptmap.formats.tokenizer_json import count_tokens, special_ids
from gptmap.huggingface.configs import ModelDescription, read_config
from gptmap.huggingface.tokenizer import read_tokenizer
from gptmap.ipu.app_config import AppConfig, AppSettings, read_preset, read_presets
from gptmap.ipu.checkpoint import RawState, read_checkpoint
from gptmap.ipu.join import join_model
from gptmap.ipu.manifest import MANIFEST
from gptmap.ipu.session import Session, read_session
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.soundness import dropped_rows_fault, mixture_fault, stale_fault
from gptmap.ipu.state import State
from gptmap.kinds import Arguments, ConfigLike, GraphName, PathLike, TokenizerLike, check_choice, options_of
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Mesh
from gptmap.model.mismatches import ConfigMismatch, Severity, check_arithmetic, check_possible
from gptmap.model.table import Layout, Role
from gptmap.model.unsharded import Model

PopxlLike = Union[PathLike, Session]


@dataclass(frozen=True)
class CheckpointOptions:
    """The options that describe a checkpoint.

    They are needed because the variables' shapes show neither the head count nor the vocabulary size before padding.
    """

    config: ConfigLike | ModelDescription | None = None
    app_config: PathLike | None = None
    preset: str | None = None
    from_tp: int | None = None
    from_tp2: int | None = None
    graph: str | None = None
    tokenizer: TokenizerLike | None = None  # in place of the checkpoint's own
    fallback_config: ModelDescription | None = None
    salvage: bool = False  # read a state that is stale, mixed or larger than its config
    option_prefix: str = ""  # "from_" where `graph` and `preset` themselves describe a destination

    def refuse_for_hugging_face(self) -> None:
        names = ("app_config", "preset", "from_tp", "from_tp2", "graph")
        given = " and ".join(option(name) for name in names if getattr(self, name) is not None)
        if given:
            raise GptmapError(f"{given} can only describe a PopXL checkpoint, and this is a Hugging Face model.")

    def mesh(self) -> Mesh | None:
        if self.from_tp is None and self.from_tp2 is None:
            return None
        if self.from_tp is None or self.from_tp2 is None:
            raise GptmapError(f"Pass both {option('from_tp')} and {option('from_tp2')}: headerless files show neither.")
        tp = limits.check_size(option("from_tp"), self.from_tp, limits.HEADS)
        return Mesh.of(tp, limits.check_size(option("from_tp2"), self.from_tp2, limits.HEADS))


def input_options(arguments: Arguments, app_config: PathLike | None = None) -> CheckpointOptions:
    """Collect the options that describe the input checkpoint, from arguments such as `from_graph` and `from_preset`."""
    own = {"graph": arguments["from_graph"], "preset": arguments.get("from_preset"), "app_config": app_config}
    return options_of(CheckpointOptions, arguments, **own, option_prefix="from_")


def _matched_to(config: ModelConfig, state: State) -> ModelConfig:
    recorded = state.manifest.config if state.manifest else None
    return with_vocabulary_of_state(config, state.layout, recorded, state.tokenizer_files)


@dataclass(frozen=True)
class PopxlSource(State):
    """An opened checkpoint or session, with the config of its model if that is known."""

    config: ModelConfig | None = None
    config_is_recorded: bool = False
    options: CheckpointOptions = field(default_factory=CheckpointOptions)
    settings: AppSettings | None = None  # of the preset that saved it, if that is known
    config_is_a_presets: bool = False  # it then has no labels, and only guesses at the special tokens

    def known_config(self) -> ModelConfig:
        if self.config is None:
            raise GptmapError(
                f"{self.where} has no {MANIFEST}, so its head count and true vocabulary are unknown.\n"
                f"Name the model's config with {option('config')}, or the application's with {option('app_config')}."
            )
        return self.config

    def check_config(self, allow_mismatch: bool) -> None:
        self._check_agrees_with_record()
        check_arithmetic(self.new_mismatches(), allow_mismatch)
        config = self.known_config()
        if not self.config_is_recorded and self.layout.classifies and config.default_layout.classifies:
            warn_of_odd_labels(self.config_as_stored(config))

    def check_possible(self) -> None:
        """Refuse a checkpoint whose config contradicts gptmap.json, or has a setting that gptmap never supports."""
        self._check_agrees_with_record()
        check_possible(self.new_mismatches())

    def _check_agrees_with_record(self) -> None:
        if self.manifest:
            self.manifest.check_arithmetic(self.known_config())

    def new_mismatches(self) -> list[ConfigMismatch]:
        """List the unsupported settings of a config that the user has given for this checkpoint.

        The config in gptmap.json is not checked again.
        """
        return [] if self.config_is_recorded else self.mismatches(self.layout)

    def mismatches(self, layout: Layout) -> list[ConfigMismatch]:
        """List the settings of the config that the stock graph does not support.

        A setting that an older gptmap accepted is left out, so that checkpoints which it wrote still open.
        """
        manifest = self.manifest
        recorded = manifest.config.mismatches(self.layout) if manifest else []
        accepted = [entry for entry in recorded if entry.severity is Severity.REFUSE]
        return [entry for entry in self.known_config().mismatches(layout) if entry not in accepted]

    def read(self, with_optimizer: bool = False, stock_mesh: Mesh | None = None) -> tuple[Model, Sharding]:
        """Check the checkpoint, and return its unsharded model and its sharding.

        Pass `stock_mesh` when resharding for the stock two-dimensional graph. It has the new degrees.
        """
        config, sharding = self.fit_to_model(self.known_config(), with_optimizer)
        self.check_graph_is_known()
        for fault in self.faults(config, sharding):
            if not self.options.salvage:
                raise GptmapError(f"{fault}\nTo take it as it is all the same, pass {option('salvage', True)}.")
            warn(fault)
        model = join_model(self, config, sharding, keep_bias_rows=stock_mesh == sharding.mesh)
        if model.adam and mixture_fault(self):
            model = replace(model, adam=replace(model.adam, is_mixed=True))
        return model, sharding

    def check_graph_is_known(self) -> None:
        self.check_graphs_agree(self.options.option_prefix + "graph")

    def faults(self, config: ModelConfig, sharding: Sharding) -> list[str]:
        """List the signs that this checkpoint is out of date, mixes two saves, or is larger than its config says."""
        # gptmap.json does not vouch for the padding, since a session may have saved over the files beside it.
        faults = [stale_fault(self), mixture_fault(self), dropped_rows_fault(self, config, sharding)]
        if self.manifest is None or self.options.tokenizer:
            faults.append(_dropped_tokens_fault(self, config, sharding))
        return [fault for fault in faults if fault]


def remembered_model(session: object) -> ModelDescription | None:
    """Return the config that gptmap attached to a session when it filled or created it, or None."""
    description = getattr(session, "_model_description", None)
    return description if isinstance(description, ModelDescription) else None


def remember_model(session: Any, model: Model) -> None:
    if remembered_model(session):
        session._model_description = ModelDescription(model.config, model.tokenizer_files)


def read_state(source: PopxlLike) -> RawState:
    """Read the headers of a checkpoint, or fetch the variables of a live session."""
    return read_checkpoint(source) if isinstance(source, (str, os.PathLike)) else read_session(source)


def open_popxl(source: PopxlLike, options: CheckpointOptions) -> PopxlSource:
    """Open a checkpoint or a session, and find out which model it holds."""
    return identify_model(read_state(source), options, remembered_model(source))


def identify_model(raw: RawState, options: CheckpointOptions, remembered: ModelDescription | None) -> PopxlSource:
    """Find the model config of a checkpoint or a session.

    The user's config is preferred, then the one in gptmap.json, and then a preset's. `remembered` is any config that
    gptmap has attached to a live session.
    """
    graph_option = options.option_prefix + "graph"
    check_choice(graph_option, options.graph, get_args(GraphName))
    named_tokenizer = {} if options.tokenizer is None else read_tokenizer(options.tokenizer)
    given = None if options.config is None else read_config(options.config)
    if not (given or raw.manifest or options.app_config):
        given = remembered or options.fallback_config
    # A tokenizer that was named wins over the checkpoint's own, and that over one beside the config.
    beside = given or options.fallback_config
    own_files = preferring(tokenizer_files_in(raw.origin.folder), beside.tokenizer_files if beside else {})
    tokenizer_files = preferring(named_tokenizer, own_files)
    described = given or raw.manifest
    config = described.config if described else None
    mesh = options.mesh()
    preset = _choose_preset(raw, options, config, tokenizer_files)
    settings = None
    if preset:
        model_type = config.model_type if config else raw.model_type
        settings = preset.settings(model_type)
        config = config or settings.model_config(model_type).updated(**special_ids(tokenizer_files))
        settings.check_model(config)
        if mesh is None and raw.manifest is None:
            mesh = settings.mesh
    state = raw.state(config, mesh)
    _check_mesh(state, options.mesh())
    state = state.with_graph(options.graph, graph_option)
    state = replace(
        state, tokenizer_files=tokenizer_files, origin=state.origin.including(*(given.files if given else ()))
    )
    return PopxlSource(
        **vars(state),
        config=config and _matched_to(config, state),
        config_is_recorded=given is remembered if given else bool(raw.manifest),
        options=options,
        settings=settings,
        config_is_a_presets=described is None,
    )


class PresetFit(IntEnum):
    NONE = 0
    SHAPES = 1
    SHAPES_AND_DEGREES = 2


def _choose_preset(
    raw: RawState, options: CheckpointOptions, config: ModelConfig | None, tokenizer_files: Mapping[str, Path]
) -> AppConfig | None:
    """Return the preset that the user named or, if none was named, the one that fits the variables' shapes best."""
    file = options.app_config
    option_name = options.option_prefix + "preset"
    if file is None or options.preset is not None:
        return read_preset(file, options.preset, option_name)
    presets = read_presets(file)
    if raw.manifest:
        return None
    fits = {name: _try_preset(preset, raw, options, config, tokenizer_files) for name, preset in presets.items()}
    best = max(fits.values(), default=PresetFit.NONE)
    fitting = [name for name, fit in fits.items() if fit is best and fit is not PresetFit.NONE]
    if len(fitting) == 1:
        return presets[fitting[0]]
    shapes = f"the shapes of {raw.where}"
    name_one = f"Name one with {option(option_name)}"
    if fitting:
        raise GptmapError(f"Several presets in {file} fit {shapes}.\n{name_one}: {', '.join(fitting)}.")
    raise GptmapError(f"No preset in {file} fits {shapes}.\n{name_one} to see why: {', '.join(presets)}.")


def _try_preset(
    preset: AppConfig,
    raw: RawState,
    options: CheckpointOptions,
    given: ModelConfig | None,
    tokenizer_files: Mapping[str, Path],
) -> PresetFit:
    try:
        model_type = given.model_type if given else raw.model_type
        settings = preset.settings(model_type)
        if given and settings.misfits(given):
            return PresetFit.NONE
        config = settings.model_config(model_type)
        state = replace(raw.state(config, options.mesh() or settings.mesh), tokenizer_files=tokenizer_files)
        config, sharding = state.fit_to_model(_matched_to(config, state), with_optimizer=False)
        check_possible(config.mismatches(sharding.layout))
    except GptmapError:
        return PresetFit.NONE
    has_spare_rows = any(sharding.sizes[name] != size for name, size in config.sizes.items())
    if has_spare_rows:
        return PresetFit.NONE
    mesh = settings.mesh if sharding.layout.two_dimensional else replace(settings.mesh, tp2=1)
    return PresetFit.SHAPES_AND_DEGREES if sharding.mesh == mesh else PresetFit.SHAPES


def _dropped_tokens_fault(state: State, config: ModelConfig, sharding: Sharding) -> str | None:
    embedding = next(weight for weight in sharding.table if weight.role is Role.WORD_EMBEDDING)
    tokens = count_tokens(state.tokenizer_files)
    vocab = config.vocab_size
    if min(tokens, sharding.geometry(embedding).rows.padded) <= vocab:
        return None
    return (
        f"The tokenizer has {tokens} tokens and the config {vocab}, so rows of {state.where} that the tokenizer names "
        "would be dropped as padding. Give the run's own tokenizer, and a config with its vocab_size."
    )


def _check_mesh(state: State, stated: Mesh | None) -> None:
    actual = state.form.mesh
    if stated and (stated.tp, stated.tp2) != (actual.tp, actual.tp2):
        raise GptmapError(f"{state.where} has tp {actual.tp} and tp2 {actual.tp2}, not {stated.tp} and {stated.tp2}.")
