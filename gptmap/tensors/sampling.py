"""Seeded draws from the applications' initialiser: a normal of scale 0.02, cut at two scales."""

from __future__ import annotations

import zlib
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import Stored

SCALE, CUTOFF = 0.02, 2.0
DEFAULT_SEED = 42
STRIP_COLUMNS = 256


def check_seed(seed: int) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise GptmapError(f"The seed is {seed!r}; it must be a whole number from 0 to {2**32 - 1}.")


def draw_truncated_normal(shape: tuple[int, int], seed: int, stream: int) -> np.ndarray:
    from scipy.stats import truncnorm

    # Quantiles of a frozen stream, since scipy's rvs draws differently from release to release.
    uniform = np.random.RandomState([seed, stream]).random_sample(shape)
    return np.asarray(truncnorm.ppf(uniform, -CUTOFF, CUTOFF, scale=SCALE), np.float32)


class RandomArray(Stored):
    """A matrix too large for scipy, in which a value depends only on the seed, the name and its place.

    Each strip of columns has its own stream of 16-bit numbers, which index a table of quantiles.
    """

    def __init__(self, name: str, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(name, shape, "float32")
        self._entropy = [seed, zlib.crc32(name.encode())]

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        (top, bottom, _), (left, right, _) = rows.indices(self.shape[0]), columns.indices(self.shape[1])
        words_per_row, strips = STRIP_COLUMNS // 4, []
        for strip in range(left // STRIP_COLUMNS, -(-right // STRIP_COLUMNS)):
            stream = np.random.PCG64([*self._entropy, strip]).advance(top * words_per_row)
            strips.append(stream.random_raw((bottom - top, words_per_row)).view("<u2"))
        indices = np.hstack(strips)[:, left % STRIP_COLUMNS :][:, : right - left]
        return _quantiles().take(indices)


@lru_cache(maxsize=None)
def _quantiles() -> np.ndarray:
    normal = NormalDist(0, SCALE)
    tail = normal.cdf(-CUTOFF * SCALE)
    levels = tail + (1 - 2 * tail) * (np.arange(2**16) + 0.5) / 2**16
    return np.array([normal.inv_cdf(level) for level in levels.tolist()], np.float32)
