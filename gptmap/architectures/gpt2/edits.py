"""Edits that give GPT-2 another shape: a classifier's tokens and score head, or more attention heads."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Mapping

import numpy as np

from gptmap.architectures.gpt2.config import NEW_TOKENS, GPT2Config
from gptmap.errors import GptmapError, option, warn
from gptmap.model.dims import QKV, matrix_shape
from gptmap.model.table import Weight
from gptmap.model.unsharded import AdamState, Model
from gptmap.tensors.computed import ComputedMatrix, as_float64, draw_truncated_normal, padded, scaled
from gptmap.tensors.kernels import cast
from gptmap.tensors.matrix import ConstantMatrix, Matrix, concat, from_array

WORD_EMBEDDING = "embeddings.word.weight"
FINAL_NORM_BIAS = "ln_f.bias"
SCORE_WEIGHT = "score.weight"
SCORE_BIAS = "score.bias"
TOKEN_STREAM = 0
SCORE_STREAM = 1
# How far a folded bias may be from the real one, in units of the largest of 1 and that bias.
EXACT_TOLERANCE = 1e-6
ROUNDED_TOLERANCE = 1e-2

RESIDUAL_WRITERS = (
    *("embeddings.word.weight", "embeddings.positional.weight"),
    *("attention.output.weight", "attention.bias", "feed_forward.output.weight", "feed_forward.bias"),
)
# The final norm also makes up for the tied head, which grows by c.
POWERS_OF_C = {
    "attention.ln_1.weight": -1,
    "feed_forward.ln_2.weight": -1,
    "ln_f.weight": -2,
    "ln_f.bias": -1,
    "score.weight": 1,
}


class GPT2Classifier:
    new_tokens: Mapping[str, str] = NEW_TOKENS
    default_classes = 3
    usual_vocab = 50257

    def from_model(self, model: Model, classes: int | None, seed: int) -> Model:
        config = model.config
        hidden = model.config.sizes["hidden"]
        if config.classes and classes not in (None, config.classes):
            raise GptmapError(f"The model has a trained score head of {config.classes} classes, not {classes}.")
        classes = config.classes or classes or config.labelled_classes or self.default_classes
        added: dict[str, Matrix] = {}
        if not config.has_new_tokens:
            rows = draw_truncated_normal((len(NEW_TOKENS), hidden), seed, TOKEN_STREAM)
            added[WORD_EMBEDDING] = from_array("new tokens", rows)
            # A head that was trained without CLS must not get it. A new one will be trained with it.
            assert isinstance(config, GPT2Config)
            config = config.grown(keeps_pad=SCORE_WEIGHT in model.weights)
        if SCORE_WEIGHT not in model.weights:
            score = draw_truncated_normal((hidden, classes), seed, SCORE_STREAM)
            added[SCORE_WEIGHT] = from_array("new score head", score)
        if SCORE_BIAS not in model.weights:
            added[SCORE_BIAS] = ConstantMatrix((1, classes))
        adam = model.adam
        if adam:
            fresh = AdamState.fresh(added)
            first = _extended(adam.first, fresh.first)
            second = _extended(adam.second, fresh.second)
            adam = replace(adam, first=first, second=second, steps={**fresh.steps, **adam.steps})
        config = replace(config, classes=classes)
        return replace(model, config=config, weights=_extended(model.weights, added), adam=adam)

    def without_unused_tokens(self, model: Model) -> Model:
        vocab = model.config.vocab_without_new_tokens
        adam = model.adam
        if adam is None or adam.second[WORD_EMBEDDING][vocab:, :].read("float32").any():
            return model

        def shortened(matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
            return {**matrices, WORD_EMBEDDING: matrices[WORD_EMBEDDING][:vocab, :]}

        marks = [f"{role}_id" for role in NEW_TOKENS]
        kept = {key: value for key, value in model.config.other.items() if key not in marks or _is_below(value, vocab)}
        config = replace(model.config, vocab_size=vocab, other=kept, owns_last_rows=True)
        adam = replace(adam, first=shortened(adam.first), second=shortened(adam.second))
        return replace(model, config=config, weights=shortened(model.weights), adam=adam)

    def without_score_bias(self, model: Model, dtype: str) -> Model:
        """Fold the score head's bias into the final norm's bias.

        This solves `shift @ score.weight = score.bias` for the smallest shift, and adds that to `ln_f.bias`.
        """
        bias = as_float64(model.weights[SCORE_BIAS])[0] if SCORE_BIAS in model.weights else np.zeros(1)
        if not bias.any():
            return model
        score = as_float64(model.weights[SCORE_WEIGHT])
        norm_bias = as_float64(model.weights[FINAL_NORM_BIAS])[0]
        shift = np.linalg.lstsq(score.T, bias, rcond=None)[0]
        unit = max(1.0, np.abs(bias).max())
        if np.abs(shift @ score - bias).max() > EXACT_TOLERANCE * unit:
            raise GptmapError(
                "The score head's bias cannot be folded into ln_f.bias: no shift gives it exactly, because the head's "
                f"{score.shape[1]} classes have rank {np.linalg.matrix_rank(score)}.\n"
                "Hugging Face's classifier has no bias. To export the body alone, reshard to gpt2-model first."
            )
        folded = from_array("ln_f.bias with the score bias folded in", norm_bias + shift)
        rounded = cast(cast(folded.read("float32"), dtype), "float32")[0]
        error = np.abs((rounded - norm_bias) @ score - bias).max()
        if not error <= ROUNDED_TOLERANCE * unit:
            way_out = f"\nUse {option('dtype', 'float32')}." if dtype != "float32" else ""
            raise GptmapError(
                f"Folding the score bias into ln_f.bias in {dtype} would move logits by {error:.2g}.{way_out}"
            )
        warn(
            "Hugging Face's classifier has no score bias, so it was folded into ln_f.bias. "
            f"Rounding to {dtype} moves the logits by at most {error:.1g}."
        )
        return model.with_weights({FINAL_NORM_BIAS: folded})


def _is_below(token: object, vocab: int) -> bool:
    return isinstance(token, int) and token < vocab


def _extended(matrices: Mapping[str, Matrix], rows: Mapping[str, Matrix]) -> dict[str, Matrix]:
    extended = dict(matrices)
    for key, new in rows.items():
        extended[key] = concat([matrices[key], new]) if key in matrices else new
    return extended


def widen(model: Model, degree: int) -> Model:
    """Add attention heads until the degree divides their number, without changing the model's outputs.

    The head size stays, so the residual stream grows from h to H. With c = sqrt(H/h), a vector x of the stream becomes
    c·[x, mean(x), …, mean(x)]. That keeps its variance, and a layer norm sends the new features to zero.
    """
    sizes = model.config.sizes
    heads = _rounded_up(sizes["heads"], degree)
    hidden = heads * sizes["hidden"] // sizes["heads"]
    inner = _rounded_up(max(sizes["inner"], 4 * hidden), degree)
    config = model.config.updated(n_head=heads, n_embd=hidden, n_inner=inner).validated("the widened config")
    c = math.sqrt(hidden / sizes["hidden"])
    weights = {
        weight.key: _widened(weight, model.weights[weight.key], matrix_shape(weight.dims, config.sizes), c)
        for weight in model.table
        if weight.key in model.weights
    }
    return replace(model, config=config, weights=weights)


def _rounded_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit


def _widened(weight: Weight, matrix: Matrix, shape: tuple[int, int], c: float) -> Matrix:
    if weight.param.ipu in RESIDUAL_WRITERS:
        matrix = _extended_with_means(weight.key, matrix, shape[1], c)
    elif weight.param.ipu in POWERS_OF_C:
        matrix = scaled(weight.key, matrix, c ** POWERS_OF_C[weight.param.ipu])
    elif QKV in weight.dims:
        old = matrix.shape[1] // 3
        new = shape[1] // 3
        thirds = [matrix[:, third * old : (third + 1) * old] for third in range(3)]
        matrix = concat([padded(third, (matrix.shape[0], new)) for third in thirds], axis=1)
    return padded(matrix, shape)


def _extended_with_means(name: str, matrix: Matrix, width: int, c: float) -> Matrix:
    def compute(rows: slice, columns: slice) -> np.ndarray:
        values = as_float64(matrix[rows, :])
        means = np.repeat(values.mean(axis=1, keepdims=True), width - values.shape[1], axis=1)
        return np.asarray(c * np.hstack([values, means])[:, columns])

    return ComputedMatrix(name, (matrix.shape[0], width), compute)
