"""Giving a model the heads of another layout."""

from __future__ import annotations

from dataclasses import replace

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.model.layout import Layout
from gptmap.model.logical import Model
from gptmap.report import Report
from gptmap.spelling import option
from gptmap.tensors.sampling import DEFAULT_SEED, check_seed


def retarget(model: Model, layout: Layout, classes: int | None = None, seed: int = DEFAULT_SEED) -> Model:
    check_seed(seed)
    if classes is not None:
        classes = limits.check_size(option("classes"), classes, limits.CLASSES)
    classifier = model.config.architecture.classifier
    if classifier and layout.classifies:
        model = classifier.from_model(model, classes, seed)
    elif classes is not None:
        raise GptmapError(f"{option('classes')} sizes a classifier's head, and {layout.name} has none.")
    elif model.config.classes:
        warn(f"{layout.name} has no score head, so the classifier's is dropped.")
        model = replace(model, config=replace(model.config, classes=0))
    table = replace(model, layout=layout).table
    absent = [name for weight in table if weight.key not in model.weights for name in weight.hf]
    Report(missing=absent).raise_any(f"{model.layout.name} lacks the head that {layout.name} needs.")
    return replace(model, layout=layout, weights={weight.key: model.weights[weight.key] for weight in table})


def without_score_bias(model: Model, dtype: str) -> Model:
    """The model as Hugging Face's class can hold it."""
    classifier = model.config.architecture.classifier
    return classifier.without_score_bias(model, dtype) if classifier and model.layout.classifies else model
