"""Finding out which model a checkpoint holds, from what it records and what the user says."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Callable, Mapping

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.huggingface.configs import FoundConfig
from gptmap.huggingface.tokenizer import special_ids, with_counted_tokens
from gptmap.ipu.app_config import AppConfig, read_preset, read_presets
from gptmap.ipu.manifest import Manifest
from gptmap.ipu.state import State
from gptmap.kinds import ConfigLike, PathLike
from gptmap.model.architecture import Architecture
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Mesh
from gptmap.spelling import option
from gptmap.workflows.preset_choice import Fit, best_fitting, fit_of

NEW_TOKEN_KEYS = ("pad_token_id", "sep_token_id", "cls_token_id")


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


@dataclass(frozen=True)
class Unread:
    """A checkpoint or a session, before a config gives shapes to any headerless files."""

    where: str
    manifest: Manifest | None
    folder: Path | None
    architecture: Callable[[], Architecture]
    state: Callable[[ModelConfig | None, Mesh | None], State]


class Identifier:
    """Says which model a checkpoint holds: the given config, else the recorded one, else a preset's."""

    def __init__(self, unread: Unread, hints: Hints, companions: Mapping[str, Path], given: FoundConfig | None) -> None:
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
        shapes, name_one = f"the shapes of {self._unread.where}", f"Name one with {option(option_name)}"
        if fitting:
            raise GptmapError(f"Several presets in {file} fit {shapes}.\n{name_one}: {', '.join(fitting)}.")
        raise GptmapError(f"No preset in {file} fits {shapes}.\n{name_one} to see why: {', '.join(presets)}.")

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
        return fit_of(settings, state.held_config(as_held(config, state)), state)


def as_held(config: ModelConfig, state: State) -> ModelConfig:
    """A classifier's vocabulary may be given with its new tokens or without."""
    recorded = state.manifest.config if state.manifest else None
    if recorded is None:
        return with_counted_tokens(config, state.companions) if state.found.layout.classifies else config
    base_vocab = recorded.vocab_without_new_tokens
    if recorded.has_new_tokens and not config.has_new_tokens and config.vocab_size in (base_vocab, recorded.vocab_size):
        marks = {key: recorded.other[key] for key in NEW_TOKEN_KEYS if key in recorded.other}
        return config.updated(vocab_size=recorded.vocab_size, **marks)
    return config
