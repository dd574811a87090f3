"""When an element of a variable counts as the source's."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gptmap.tensors.kernels import aligned_empty, copy_checked, tolerating_non_finite

MERGE_SLACK = 2e-6  # relative plus absolute, before the cast: float32 sums depend on their order
CANCELLATION_SLACK = 1e-14  # what float64 leaves of a sum that should be zero
# Half a step, and what float16 adds in rounding the scale, the quotient and the decoded sum.
CODE_STEPS, CODE_OF_VALUE, CODE_ABSOLUTE = 0.55, 2**-10, 1e-6
LARGEST_CODE = 15


def copy_across(source: Tensor, out: Tensor) -> None:
    """`out[...] = source` for matrices, without rounding. torch is slow at that if one is transposed."""
    with tolerating_non_finite():
        copy_checked(source.numpy(), out.numpy())


def same_bits(found: Tensor, expected: Tensor) -> np.ndarray:
    """For each element of two matrices, after the expected one is cast. The two zeros differ."""
    wanted = expected.to(found.dtype).numpy()
    if not wanted.flags.c_contiguous and wanted.strides[0] < wanted.strides[1]:
        # Comparing across a transpose takes several times as long as transposing first.
        in_wanted_order = torch.from_numpy(aligned_empty(wanted.T.shape, wanted.dtype)).T
        copy_across(found, in_wanted_order)
        found = in_wanted_order
    bits = f"i{wanted.itemsize}"
    return np.asarray(found.numpy().view(bits) == wanted.view(bits))


def near(found: Tensor, expected: Tensor, is_merged: bool, is_computed: Tensor) -> np.ndarray:
    """A merged weight has its slack before the cast, and a computed element may differ in its last bit."""
    slack = MERGE_SLACK * (1 + expected.abs()) if is_merged else CANCELLATION_SLACK * is_computed
    low, high = ((expected + sign * slack).to(found.dtype).numpy() for sign in (-1, 1))
    computed, infinity = is_computed.numpy(), low.dtype.type(np.inf)
    with np.errstate(all="ignore"):
        low = np.where(computed, np.nextafter(low, -infinity), low)
        high = np.where(computed, np.nextafter(high, infinity), high)
        is_between = (low <= found.numpy()) & (found.numpy() <= high)
    return np.where(computed | is_merged, is_between, same_bits(found, expected))


def within_step(decoded: Tensor, expected: Tensor, group: int) -> bool:
    """Groups run along the last axis. Each is judged by the step of the source's own values in float16."""
    groups = expected.half().float().reshape(-1, group)
    low, high = groups.amin(dim=1), groups.amax(dim=1)
    allowed = CODE_STEPS * (high - low) / LARGEST_CODE + CODE_OF_VALUE * torch.maximum(-low, high) + CODE_ABSOLUTE
    errors = (decoded.float().reshape(-1, group) - groups).abs_().amax(dim=1)
    return bool((errors <= allowed).all())
