"""Opening a PopXL checkpoint or session."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Union, get_args

from gptmap.errors import GptmapError, warn
from gptmap.huggingface.companions import companions_in, preferring
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.folders import local_path
from gptmap.huggingface.regularising import warn_of_odd_labels
from gptmap.huggingface.tokenizer import count_tokens
from gptmap.ipu.checkpoint_reader import find_checkpoint, read_checkpoint
from gptmap.ipu.joining import joined_model
from gptmap.ipu.manifest import MANIFEST
from gptmap.ipu.session import Session, read_session
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.soundness import dropped_rows_fault, mixture_fault, stale_fault
from gptmap.ipu.state import State
from gptmap.kinds import Graph, PathLike, check_choice
from gptmap.model.arithmetic import Departure, Severity, check_arithmetic, check_possible
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Mesh
from gptmap.model.logical import Model
from gptmap.model.rows import Role
from gptmap.spelling import option
from gptmap.workflows.identifying import Hints, Identifier, Unread, as_held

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
class PopxlSource:
    state: State
    config: ModelConfig | None
    config_is_recorded: bool
    hints: Hints

    @property
    def salvage(self) -> bool:
        return self.hints.salvage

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
        self.check_graph_is_known()
        for fault in self.faults(config, sharding):
            if not self.salvage:
                raise GptmapError(f"{fault}\nTo take it as it is all the same, pass {option('salvage', True)}.")
            warn(fault)
        return joined_model(self.state, config, sharding, keep_entries=stock_mesh == sharding.mesh), sharding

    def check_graph_is_known(self) -> None:
        self.state.check_graph_is_known(self.hints.option_prefix + "graph")

    def faults(self, config: ModelConfig, sharding: Sharding) -> list[str]:
        """Why this may not be the model that was trained. The arguments are what `state.fit` gives."""
        state = self.state
        faults = [stale_fault(state), mixture_fault(state)]
        # gptmap.json shows what is padding, unless a session has trained the files beside it.
        may_have_grown = state.manifest is None or state.is_mapped_folder
        if may_have_grown:
            faults.append(dropped_rows_fault(state, config, sharding))
        if state.manifest is None or self.hints.tokenizer:
            faults.append(_dropped_tokens_fault(state, config, sharding))
        return [fault for fault in faults if fault]


def _dropped_tokens_fault(state: State, config: ModelConfig, sharding: Sharding) -> str | None:
    embedding = next(weight for weight in sharding.table if weight.role is Role.WORD_EMBEDDING)
    tokens, vocab = count_tokens(state.companions), config.vocab_size
    if min(tokens, sharding.geometry(embedding).rows.padded) <= vocab:
        return None
    return (
        f"The tokenizer has {tokens} tokens and the config {vocab}, so rows of {state.where} that the tokenizer names "
        "would be dropped as padding. Give the run's own tokenizer, and a config with its vocab_size."
    )


def open_popxl(source: PopxlLike, hints: Hints) -> PopxlSource:
    graph_option = hints.option_prefix + "graph"
    check_choice(graph_option, hints.graph, get_args(Graph))
    given = None if hints.config is None else read_config(hints.config)
    unread = _unread(source)
    if not (given or unread.manifest or hints.app_config):
        given = hints.fallback_config
    companions = _companions(unread, hints, given)
    config, mesh = Identifier(unread, hints, companions, given).model_and_mesh()

    state = unread.state(config, mesh)
    _check_mesh(state, hints.mesh())
    state = state.with_graph(hints.graph, graph_option)
    state = replace(state, companions=companions, origin=state.origin.including(*(given.files if given else ())))
    is_recorded = bool(unread.manifest) and not given
    return PopxlSource(state, config and as_held(config, state), is_recorded, hints)


def _companions(unread: Unread, hints: Hints, given: FoundConfig | None) -> dict[str, Path]:
    """A tokenizer that was named wins over the checkpoint's own, and that over one beside the config."""
    found = given or hints.fallback_config
    beside_config = found.companions if found else {}
    return preferring(hints.tokenizer, preferring(companions_in(unread.folder), beside_config))


def _check_mesh(state: State, stated: Mesh | None) -> None:
    found = state.found.mesh
    if stated and (stated.tp, stated.tp2) != (found.tp, found.tp2):
        raise GptmapError(f"{state.where} has tp {found.tp} and tp2 {found.tp2}, not {stated.tp} and {stated.tp2}.")


def _unread(source: PopxlLike) -> Unread:
    if not isinstance(source, (str, os.PathLike)):
        state = read_session(source)
        return Unread(state.where, None, None, lambda: state.found.architecture, lambda config, mesh: state)
    path = Path(os.path.expanduser(source))
    if not os.fspath(source) or not path.exists():
        raise GptmapError(f"{os.fspath(source) or 'An empty path'} does not exist.")
    files = read_checkpoint(path)
    return Unread(str(files.root), files.manifest, files.root, lambda: files.architecture, files.state)
