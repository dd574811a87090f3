"""Opening a PopXL checkpoint or session, and finding out which model it holds."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, Mapping, Union, get_args

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.huggingface.companions import companions_in, preferring
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.folders import local_path
from gptmap.huggingface.regularising import warn_of_odd_labels
from gptmap.huggingface.tokenizer import special_ids, with_counted_tokens
from gptmap.ipu.app_config import AppConfig, read_preset, read_presets
from gptmap.ipu.checkpoint_reader import find_checkpoint, read_checkpoint, warn_if_stale
from gptmap.ipu.fitting import fit
from gptmap.ipu.joining import joined_model
from gptmap.ipu.manifest import MANIFEST, Manifest
from gptmap.ipu.session import Session, read_session
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.state import State
from gptmap.kinds import ConfigLike, Graph, PathLike, check_choice
from gptmap.model.architecture import Architecture
from gptmap.model.arithmetic import Departure, Severity, check_arithmetic, check_possible
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Mesh
from gptmap.model.logical import Model
from gptmap.spelling import option

PopxlLike = Union[PathLike, Session]


def is_popxl(source: object) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return hasattr(source, "get_named_tensors_data")
    path = local_path(source)
    return bool(path and find_checkpoint(path))


def has_manifest(source: object) -> bool:
    folders = find_checkpoint(Path(os.path.expanduser(source))) if isinstance(source, (str, os.PathLike)) else None
    return folders is not None and (folders[0] / MANIFEST).exists()


@dataclass(frozen=True)
class Hints:
    """What the user says about a checkpoint, whose own files show neither its heads nor its true vocabulary."""

    config: ConfigLike | FoundConfig | None = None
    app_config: PathLike | None = None
    preset: str | None = None
    from_tp: int | None = None
    from_tp2: int | None = None
    graph: str | None = None
    tokenizer: Mapping[str, Path] = field(default_factory=dict)  # in place of the checkpoint's own
    fallback_config: FoundConfig | None = None
    option_prefix: str = ""  # "from_" where `graph` and `preset` themselves describe a destination

    def mesh(self) -> Mesh | None:
        if self.from_tp is None and self.from_tp2 is None:
            return None
        if self.from_tp is None or self.from_tp2 is None:
            raise GptmapError(f"Pass both {option('from_tp')} and {option('from_tp2')}: headerless files show neither.")
        tp = limits.check_size(option("from_tp"), self.from_tp, limits.HEADS)
        return Mesh.of(tp, limits.check_size(option("from_tp2"), self.from_tp2, limits.HEADS))


@dataclass(frozen=True)
class PopxlSource:
    state: State
    config: ModelConfig | None
    config_is_recorded: bool

    def known_config(self) -> ModelConfig:
        if self.config is None:
            raise GptmapError(
                f"{self.state.where} has no {MANIFEST}, so its head count and true vocabulary are unknown.\n"
                f"Name the model's config with {option('config')}, or the application's with {option('app_config')}."
            )
        return self.config

    def check_config(self, allow_mismatch: bool) -> None:
        check_arithmetic(self._new_departures(), allow_mismatch)
        config = self.known_config()
        if not self.config_is_recorded and self.state.found.layout.classifies and config.default_layout.classifies:
            warn_of_odd_labels(self.state.held_config(config))

    def check_possible(self) -> None:
        """For commands that run no graph and write nothing."""
        check_possible(self._new_departures())

    def _new_departures(self) -> list[Departure]:
        """What gptmap.json records was checked when it was recorded, perhaps by a release that accepted more."""
        config, layout, manifest = self.known_config(), self.state.found.layout, self.state.manifest
        if self.config_is_recorded:
            return []
        recorded = manifest.config.departures(layout) if manifest else []
        accepted = [entry for entry in recorded if entry.severity is Severity.REFUSE]
        return [entry for entry in config.departures(layout) if entry not in accepted]

    def read(self, with_optimizer: bool = False, stock_mesh: Mesh | None = None) -> tuple[Model, Sharding]:
        """`stock_mesh` is the destination's, if that is for the stock graph."""
        config, sharding = self.state.fit(self.known_config(), with_optimizer)
        return joined_model(self.state, config, sharding, keep_entries=stock_mesh == sharding.mesh), sharding


@dataclass(frozen=True)
class _Unread:
    """A checkpoint or a session, before a config gives shapes to any headerless files."""

    where: str
    manifest: Manifest | None
    folder: Path | None
    architecture: Callable[[], Architecture]
    state: Callable[[ModelConfig | None, Mesh | None], State]


