"""Edits that turn a language model into the IPU's classifier, and that one into Hugging Face's."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

import numpy as np

from gptmap.errors import GptmapError, warn
from gptmap.model.config import NEW_TOKENS
from gptmap.model.logical import Adam, Model
from gptmap.model.table import WORD_EMBEDDING
from gptmap.tensors.matrix import Full, Matrix, concat, from_array
from gptmap.tensors.sampling import draw_truncated_normal

SCORE_WEIGHT, SCORE_BIAS, NORM_BIAS = "score.weight", "score.bias", "ln_f.bias"
DEFAULT_CLASSES = 3
# How far a folded bias may be from the real one, in units of the largest of 1 and that bias.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-6, 1e-2


def as_classifier(model: Model, classes: int | None, seed: int) -> Model:
    """Add PAD, SEP and CLS, and a score head, where the model lacks them."""
    config, hidden = model.config, model.config.sizes.hidden
    if config.classes and classes not in (None, config.classes):
        raise GptmapError(f"The model has a trained score head of {config.classes} classes, not {classes}.")
    classes = config.classes or classes or DEFAULT_CLASSES
    added: dict[str, Matrix] = {}
    if not config.has_new_tokens:
        added[WORD_EMBEDDING] = from_array("new tokens", draw_truncated_normal((len(NEW_TOKENS), hidden), seed, 0))
    if SCORE_WEIGHT not in model.weights:
        added[SCORE_WEIGHT] = from_array("new score head", draw_truncated_normal((hidden, classes), seed, 1))
    if SCORE_BIAS not in model.weights:
        added[SCORE_BIAS] = Full((1, classes))
    adam = model.adam
    if adam:
        fresh = Adam.fresh(added)
        first, second = _extended(adam.first, fresh.first), _extended(adam.second, fresh.second)
        adam = replace(adam, first=first, second=second, steps={**fresh.steps, **adam.steps})
    config = replace(config.with_new_tokens(), classes=classes)
    return replace(model, config=config, weights=_extended(model.weights, added), adam=adam)


def _extended(matrices: Mapping[str, Matrix], rows: Mapping[str, Matrix]) -> dict[str, Matrix]:
    return {**matrices, **{key: concat([matrices[key], new]) if key in matrices else new for key, new in rows.items()}}


def fold_score_bias(model: Model, dtype: str) -> Model:
    """Hugging Face's head has no bias b, so add to ln_f.bias the least-norm δ with δ·W = b."""
    bias = model.weights[SCORE_BIAS].read("float32")[0].astype(np.float64)
    if not bias.any():
        return model
    score = model.weights[SCORE_WEIGHT].read("float32").astype(np.float64)
    norm_bias = model.weights[NORM_BIAS].read("float32")[0].astype(np.float64)
    shift = np.linalg.lstsq(score.T, bias, rcond=None)[0]
    unit = max(1.0, np.abs(bias).max())
    if np.abs(shift @ score - bias).max() > EXACT_TOLERANCE * unit:
        raise GptmapError(
            "The score head's bias cannot be folded into ln_f.bias: no shift gives it exactly, because the head's "
            f"{score.shape[1]} classes have rank {np.linalg.matrix_rank(score)}.\n"
            "Hugging Face's classifier has no bias. To export the body alone, reshard to gpt2-model first."
        )
    folded = from_array("ln_f.bias with the score bias folded in", norm_bias + shift)
    error = np.abs((folded.read(dtype)[0] - norm_bias) @ score - bias).max()
    if error > ROUNDED_TOLERANCE * unit:
        way_out = "\nUse --dtype float32." if dtype == "float16" else ""
        raise GptmapError(
            f"Folding the score bias into ln_f.bias in {dtype} would move logits by {error:.2g}.{way_out}"
        )
    warn(
        "Hugging Face's classifier has no score bias, so it was folded into ln_f.bias. "
        f"Rounding to {dtype} moves the logits by at most {error:.1g}."
    )
    return replace(model, weights={**model.weights, NORM_BIAS: folded})
