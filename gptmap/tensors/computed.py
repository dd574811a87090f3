"""Matrices whose values are computed when they are read: formulas, padding, LoRA sums and seeded random draws."""

from __future__ import annotations

import zlib
from functools import cached_property, lru_cache, partial
from typing import Callable

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import ALL, LazyArray
from gptmap.tensors.kernels import cast, sum_of_rows
from gptmap.tensors.matrix import ConstantMatrix, DeferredMatrix, Matrix, concat, from_array

BLOCK_ELEMENTS = 2**18

NORM_BLOCK_ELEMENTS = 2**20

SCALE = 0.02
CUTOFF = 2.0
DEFAULT_SEED = 42
STRIP_COLUMNS = 256


class ComputedMatrix(Matrix):
    """A matrix whose blocks come from the function `compute`. Values are rounded once, to the dtype that is read."""

    def __init__(self, name: str, shape: tuple[int, int], compute: Callable[[slice, slice], np.ndarray]) -> None:
        self.name = name
        self.shape = shape
        self._compute = compute

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        height, width = out.shape
        step = max(1, BLOCK_ELEMENTS // width)
        for start in range(0, height, step):
            stop = min(start + step, height)
            values = self._compute(slice(top + start, top + stop), slice(left, left + width))
            if out.dtype == np.float16:
                values = _as_half_if_it_fits(values)
            from_array(self.name, np.ascontiguousarray(values)).copy_to(out[start:stop], 0, 0)


def _as_half_if_it_fits(values: np.ndarray) -> np.ndarray:
    """Round float64 values directly to float16, since going through float32 would round twice.

    If any value would overflow, nothing is rounded, so that the overflow is reported later.
    """
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return halves if np.isfinite(halves).all() else values


def computed_whole(name: str, shape: tuple[int, int], compute: Callable[[], np.ndarray]) -> Matrix:
    """Return a lazy matrix whose values come from calling `compute`.

    The whole matrix is computed again for every read, so it should be small.
    """
    return ComputedMatrix(name, shape, lambda rows, columns: compute().reshape(shape)[rows, columns])


def as_float64(matrix: Matrix) -> np.ndarray:
    return matrix.read("float32").astype(np.float64)


def vector_times(vector: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Compute `vector @ matrix` in float64, reading the matrix a few rows at a time."""
    total = np.zeros(matrix.shape[1])
    top = 0
    for band in matrix.bands("float32"):
        total += vector[top : top + len(band)] @ band.astype(np.float64)
        top += len(band)
    return total


def padded(matrix: Matrix, shape: tuple[int, int], fill: float = 0) -> Matrix:
    """Pad a matrix at the bottom and on the right until it has this shape."""
    (height, width) = matrix.shape
    (rows, columns) = shape
    if rows > height:
        matrix = concat([matrix, ConstantMatrix((rows - height, width), fill)])
    if columns > width:
        matrix = concat([matrix, ConstantMatrix((rows, columns - width), fill)], axis=1)
    return matrix


def scaled(name: str, matrix: Matrix, factor: float) -> Matrix:
    """Return a lazy matrix that is this one times a factor."""

    def compute(source: Matrix, rows: slice, columns: slice) -> np.ndarray:
        return np.asarray(factor * as_float64(source[rows, columns]))

    if matrix.is_stored_along(1):  # it is read in the direction in which it is stored
        return ComputedMatrix(name, matrix.T.shape, partial(compute, matrix.T)).T
    return ComputedMatrix(name, matrix.shape, partial(compute, matrix))


def mean_row(matrix: Matrix, dtype: str) -> np.ndarray:
    """Return the mean of a matrix's rows, after casting them to the checkpoint's dtype.

    Casting first makes a conversion and a reshard compute exactly the same mean.
    """
    total = np.zeros(matrix.shape[1])
    for band in matrix.bands(dtype):
        total += sum_of_rows(band)
    return (total / matrix.shape[0]).astype(dtype)


def centred(name: str, matrix: Matrix) -> Matrix:
    """Return the matrix with its mean row subtracted from each row."""
    mean = mean_row(matrix, "float32").astype(np.float64)
    return ComputedMatrix(name, matrix.shape, lambda rows, columns: as_float64(matrix[rows, columns]) - mean[columns])


def with_mean_rows(matrix: Matrix, height: int, dtype: str) -> Matrix:
    """Pad a matrix to this height with copies of its mean row."""
    shape = height - matrix.shape[0], matrix.shape[1]
    if shape[0] <= 0:
        return matrix

    @lru_cache(maxsize=None)
    def rows() -> Matrix:
        return from_array("the mean row", np.broadcast_to(mean_row(matrix, dtype), shape))

    return concat([matrix, DeferredMatrix(shape, rows)])


def _block(tensor: LazyArray, rows: slice, columns: slice) -> np.ndarray:
    return cast(tensor.block(rows, columns), "float32")


class ScaledSum(LazyArray):
    """The lazy array `base + scale * update`, which is a bias with a LoRA update merged into it."""

    def __init__(self, base: LazyArray, update: LazyArray, scale: float) -> None:
        super().__init__(base.name, base.shape, "float32")
        self.base = base
        self.update = update
        self.scale = scale

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        base = _block(self.base, rows, columns)
        update = _block(self.update, rows, columns)
        with np.errstate(all="ignore"):  # whoever reads the values refuses those that are not finite
            return np.asarray(base + np.float32(self.scale) * update)


class LowRankSum(LazyArray):
    """The lazy array `base + scale * up @ down`, which is a weight with a LoRA update merged into it.

    The update is transposed if the base is (in, out). For DoRA, each output's weights are then scaled to the norm in
    `magnitude`.
    """

    def __init__(
        self,
        base: LazyArray,
        down: LazyArray,
        up: LazyArray,
        scale: float,
        is_out_in: bool,
        magnitude: LazyArray | None,
    ) -> None:
        super().__init__(base.name, base.shape, "float32")
        self.base = base
        self.down = down
        self.up = up
        self.scale = scale
        self.is_out_in = is_out_in
        self.magnitude = magnitude

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        with np.errstate(all="ignore"):  # whoever reads the values refuses those that are not finite
            values = self._sum(rows, columns)
            if self.magnitude is not None:
                values *= self._factors[rows, None] if self.is_out_in else self._factors[columns]
        return values

    def _sum(self, rows: slice, columns: slice) -> np.ndarray:
        outputs, inputs = (rows, columns) if self.is_out_in else (columns, rows)
        # In float32, the product's last bit would depend on the block's shape and on the machine.
        up = _block(self.up, outputs, ALL).astype(np.float64)
        down = _block(self.down, ALL, inputs).astype(np.float64)
        values: np.ndarray = (up @ down if self.is_out_in else down.T @ up.T).astype(np.float32)
        values *= np.float32(self.scale)
        values += _block(self.base, rows, columns)
        return values

    @cached_property
    def _factors(self) -> np.ndarray:
        """For DoRA, the factor that scales each output's weights to the adapter's magnitude."""
        assert self.magnitude is not None
        height, width = self.flat_shape
        step = max(1, NORM_BLOCK_ELEMENTS // width)
        squares = np.zeros(height if self.is_out_in else width)
        for top in range(0, height, step):
            rows = slice(top, top + step)
            block = np.square(self._sum(rows, ALL), dtype=np.float64)
            if self.is_out_in:
                squares[rows] = block.sum(axis=1)
            else:
                squares += block.sum(axis=0)
        return np.asarray(_block(self.magnitude, ALL, ALL)[0] / np.sqrt(squares), np.float32)


def check_seed(seed: int) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise GptmapError(f"The seed is {seed!r}; it must be a whole number from 0 to {2**32 - 1}.")


def draw_truncated_normal(shape: tuple[int, int], seed: int, stream: int) -> np.ndarray:
    """Draw a small matrix from a truncated normal distribution. `seed` and `stream` together seed the generator."""
    from scipy.stats import truncnorm

    # Quantiles of a frozen stream, since scipy's rvs draws differently from release to release.
    uniform = np.random.RandomState([seed, stream]).random_sample(shape)
    return np.asarray(truncnorm.ppf(uniform, -CUTOFF, CUTOFF, scale=SCALE), np.float32)


class RandomArray(LazyArray):
    """A large random matrix in which each value depends only on the seed, the name and the value's position.

    So any part can be generated alone, and every degree gives the same model. For speed, values are picked from a table
    of the distribution's quantiles.
    """

    def __init__(self, name: str, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(name, shape, "float32")
        self._entropy = [seed, zlib.crc32(name.encode())]

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        (top, bottom, _) = rows.indices(self.shape[0])
        (left, right, _) = columns.indices(self.shape[1])
        words_per_row = STRIP_COLUMNS // 4
        strips = []
        for strip in range(left // STRIP_COLUMNS, -(-right // STRIP_COLUMNS)):
            stream = np.random.PCG64([*self._entropy, strip]).advance(top * words_per_row)
            strips.append(stream.random_raw((bottom - top, words_per_row)).view("<u2"))
        indices = np.hstack(strips)[:, left % STRIP_COLUMNS :][:, : right - left]
        return _quantiles().take(indices)


@lru_cache(maxsize=None)
def _quantiles() -> np.ndarray:
    from statistics import NormalDist

    normal = NormalDist(0, SCALE)
    tail = normal.cdf(-CUTOFF * SCALE)
    levels = tail + (1 - 2 * tail) * (np.arange(2**16) + 0.5) / 2**16
    return np.array([normal.inv_cdf(level) for level in levels.tolist()], np.float32)
