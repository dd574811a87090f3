"""Comparing two models' labels and generation settings, which change what a user sees even if the logits are equal."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Mapping, NamedTuple

from gptmap.classifier import exported_pad_token
from gptmap.formats.tokenizer_files import GENERATION, has_vocabulary
from gptmap.huggingface.generation import GenerationSettings
from gptmap.model.config import ModelConfig


class ModelSettings(NamedTuple):
    """A model's config, with its tokenizer and generation files."""

    config: ModelConfig
    files: Mapping[str, Path]  # its tokenizer and generation files

    @property
    def has_files(self) -> bool:
        """Whether the model comes with a tokenizer or generation settings. A live model does not."""
        return GENERATION in self.files or has_vocabulary(self.files)


def differing_answers(first: ModelSettings, second: ModelSettings) -> Iterator[tuple[str, object, object]]:
    """Yield each label or generation setting for which two models give different values, with both values.

    A setting that only one of them has is skipped.
    """
    if first.config.classes and second.config.classes:
        ours = _of_classifier(first)
        theirs = _of_classifier(second)
    elif first.config.classes or second.config.classes:
        return
    else:
        with_files = first.has_files and second.has_files
        ours = _of_language_model(first, with_files)
        theirs = _of_language_model(second, with_files)
    yield from ((key, value, theirs[key]) for key, value in ours.items() if theirs.get(key, value) != value)


def _of_classifier(model: ModelSettings) -> dict[str, object]:
    config = model.config
    usual_problem = "regression" if config.classes == 1 else "single_label_classification"
    settings = {
        "pad_token_id": exported_pad_token(config, model.files),  # the score is that of the last token before it
        "problem_type": config.other.get("problem_type") or usual_problem,
    }
    has_names = config.class_names != config.with_labels([]).class_names
    return {**settings, "id2label": config.class_names} if has_names else settings


def _of_language_model(model: ModelSettings, with_files: bool) -> dict[str, object]:
    generation = GenerationSettings.read(model.files if with_files else {}, model.config)
    settings: dict[str, object] = {}
    if ends := generation.end_tokens():
        settings["eos_token_id"] = ends
    if with_files:
        settings["the generation's decoder_start_token_id"] = generation.start_token()
        settings["the decoding"] = generation.beyond_greedy() or "greedy"
    return settings
