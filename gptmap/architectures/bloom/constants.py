"""The two variables of each attention layer that follow from the sizes alone."""

from __future__ import annotations

import numpy as np

from gptmap.model.dims import Sizes
from gptmap.tensors.computed import Computed
from gptmap.tensors.matrix import Matrix

MASKED = -10000.0


def alibi(sizes: Sizes, dtype: str) -> Matrix:
    """Each head's slope times each position. Both are rounded to the dtype first, as the application does."""
    heads, length = sizes["heads"], sizes["sequence_length"]
    power_of_two = 1 << (heads.bit_length() - 1)
    exponents = [8 * (n + 1) for n in range(power_of_two)] + [4 * (2 * n + 1) for n in range(heads - power_of_two)]
    slopes = np.exp2(-np.array(exponents) / power_of_two).astype(dtype)

    def compute(rows: slice, columns: slice) -> np.ndarray:
        with np.errstate(over="ignore"):  # whoever reads the values refuses infinity
            positions = np.arange(columns.start, columns.stop).astype(dtype)
        return np.outer(slopes[rows], positions)

    return Computed(f"alibi for {length} positions", (heads, length), compute)


def causal_mask(sizes: Sizes, dtype: str) -> Matrix:
    def compute(rows: slice, columns: slice) -> np.ndarray:
        is_later = np.arange(columns.start, columns.stop) > np.arange(rows.start, rows.stop)[:, None]
        return np.where(is_later, np.array(MASKED, dtype), np.array(0, dtype))

    length = sizes["sequence_length"]
    return Computed("causal_mask", (length, length), compute)
