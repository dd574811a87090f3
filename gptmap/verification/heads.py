"""The figures of the logits, and the gates on what a vocabulary's padding does to them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gptmap.graphs.stages import Choice, Head
from gptmap.spelling import option
from gptmap.verification.result import Findings

LOSS_SLACK = 1e-4  # float32's own error


class Logits(NamedTuple):
    exact: Tensor  # transformers', on the source as it is
    rounded: Tensor  # transformers', on the source as the checkpoint's dtype holds it
    own: Tensor  # the graph's, with padding


def check_head(head: Head, logits: Logits, ids: Tensor, session_vocab: int, findings: Findings) -> None:
    vocab = logits.exact.shape[1]
    unpadded = logits.own[:, :vocab]
    findings.figures.update(
        logit_error=float((unpadded - logits.exact).abs().max()),
        top1_agreement=float((unpadded.argmax(dim=1) == logits.exact.argmax(dim=1)).double().mean()),
        rounding_logit_error=float((logits.rounded - logits.exact).abs().max()),
    )
    if not head.predicts_tokens:
        return
    source_loss, rounded_loss, own_loss = (_loss(head, scores[:, :vocab], ids) for scores in logits)
    findings.figures.update(source_loss=source_loss, checkpoint_loss=own_loss, rounding_loss=rounded_loss - source_loss)
    if head.loss_covers_padding:
        padded_loss = findings.figures["padded_loss"] = _loss(head, logits.own, ids)
        _check_padded_loss(own_loss, padded_loss, math.log(logits.own.shape[1] / vocab), findings)
    if head.choice is not Choice.NONE:
        choosable = logits.own if head.choice is Choice.PADDED else logits.own[:, :session_vocab]
        _check_choice(choosable, vocab, findings)


def _loss(head: Head, logits: Tensor, ids: Tensor) -> float:
    if head.labels_are_next_tokens:
        logits, ids = logits[:-1], ids[1:]
    shifted = logits - logits.amax(dim=1, keepdim=True)
    losses = shifted.exp().sum(dim=1).double().log() - shifted[torch.arange(len(ids)), ids]
    counted = losses[ids != 0] if head.loss_skips_zero else losses
    return float(counted.sum() / max(1, len(counted)))


def _check_padded_loss(own: float, padded: float, allowed: float, findings: Findings) -> None:
    """Rows that are the mean of the real ones add at most ln(padded V / V)."""
    if padded - own > allowed + LOSS_SLACK:
        findings.failures.append(
            f"The padding raises the loss from {own:.4f} to {padded:.4f}; at most {allowed:.4f} may be added. "
            "The training loss takes its softmax over the padding too, and a trained model's real logits lie "
            f"far below those of zero rows. Convert with {option('pad_rows', 'mean')}, the default."
        )


def _check_choice(choosable: Tensor, vocab: int, findings: Findings) -> None:
    if (choosable.argmax(dim=1) >= vocab).any():
        findings.failures.append(
            f"Generation would choose padding: the session has {choosable.shape[1]} tokens and the model {vocab}. "
            f"Convert with {option('pad_rows', 'mean')}."
        )
