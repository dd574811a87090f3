"""The figures of the logits and the gates on padding, for logits made by hand."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from gptmap.graphs.stages import HeadUse, TokenChoice
from gptmap.verification.findings import Findings
from gptmap.verification.proof import Logits, check_head

IDS = torch.tensor([1, 0, 2, 1])
EXACT = torch.tensor([[0.0, 1, 2], [3, 1, 0], [0, 2, 1], [1, 0, 4]]) - 200


def checked(head, own, exact=EXACT, rounded=EXACT, ids=IDS, session_vocab=3):
    findings = Findings()
    check_head(head, Logits(exact.numpy(), rounded.numpy(), own.numpy()), ids.numpy(), session_vocab, findings)
    return findings


def with_padding(logits, *values):
    return torch.cat([logits, torch.tensor(values).expand(len(logits), -1)], dim=1)


@pytest.mark.parametrize("is_next", [False, True])
@pytest.mark.parametrize("skips_zero", [False, True])
def test_the_figures(is_next, skips_zero):
    def loss(logits):
        scores, labels = (logits[:-1], IDS[1:]) if is_next else (logits, IDS)
        return float(cross_entropy(scores, labels, ignore_index=0 if skips_zero else -100))

    rounded = EXACT.clone()
    own = EXACT.clone()
    rounded[1, 0] -= 0.5
    own[2, 1] -= 3
    own[0, 2] -= 2.5
    padded = with_padding(own, -203.0)
    head = HeadUse(labels_are_next_tokens=is_next, loss_skips_zero=skips_zero, loss_covers_padding=True)
    expected = {"logit_error": 3, "top1_agreement": 0.5, "rounding_logit_error": 0.5}
    expected.update(source_loss=loss(EXACT), checkpoint_loss=loss(own), padded_loss=loss(padded))
    expected.update(rounding_loss=loss(rounded) - loss(EXACT))
    assert checked(head, padded, rounded=rounded).figures == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("ids", "loss"), [([0, 0], 0), ([0, 1], math.log(3))])
def test_the_loss_of_one_counted_token_or_none(ids, loss):
    flat = torch.zeros(2, 3)
    findings = checked(HeadUse(loss_skips_zero=True), flat, flat, flat, torch.tensor(ids))
    assert findings.figures["source_loss"] == pytest.approx(loss)


@pytest.mark.parametrize(("excess", "passes"), [(0.9e-4, True), (1.1e-4, False)])
def test_padding_may_add_the_log_of_its_share_to_the_loss(excess, passes):
    flat = torch.zeros(4, 3)
    padding = math.log(4 * math.exp(excess) - 3)
    findings = checked(HeadUse(TokenChoice.NONE, loss_covers_padding=True), with_padding(flat, padding), flat, flat)
    assert (not findings.failures) == passes


@pytest.mark.parametrize(
    ("choice", "session_vocab", "padding", "passes"),
    [
        (TokenChoice.SESSION, 3, (0.0, 0.0), True),
        (TokenChoice.SESSION, 4, (-300.0, 0.0), True),
        (TokenChoice.SESSION, 4, (-197.5, -300.0), False),  # at two of the four positions
        (TokenChoice.PADDED, 3, (-300.0, 0.0), False),
        (TokenChoice.PADDED, 3, (-300.0, -300.0), True),
        (TokenChoice.NONE, 5, (0.0, 0.0), True),
    ],
)
def test_no_padding_that_generation_can_choose_may_win(choice, session_vocab, padding, passes):
    findings = checked(HeadUse(choice), with_padding(EXACT, *padding), session_vocab=session_vocab)
    assert (not findings.failures) == passes