def open_popxl(source: PopxlLike, hints: Hints) -> PopxlSource:
    check_choice(hints.option_prefix + "graph", hints.graph, get_args(Graph))
    given = None if hints.config is None else read_config(hints.config)
    unread, mesh = _unread(source), hints.mesh()
    manifest = unread.manifest
    if not (given or manifest or hints.app_config):
        given = hints.fallback_config
    beside = given or hints.fallback_config
    companions = preferring(companions_in(unread.folder), beside.companions if beside else {})
    companions = preferring(hints.tokenizer, companions)
    config = given.config if given else manifest.config if manifest else None

    preset, preset_mesh = _preset(unread, hints, config, companions), None
    if preset:
        architecture = config.architecture if config else unread.architecture()
        settings = preset.settings(architecture)
        config = config or settings.model_config(architecture).updated(**special_ids(companions))
        settings.check_model(config)
        preset_mesh = None if manifest else settings.mesh
    state = unread.state(config, mesh or preset_mesh)
    if mesh and (mesh.tp, mesh.tp2) != (state.found.mesh.tp, state.found.mesh.tp2):
        found = state.found.mesh
        raise GptmapError(f"{state.where} has tp {found.tp} and tp2 {found.tp2}, not {mesh.tp} and {mesh.tp2}.")
    state = state.with_graph(hints.graph, hints.option_prefix + "graph")
    state = replace(state, companions=companions, origin=state.origin.including(*(given.files if given else ())))
    warn_if_stale(state)
    return PopxlSource(state, config and _as_held(config, state), config_is_recorded=bool(manifest) and not given)


def _unread(source: PopxlLike) -> _Unread:
    if not isinstance(source, (str, os.PathLike)):
        state = read_session(source)
        return _Unread(state.where, None, None, lambda: state.found.architecture, lambda config, mesh: state)
    path = Path(os.path.expanduser(source))
    if not os.fspath(source) or not path.exists():
        raise GptmapError(f"{os.fspath(source) or 'An empty path'} does not exist.")
    files = read_checkpoint(path)
    return _Unread(str(files.root), files.manifest, files.root, lambda: files.architecture, files.state)


def _as_held(config: ModelConfig, state: State) -> ModelConfig:
    """A classifier's vocabulary may be given with its new tokens or without."""
    recorded = state.manifest.config if state.manifest else None
    if recorded is None:
        return with_counted_tokens(config, state.companions) if state.found.layout.classifies else config
    base_vocab = recorded.vocab_without_new_tokens
    if recorded.has_new_tokens and not config.has_new_tokens and config.vocab_size in (base_vocab, recorded.vocab_size):
        return config.updated(vocab_size=base_vocab).with_new_tokens()
    return config


def _preset(
    unread: _Unread, hints: Hints, config: ModelConfig | None, companions: Mapping[str, Path]
) -> AppConfig | None:
    preset_option = hints.option_prefix + "preset"
    if hints.app_config is None or hints.preset is not None:
        return read_preset(hints.app_config, hints.preset, preset_option)
    presets = read_presets(hints.app_config)
    if unread.manifest:
        return None
    architecture = config.architecture if config else unread.architecture()
    fits = {name: _fit_of(preset, architecture, unread, hints.mesh(), companions) for name, preset in presets.items()}
    best = [name for name, score in fits.items() if score and score == max(fits.values())]
    if len(best) == 1:
        return presets[best[0]]
    problem = f"Several presets in {hints.app_config} fit" if best else f"No preset in {hints.app_config} fits"
    raise GptmapError(
        f"{problem} the shapes of {unread.where}.\nName one with {option(preset_option)}: {', '.join(best or presets)}."
    )


def _fit_of(
    preset: AppConfig, architecture: Architecture, unread: _Unread, mesh: Mesh | None, companions: Mapping[str, Path]
) -> int:
    """0 if the preset's model does not have these shapes, 1 if it does, and 2 if the preset has their degrees too."""
    try:
        settings = preset.settings(architecture)
        config = settings.model_config(architecture)
        state = replace(unread.state(config, mesh or settings.mesh), companions=companions)
        config = state.held_config(_as_held(config, state))
        sharding = fit(replace(state.found, moments=None), state.variables, config, state.where)
    except GptmapError:
        return 0
    if any(sharding.sizes[name] != size for name, size in config.sizes.items()):
        return 0
    tp2 = settings.mesh.tp2 if sharding.layout.two_dimensional else 1
    return 2 if sharding.mesh == replace(settings.mesh, tp2=tp2) else 1
