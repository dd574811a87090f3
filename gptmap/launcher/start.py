"""The model that a launched script starts from, and how it is converted for a session."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping, Union, cast

from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, PopxlSource, open_popxl
from gptmap.bridge.preparation import is_fresh, model_for_ipu
from gptmap.bridge.session_loader import SessionLoader, SessionPlan
from gptmap.classifier import with_counted_tokens
from gptmap.errors import GptmapError, option
from gptmap.formats.documents import read_json
from gptmap.huggingface.configs import ModelDescription, read_named_model_or_config
from gptmap.huggingface.optimizer_reader import open_optimizer
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.huggingface.tokenizer import read_tokenizer
from gptmap.ipu.checkpoint import SESSION_INFO, is_popxl
from gptmap.ipu.sharding import Sharding
from gptmap.kinds import ConfigLike, PathLike, TorchLike, TransformersConfig
from gptmap.model.config import ModelConfig
from gptmap.model.table import Layout
from gptmap.presets import PRESETS

Source = Union[HfStateDict, PopxlSource, ModelDescription]  # a config alone stands for random weights


@dataclass(frozen=True, eq=False)
class Start:
    """A model that can fill a session, with the optimizer state that goes with it."""

    source: Source
    checkpoint_options: CheckpointOptions
    optimizer: TorchLike | None = None
    requantize: bool = False

    @property
    def description(self) -> ModelDescription:
        """The model's config and tokenizer files."""
        source = self.source
        if isinstance(source, PopxlSource):
            return ModelDescription(source.config_as_stored(source.known_config()), source.tokenizer_files)
        return ModelDescription(source.config, source.tokenizer_files)

    @property
    def sharding(self) -> Sharding | None:
        """The model's layout, degrees and dtype if it is a PopXL checkpoint, and otherwise None."""
        return self.source.form if isinstance(self.source, PopxlSource) else None

    @property
    def sequence_length(self) -> int | None:
        """The sequence length that the model's PopXL checkpoint records, if there is one."""
        return self.source.sequence_length if isinstance(self.source, PopxlSource) else None

    def config_for(self, layout: Layout) -> ModelConfig:
        description = self.description
        return (
            with_counted_tokens(description.config, description.tokenizer_files)
            if layout.classifies
            else description.config
        )

    def adam_settings(self, layout: Layout) -> Mapping[str, Any]:
        """Return the settings of the optimizer that the run starts with, under torch's keys.

        The result is empty if unknown.
        """
        source = self.source
        if is_fresh(self.optimizer):
            return {}
        if isinstance(source, HfStateDict) and self.optimizer is not None:
            adam = model_for_ipu(source, layout, self.optimizer).adam
            return adam.groups[0] if adam and adam.groups else {}
        if isinstance(source, PopxlSource) and source.layout.task is layout.task:
            manifest = source.manifest
            return manifest.groups[0] if manifest and manifest.groups else {}
        return {}

    @property
    def run_folder(self) -> PathLike | None:
        """The path from which the optimizer's state is read, or None if it is not read from disk."""
        is_stored = isinstance(self.optimizer, (str, os.PathLike)) and not is_fresh(self.optimizer)
        return cast(PathLike, self.optimizer) if is_stored else None

    def planned_steps(self) -> int | None:
        """Return `max_steps` from the Trainer's checkpoint that this run continues, if that has not been reached."""
        if not (self.run_folder and isinstance(self.source, HfStateDict)):
            return None
        state = open_optimizer(self.run_folder, self.source).trainer_state or {}
        total = state.get("max_steps")
        return total if isinstance(total, int) and total > state["global_step"] else None

    def from_checkpoint(self, checkpoint: PopxlLike) -> Start:
        """Open a checkpoint that the script loads.

        If it has no gptmap.json, it is given the launched model's config.
        """
        options = replace(self.checkpoint_options, config=None, fallback_config=self.description)
        return replace(self, source=open_popxl(checkpoint, options), optimizer=None)

    def run_file(self, name: str, layout: Layout) -> Path | None:
        """Return the path of a file in the starting checkpoint, such as `dataloader.bin`.

        Return None if that checkpoint was trained for a different task than the script's.
        """
        source = self.source
        if isinstance(source, PopxlSource) and source.layout.task is layout.task:
            return source.training_files.get(name)
        return None

    def session_info(self, layout: Layout) -> dict[str, Any]:
        """Return the contents of the starting checkpoint's session_info.json, such as its step count."""
        file = self.run_file(SESSION_INFO, layout)
        return read_json(file) if file else {}

    def plan(self, loader: SessionLoader) -> SessionPlan:
        # A session that only infers, such as that of a validation after training, has no place for an optimizer.
        optimizer = None if loader.infers else self.optimizer
        if isinstance(self.source, PopxlSource):
            return loader.from_popxl(self.source, optimizer, self.requantize)
        if isinstance(self.source, HfStateDict):
            return loader.from_hugging_face(self.source, optimizer)
        return loader.from_scratch(self.source)


def open_start(model: object, options: SourceOptions, checkpoint_options: CheckpointOptions) -> Source:
    """Open the model to launch: a Hugging Face model, a checkpoint, a session, or a config for random weights."""
    if is_popxl(model):
        options.refuse_for_popxl()
        return open_popxl(cast(PopxlLike, model), checkpoint_options)
    if not _is_untrained(model):
        # Unlike `open_model`, this accepts checkpoint options. They describe any checkpoint that the script loads.
        return open_source(cast(TorchLike, model), options)
    if options.config is not None:
        raise GptmapError(f"The model is only a config, so leave out {option('config')}.")
    options.refuse_for_popxl()
    description = read_named_model_or_config(cast(ConfigLike, model))
    return (
        description
        if options.tokenizer is None
        else replace(description, tokenizer_files=read_tokenizer(options.tokenizer))
    )


def _is_untrained(model: object) -> bool:
    """Whether the model is given only as a config or a named model, and so starts from random weights.

    A folder whose weights are missing does not count, since random weights must never come by accident.
    """
    if not isinstance(model, (str, os.PathLike)):
        return isinstance(model, TransformersConfig) or (isinstance(model, Mapping) and "model_type" in model)
    if os.path.exists(model):
        return os.path.basename(model) == "config.json"
    return model in PRESETS
