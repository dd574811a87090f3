"""The settings of Graphcore's GPT-2 application, and of its two-dimensional one for GPT-3 175B."""

from __future__ import annotations

from gptmap.architectures.gpt2.classifier import GPT2Classifier
from gptmap.architectures.gpt2.config import NEW_TOKENS, GPT2Config
from gptmap.model.application import ONE_DEGREE, TWO_DEGREES, Application, PresetFacts, Rule, Setting, model_settings
from gptmap.model.config import ModelConfig
from gptmap.model.layout import Task


def _positions(default: int) -> Setting:
    return Setting("model.embedding.max_positional_length", default, "n_positions", Rule.AT_LEAST)


def _task_of(preset: PresetFacts, config: ModelConfig) -> Task:
    """A preset does not name its script, but its file, its `training` section and its vocabulary show it."""
    if "mnli" in preset.file_name.lower():
        return Task.CLASSIFICATION
    is_classifier = config.classes or config.default_layout.classifies
    if not preset.trains:
        return Task.CLASSIFICATION if is_classifier else Task.GENERATION
    has_room_for_new_tokens = preset.vocab == config.vocab_size + len(NEW_TOKENS)
    return Task.CLASSIFICATION if is_classifier or has_room_for_new_tokens else Task.PRETRAINING


APPLICATIONS = (
    Application(
        {
            **model_settings(GPT2Config.SIZE_KEYS, layers=12, hidden=768, heads=12, vocab=50257),
            **ONE_DEGREE,
            "positions": _positions(1024),
            "classes": Setting("inference.mnli_n_classes", GPT2Classifier.default_classes),
        },
        task_of=_task_of,
    ),
    Application(
        {
            **model_settings(GPT2Config.SIZE_KEYS, layers=96, hidden=12288, heads=96, vocab=50257),
            **TWO_DEGREES,
            "positions": _positions(2048),
        },
        two_dimensional=True,
    ),
)
