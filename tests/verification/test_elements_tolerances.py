"""Each tolerance of an element, from both sides."""

import numpy as np
import pytest
import torch

from gptmap.verification.elements import near, same_bits, within_step


def is_near(found, expected, is_merged=False, is_computed=False):
    found = torch.tensor([[found]], dtype=torch.float32)
    expected = torch.tensor([[expected]], dtype=torch.float32)
    return near(found, expected, is_merged, torch.tensor(is_computed)).item()


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(("value", "slack"), [(0, 2e-6), (3, 8e-6), (-3, 8e-6)])
def test_a_merged_weight_has_a_relative_and_an_absolute_slack(value, slack, sign):
    assert is_near(value + sign * 0.9 * slack, value, is_merged=True)
    assert not is_near(value + sign * 1.1 * slack, value, is_merged=True)


@pytest.mark.parametrize("sign", [-1, 1])
def test_only_a_computed_element_may_differ_in_its_last_bit(sign):
    last_bit = sign * 2.0**-23
    assert is_near(1.5, 1.5)
    assert not is_near(1.5 + last_bit, 1.5)
    assert is_near(1.5 + last_bit, 1.5, is_computed=True)
    assert not is_near(1.5 + 2 * last_bit, 1.5, is_computed=True)


@pytest.mark.parametrize("sign", [-1, 1])
def test_only_a_computed_zero_may_be_what_cancellation_leaves(sign):
    assert is_near(0, sign * 0.9e-14, is_computed=True)
    assert not is_near(0, sign * 1.1e-14, is_computed=True)
    assert not is_near(-0.0, 0.0)


@pytest.mark.parametrize("transposed", [False, True])
def test_bits_are_compared_in_place_however_the_source_lies(transposed):
    expected = torch.arange(6.0).reshape(3, 2).T if transposed else torch.arange(6.0).reshape(2, 3)
    found = expected.half().contiguous()
    found[0, 0] = -0.0
    found[1, 2] = 9
    assert np.argwhere(~same_bits(found, expected)).tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    ("group", "allowed"),
    [
        ([0, 0, 0, 0], 1e-6),
        ([64, 64, 64, 64], 1 / 16),
        ([-64, -64, -64, -64], 1 / 16),
        ([1, 2, 3, 16], 0.55 + 1 / 64),
        ([-16, -3, -2, 14], 1.1 + 1 / 64),
    ],
)
def test_a_decoded_value_may_be_just_over_half_a_step_of_its_own_group_away(group, allowed, sign):
    expected = torch.tensor([[*group, -900, 0, 0, 900]], dtype=torch.float32)
    error = torch.tensor([[0, sign * allowed, 0, 0, 0, 0, 0, 0]])
    assert within_step(expected + 0.99 * error, expected, 4)
    assert not within_step(expected + 1.01 * error, expected, 4)
