"""Running all of `verify`'s checks on a checkpoint's values, in order."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from gptmap.errors import option
from gptmap.formats.stored import LazyArray, postponed_checks
from gptmap.graphs.operations import token_losses
from gptmap.graphs.stages import Graph, HeadUse, Stage, TokenChoice
from gptmap.results.peaks import Float16Peak
from gptmap.results.verification import Verification
from gptmap.verification.findings import Findings
from gptmap.verification.moments import OptimizerState, SourceOptimizer, TrainedVariable
from gptmap.verification.side_by_side import TOLERANCE, SideBySide
from gptmap.verification.tokens import Tokens

LOSS_SLACK = 1e-4  # float32's own error

MOST_FAILURES = 20


class Logits(NamedTuple):
    exact: np.ndarray  # transformers', on the source as it is
    rounded: np.ndarray  # transformers', on the source as the checkpoint's dtype holds it
    own: np.ndarray  # the graph's, with padding


def check_head(head: HeadUse, logits: Logits, ids: np.ndarray, session_vocab: int, findings: Findings) -> None:
    vocab = logits.exact.shape[1]
    unpadded = logits.own[:, :vocab]
    findings.figures.update(
        logit_error=float(np.abs(unpadded - logits.exact).max()),
        top1_agreement=float((unpadded.argmax(axis=1) == logits.exact.argmax(axis=1)).mean()),
        rounding_logit_error=float(np.abs(logits.rounded - logits.exact).max()),
    )
    if not head.predicts_tokens:
        return
    source_loss, rounded_loss, own_loss = (_loss(head, scores[:, :vocab], ids) for scores in logits)
    findings.figures.update(source_loss=source_loss, checkpoint_loss=own_loss, rounding_loss=rounded_loss - source_loss)
    if head.loss_covers_padding:
        padded_loss = findings.figures["padded_loss"] = _loss(head, logits.own, ids)
        _check_padded_loss(own_loss, padded_loss, math.log(logits.own.shape[1] / vocab), findings)
    if head.choice is not TokenChoice.NONE:
        choosable = logits.own if head.choice is TokenChoice.PADDED else logits.own[:, :session_vocab]
        _check_choice(choosable, vocab, findings)


def _loss(head: HeadUse, logits: np.ndarray, ids: np.ndarray) -> float:
    if head.labels_are_next_tokens:
        logits = logits[:-1]
        ids = ids[1:]
    losses = token_losses(logits, ids)
    counted = losses[ids != 0] if head.loss_skips_zero else losses
    return float(counted.sum() / max(1, len(counted)))


def _check_padded_loss(own: float, padded: float, allowed: float, findings: Findings) -> None:
    """Fail if the padding raises the loss by more than ln(padded size / real size).

    Padding that holds the mean row never does.
    """
    if padded - own > allowed + LOSS_SLACK:
        findings.failures.append(
            f"The padding raises the loss from {own:.4f} to {padded:.4f}; at most {allowed:.4f} may be added. "
            "The training loss takes its softmax over the padding too, and a trained model's real logits are "
            f"far below those of zero rows. Convert with {option('pad_rows', 'mean')}, the default."
        )


def _check_choice(choosable: np.ndarray, vocab: int, findings: Findings) -> None:
    if (choosable.argmax(axis=1) >= vocab).any():
        findings.failures.append(
            f"Generation would choose padding: the session has {choosable.shape[1]} tokens and the model {vocab}. "
            f"Convert with {option('pad_rows', 'mean')}."
        )


@dataclass(frozen=True)
class CheckpointUnderTest:
    """Everything that `verify` needs about the checkpoint or session that it checks."""

    graph: Graph[Any]
    optimizer: OptimizerState
    dtype: str
    session_vocab: int
    description: str
    describe_overflow: Callable[[Sequence[Float16Peak]], str | None]


def prove(
    subject: CheckpointUnderTest,
    source: Mapping[str, LazyArray],
    source_optimizer: SourceOptimizer | None,
    tokens: Tokens,
    findings: Findings,
) -> Verification:
    """Check the checkpoint's weights and outputs against the source, and return the result.

    `findings` has the failures and notes from the earlier checks of names and shapes.
    """
    graph = subject.graph
    ids = tokens.ids
    stages = list(graph.stages(ids))
    outputs = SideBySide(ids, graph.variables, graph.peaks, source, subject.dtype, findings)
    with torch.no_grad(), np.errstate(all="ignore"), postponed_checks():
        for stage in stages:
            outputs.advance(stage)
        if graph.head:
            rounded = outputs.exact if _is_lossless(subject, source) else outputs.rounded
            check_head(graph.head, Logits(outputs.exact, rounded, outputs.own), ids, subject.session_vocab, findings)
    findings.failures += _unchecked(graph, stages)
    if overflow := subject.describe_overflow(findings.peaks):
        findings.failures.append(overflow)
    _check_optimizer(subject, stages, source_optimizer, findings)
    return _result(subject, tokens, findings)


def _is_lossless(subject: CheckpointUnderTest, source: Mapping[str, LazyArray]) -> bool:
    if any(stored.dtype == "uint16" for stored in subject.graph.variables.stored.values()):
        return False
    return subject.dtype == "float32" or all(stored.dtype == subject.dtype for stored in source.values())


def _unchecked(graph: Graph[Any], stages: Sequence[Stage]) -> list[str]:
    """Return a failure for each variable that no part of the verification has checked."""
    checked: set[str] = set()
    for stage in stages:
        checked.update(stage.constants, stage.new)
        checked.update(part for place in stage.places for part in graph.variables.parts(place.variable))
    unknown = [stored.name for name, stored in graph.variables.stored.items() if name not in checked]
    return [f"The graph has no variable {name}." for name in unknown]


def _check_optimizer(
    subject: CheckpointUnderTest, stages: Sequence[Stage], source: SourceOptimizer | None, findings: Findings
) -> None:
    if not subject.optimizer.variables:
        if source:
            findings.failures.append(f"The checkpoint has no optimizer state to compare with {option('optimizer')}.")
        return
    if not source:
        findings.notes.append(
            f"The optimizer state was compared with nothing. Name its file with {option('optimizer')}."
        )
    graph = subject.graph
    places = {place.variable: place for stage in reversed(stages) for place in stage.places}  # the first of each
    constants = {name for stage in stages for name in stage.constants}
    trained = {name: weight for name, weight in graph.variables.stored.items() if name not in constants}
    findings.failures += subject.optimizer.unknown_variable_faults()
    for name, weight in trained.items():
        variable = TrainedVariable(graph.state_names[name], weight, places.get(name), graph.variables.feature_blocks)
        findings.failures += variable.faults(subject.optimizer, source or SourceOptimizer({}, {}, {}))


def _result(subject: CheckpointUnderTest, tokens: Tokens, findings: Findings) -> Verification:
    failures = findings.failures[:MOST_FAILURES]
    if len(findings.failures) > MOST_FAILURES:
        failures.append(f"There are {len(findings.failures) - MOST_FAILURES} more faults.")
    return Verification(
        passed=not failures,
        description=subject.description,
        tokens=len(tokens.ids),
        token_source=tokens.source,
        tolerance=TOLERANCE,
        layer_errors=tuple(findings.layer_errors),
        first_divergent_layer=findings.first_divergent_layer,
        failures=tuple(failures),
        notes=tuple(dict.fromkeys(findings.notes)),
        float16_peaks=tuple(findings.peaks),
        **findings.figures,
    )
