"""Telling the kinds of source apart, and opening PopXL ones with their config."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.hub import local_path
from gptmap.huggingface.optimizer_reader import with_optimizer
from gptmap.huggingface.reader import read_model as read_hf_model
from gptmap.huggingface.source import Source
from gptmap.huggingface.tokenizer import tokenizer_files
from gptmap.ipu.checkpoint import find_checkpoint, read_checkpoint
from gptmap.ipu.manifest import MANIFEST
from gptmap.ipu.reader import State, read_model
from gptmap.ipu.session import read_session
from gptmap.ipu.sharding import Sharding
from gptmap.model.arithmetic import check_arithmetic
from gptmap.model.config import ModelConfig, check_size
from gptmap.model.geometry import Mesh
from gptmap.model.logical import Adam, Model
from gptmap.model.table import Layout

FRESH = "fresh"


def is_popxl(source: Any) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return hasattr(source, "get_named_tensors_data")
    path = local_path(source)
    return bool(path and find_checkpoint(path))


def hf_model(source: Source, layout: Layout, optimizer: Any, allow_config_mismatch: bool) -> Model:
    check_arithmetic(source.config, allow_config_mismatch)
    model = read_hf_model(source, layout)
    if optimizer is None:
        return model
    return with_fresh_optimizer(model) if optimizer == FRESH else with_optimizer(model, source, optimizer)


def with_fresh_optimizer(model: Model) -> Model:
    return replace(model, adam=Adam.fresh(model.weights))


@dataclass(frozen=True)
class PopxlSource:
    """A checkpoint's path or a live session, and what the user says about it."""

    source: Any
    config: Any = None
    from_tp: int | None = None
    from_tp2: int | None = None
    allow_config_mismatch: bool = False

    def open(self) -> tuple[State, ModelConfig | None]:
        given = self.config
        if given is not None and not isinstance(given, FoundConfig):
            given = read_config(given)
        state = self._state(given.config if given else None)
        tokenizer = tokenizer_files(state.origin.folder) or tokenizer_files(given.folder if given else None)
        config = given.config if given else state.manifest.config if state.manifest else None
        return replace(state, tokenizer=tokenizer), config

    def read(self, with_optimizer: bool = False) -> tuple[Model, Sharding, State]:
        state, config = self.open()
        if config is None:
            raise GptmapError(
                f"{state.where} has no {MANIFEST}, so its head count and true vocabulary are unknown.\n"
                "Name the model's config with --config (config=)."
            )
        if self.config is not None:  # a recorded config was checked when it was recorded
            check_arithmetic(config, self.allow_config_mismatch)
        config, sharding = state.fit(config, with_optimizer)
        return read_model(state, config, sharding), sharding, state

    def _state(self, config: ModelConfig | None) -> State:
        if not isinstance(self.source, (str, os.PathLike)):
            return read_session(self.source)
        path = Path(os.path.expanduser(self.source))
        if not os.fspath(self.source) or not path.exists():
            raise GptmapError(f"{os.fspath(self.source) or 'An empty path'} does not exist.")
        folders = find_checkpoint(path)
        if not folders:
            raise GptmapError(
                f"{path} is not a PopXL checkpoint: it has no {MANIFEST}, and no variables in it or in model/.\n"
                "A Hugging Face model goes through to-ipu."
            )
        return read_checkpoint(*folders, config, self._mesh())

    def _mesh(self) -> Mesh | None:
        if self.from_tp is None and self.from_tp2 is None:
            return None
        if self.from_tp is None or self.from_tp2 is None:
            raise GptmapError("Pass both --from-tp and --from-tp2: headerless files show neither.")
        tp = check_size("--from-tp", self.from_tp, limits.HEADS)
        return Mesh(tp, check_size("--from-tp2", self.from_tp2, limits.HEADS))
