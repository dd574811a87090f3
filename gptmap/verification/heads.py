"""The final layer norm and the heads: exact checks, logits and losses."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from gptmap.verification.embeddings import check_rows
from gptmap.verification.operations import norm
from gptmap.verification.reference import Reference
from gptmap.verification.result import Findings
from gptmap.verification.variables import BAND_ROWS, HEAD_BIAS, HEAD_WEIGHT, POSITIONAL, WORD, Variables

LOSS_SLACK = 1e-4  # float32's own error
FOLD_TOLERANCE = 1e-2  # of the larger of 1 and the bias: a fold is rounded to the export's dtype
HIGHEST_PADDING_BIAS = -1e3


def check_heads(
    variables: Variables, reference: Reference, outputs: Sequence[np.ndarray], ids: np.ndarray, findings: Findings
) -> np.ndarray | None:
    """`outputs` are the last layer's in the source, the rounded source and the checkpoint.

    Returns the checkpoint's logits over the padded vocabulary, if it has a language-model head.
    """
    exact, rounded = reference.final_norm(outputs[0], False), reference.final_norm(outputs[1], True)
    own = norm(variables, "ln_f", outputs[2])
    _check_vector("ln_f.weight", variables.whole("ln_f.weight"), reference, findings)
    if "score.weight" in variables and "score.weight" in reference.tensors:
        _check_score(variables, reference, (exact, rounded, own), findings)
        return None
    _check_vector("ln_f.bias", variables.whole("ln_f.bias"), reference, findings)
    if "score.weight" in variables:
        findings.notes.append("The source has no score head, so the checkpoint's is skipped.")
    is_tied = f"{POSITIONAL}.weight" in variables
    if not is_tied and HEAD_WEIGHT not in variables:
        findings.notes.append("The layout has no head, so there are no logits to compare.")
        return None
    logits = (_tied_logits if is_tied else _untied_logits)(variables, reference, (exact, rounded, own), findings)
    vocab = logits[0].shape[1]
    _compare(logits[0], logits[1], logits[2][:, :vocab], findings)
    losses = [loss(scores[:, :vocab], ids, skip_zero=is_tied) for scores in logits]
    findings.figures.update(source_loss=losses[0], checkpoint_loss=losses[2], rounding_loss=losses[1] - losses[0])
    return logits[2]


def _check_vector(name: str, values: np.ndarray, reference: Reference, findings: Findings) -> None:
    if not np.array_equal(values, reference.rounded(reference.rows(name)).ravel()):
        findings.failures.append(f"{name} differs from the source's.")


def _check_score(variables: Variables, reference: Reference, normed: Sequence[np.ndarray], findings: Findings) -> None:
    score, bias = variables.whole("score.weight").reshape(variables.hidden, -1), variables.whole("score.bias")
    source = reference.rows("score.weight").T
    _check_vector("score.weight", score.T.ravel(), reference, findings)
    if not bias.any():
        _check_vector("ln_f.bias", variables.whole("ln_f.bias"), reference, findings)
    else:
        shift = reference.rows("ln_f.bias")[0] - variables.whole("ln_f.bias")
        if np.abs(shift @ score - bias).max() <= FOLD_TOLERANCE * max(1, np.abs(bias).max()):
            findings.notes.append("The source has the score bias folded into ln_f.bias.")
        else:
            findings.failures.append("score.bias is not zero, and the source's ln_f.bias does not have it folded in.")
    _compare(normed[0] @ source, normed[1] @ reference.rounded(source), normed[2] @ score + bias, findings)


def _tied_logits(
    variables: Variables, reference: Reference, normed: Sequence[np.ndarray], findings: Findings
) -> list[np.ndarray]:
    own = np.hstack([normed[2] @ rows.T for _, rows in variables.table_bands(WORD)])
    if "lm_head.weight" in reference.tensors and variables.predicts_tokens:
        check_rows("The tied head", variables.table_bands(WORD), "lm_head.weight", reference, findings)
    return [*_source_logits("wte.weight", reference, normed), own]


def _untied_logits(
    variables: Variables, reference: Reference, normed: Sequence[np.ndarray], findings: Findings
) -> list[np.ndarray]:
    group = variables.group_size(HEAD_WEIGHT) if variables.is_quantized(HEAD_WEIGHT) else 0
    check_rows("lm_head.head.weight", variables.head_bands(), "lm_head.weight", reference, findings, group)
    bias, source_bias = variables.whole(HEAD_BIAS), reference.rows("lm_head.bias")[0]
    vocab = len(source_bias)
    _check_vector("lm_head.bias", bias[:vocab], reference, findings)
    if not (bias[vocab:] <= HIGHEST_PADDING_BIAS).all():
        findings.failures.append("The padding of lm_head.head.bias is not -1e4, so generation could choose padding.")
    exact, rounded = _source_logits("lm_head.weight", reference, normed)
    products = [(normed[1] @ rows.T, normed[2] @ rows.T) for _, rows in variables.head_bands()]
    decoded, own = (np.hstack(bands) for bands in zip(*products))
    return [
        exact + source_bias,
        (decoded[:, :vocab] if group else rounded) + reference.rounded(source_bias),
        own + bias,
    ]


def _source_logits(name: str, reference: Reference, normed: Sequence[np.ndarray]) -> list[np.ndarray]:
    bands = (reference.rows(name, slice(top, top + BAND_ROWS)) for top in range(0, reference.vocab, BAND_ROWS))
    products = [(normed[0] @ rows.T, normed[1] @ reference.rounded(rows).T) for rows in bands]
    return [np.hstack(parts) for parts in zip(*products)]


def _compare(exact: np.ndarray, rounded: np.ndarray, own: np.ndarray, findings: Findings) -> None:
    findings.figures.update(
        logit_error=float(np.abs(own - exact).max()),
        top1_agreement=float((own.argmax(axis=1) == exact.argmax(axis=1)).mean()),
        rounding_logit_error=float(np.abs(rounded - exact).max()),
    )


def loss(logits: np.ndarray, ids: np.ndarray, skip_zero: bool) -> float:
    """GPT-2's graphs skip the label 0."""
    labels, shifted = ids[1:], logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(axis=1, dtype=np.float64)) - shifted[np.arange(len(labels)), labels]
    counted = losses[labels != 0] if skip_zero else losses
    return float(counted.sum() / max(1, len(counted)))


def check_padded_loss(logits: np.ndarray, ids: np.ndarray, vocab: int, findings: Findings) -> None:
    """The pretraining graph cuts no logits off. Mean rows add at most ln(padded V / V)."""
    padded, own = loss(logits, ids, skip_zero=True), loss(logits[:, :vocab], ids, skip_zero=True)
    findings.figures["padded_loss"] = padded
    allowed = math.log(logits.shape[1] / vocab)
    if not padded - own <= allowed + LOSS_SLACK:
        findings.failures.append(
            f"The padding rows raise the loss from {own:.4f} to {padded:.4f}; at most {allowed:.4f} may be added. "
            "The pretraining loss takes its softmax over the padding too, and a trained model's real logits lie "
            "far below those of zero rows. Convert with --pad-rows mean, the default."
        )


def check_choice(logits: np.ndarray, vocab: int, session_vocab: int, findings: Findings) -> None:
    """Generation cuts the logits off at the session's vocabulary, not at the model's."""
    if (logits[:, :session_vocab].argmax(axis=1) >= vocab).any():
        findings.failures.append(
            f"Generation would choose padding: the session has {session_vocab} tokens and the model {vocab}. "
            "Convert with --pad-rows mean."
        )
