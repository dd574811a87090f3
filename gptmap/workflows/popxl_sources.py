"""Opening a PopXL checkpoint or session, and finding out which model it holds."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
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
from gptmap.workflows.preset_choice import Fit, best_fitting, fit_of

PopxlLike = Union[PathLike, Session]


def is_popxl(source: object) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return hasattr(source, "get_named_tensors_data")
    path = local_path(source)
    return bool(path and find_checkpoint(path))


def has_manifest(source: object) -> bool:
    folders = _folders(source)
    return folders is not None and (folders[0] / MANIFEST).exists()


def has_headerless_files(source: object) -> bool:
    folders = _folders(source)
    return folders is not None and any(folders[1].glob("*.npy"))


def _folders(source: object) -> tuple[Path, Path] | None:
    return find_checkpoint(Path(os.path.expanduser(source))) if isinstance(source, (str, os.PathLike)) else None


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
    graph_option = hints.option_prefix + "graph"
    check_choice(graph_option, hints.graph, get_args(Graph))
    given = None if hints.config is None else read_config(hints.config)
    unread = _unread(source)
    if not (given or unread.manifest or hints.app_config):
        given = hints.fallback_config
    companions = _companions(unread, hints, given)
    config, mesh = _Describer(unread, hints, companions, given).model_and_mesh()

    state = unread.state(config, mesh)
    _check_mesh(state, hints.mesh())
    state = state.with_graph(hints.graph, graph_option)
    state = replace(state, companions=companions, origin=state.origin.including(*(given.files if given else ())))
    warn_if_stale(state)
    return PopxlSource(
        state, config and _as_held(config, state), config_is_recorded=bool(unread.manifest) and not given
    )


def _companions(unread: _Unread, hints: Hints, given: FoundConfig | None) -> dict[str, Path]:
    """A tokenizer that was named wins over the checkpoint's own, and that over one beside the config."""
    found = given or hints.fallback_config
    beside_config = found.companions if found else {}
    return preferring(hints.tokenizer, preferring(companions_in(unread.folder), beside_config))


def _check_mesh(state: State, stated: Mesh | None) -> None:
    found = state.found.mesh
    if stated and (stated.tp, stated.tp2) != (found.tp, found.tp2):
        raise GptmapError(f"{state.where} has tp {found.tp} and tp2 {found.tp2}, not {stated.tp} and {stated.tp2}.")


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


class _Describer:
    """Says which model a checkpoint holds: the given config, else the recorded one, else a preset's."""

    def __init__(
        self, unread: _Unread, hints: Hints, companions: Mapping[str, Path], given: FoundConfig | None
    ) -> None:
        self._unread, self._hints, self._companions = unread, hints, companions
        described = given or unread.manifest
        self._config = described.config if described else None

    def model_and_mesh(self) -> tuple[ModelConfig | None, Mesh | None]:
        """The mesh is for headerless files."""
        mesh, preset = self._hints.mesh(), self._preset()
        if preset is None:
            return self._config, mesh
        settings = preset.settings(self._architecture)
        config = self._config or settings.model_config(self._architecture).updated(**special_ids(self._companions))
        settings.check_model(config)
        if mesh is None and self._unread.manifest is None:
            mesh = settings.mesh
        return config, mesh

    @cached_property
    def _architecture(self) -> Architecture:
        return self._config.architecture if self._config else self._unread.architecture()

    def _preset(self) -> AppConfig | None:
        file, name, option_name = self._hints.app_config, self._hints.preset, self._hints.option_prefix + "preset"
        if file is None or name is not None:
            return read_preset(file, name, option_name)
        presets = read_presets(file)
        if self._unread.manifest:
            return None
        fitting = best_fitting({name: self._fit(preset) for name, preset in presets.items()})
        if len(fitting) == 1:
            return presets[fitting[0]]
        problem = f"Several presets in {file} fit" if fitting else f"No preset in {file} fits"
        raise GptmapError(
            f"{problem} the shapes of {self._unread.where}.\n"
            f"Name one with {option(option_name)}: {', '.join(fitting or presets)}."
        )

    def _fit(self, preset: AppConfig) -> Fit:
        try:
            settings = preset.settings(self._architecture)
            if self._config and settings.misfits(self._config):
                return Fit.NONE
            config = settings.model_config(self._architecture)
            state = self._unread.state(config, self._hints.mesh() or settings.mesh)
        except GptmapError:
            return Fit.NONE
        state = replace(state, companions=self._companions)
        return fit_of(settings, state.held_config(_as_held(config, state)), state)
