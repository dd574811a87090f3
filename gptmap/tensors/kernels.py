"""The inner loops that cast, check and transpose values, in compiled C if possible and with numpy otherwise.

Blocks with a NaN or an infinity always go to numpy, so that the output never depends on the C library.
"""

from __future__ import annotations

import math
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator

import numpy as np

from gptmap.compiled import library
from gptmap.errors import GptmapError, NotFiniteError, option
from gptmap.formats.stored import BFLOAT16, array_dtype, widen_bfloat16

CACHE_LINE_BYTES = 64
TILE_ELEMENTS = 2**18
KERNEL_TOKENS = 32  # the one number of tokens that the kernel multiplies
# A row length that is a power of two would put a whole column into one cache set.
TRANSPOSE_TILE = (512, 480)
KINDS = {np.dtype(np.float16): 0, BFLOAT16: 1, np.dtype(np.float32): 2}  # as kernel.c numbers them

_is_tolerant = ContextVar("tolerates values that are not finite", default=False)


@contextmanager
def tolerating_non_finite() -> Iterator[None]:
    """Return a context in which copying NaN or infinity raises no error in this thread."""
    token = _is_tolerant.set(True)
    try:
        yield
    finally:
        _is_tolerant.reset(token)


def is_tolerant() -> bool:
    return _is_tolerant.get()


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate an array that starts at a cache line, which makes transposing into it twice as fast."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % CACHE_LINE_BYTES)


def copy_or_refuse(name: str, source: np.ndarray, out: np.ndarray) -> None:
    """Copy and cast the tensor called `name` into `out`. Raise an error if a value is not finite after the cast."""
    if not copy_checked(source, out):
        raise _bad_value(name, source, "bfloat16" if out.dtype == BFLOAT16 else out.dtype.name)


def _bad_value(name: str, values: np.ndarray, dtype: str) -> GptmapError:
    if values.dtype == BFLOAT16:
        values = widen_bfloat16(values)
    if not np.isfinite(values).all():
        kind = "NaN" if np.isnan(values).any() else "infinity"
        return NotFiniteError(f"{name} holds {kind}. The training run may have diverged: use an earlier checkpoint.")
    largest = np.abs(values).max()
    way_out = f"\nUse {option('dtype', 'float32')}." if largest <= np.finfo(np.float32).max else ""
    return GptmapError(f"{name} holds a value of size {largest:g}, beyond the range of {dtype}.{way_out}")


def copy_checked(source: np.ndarray, out: np.ndarray) -> bool:
    """Copy and cast a matrix into `out`. Return False if a value is not finite in `out`'s dtype."""
    if _is_column_major(source):
        source = source.T
        out = out.T
    if not source.size or _copy_compiled(source, out):
        return True
    height, width = source.shape
    tile_height, tile_width = TRANSPOSE_TILE if _is_column_major(out) else (max(1, TILE_ELEMENTS // width), width)
    for top in range(0, height, tile_height):
        for left in range(0, width, tile_width):
            tile = slice(top, top + tile_height), slice(left, left + tile_width)
            target = out[tile]
            values = target if target.flags.c_contiguous else np.empty(target.shape, out.dtype)
            cast_into(source[tile], values)
            if not (_is_tolerant.get() or all_finite(values)):
                return False
            if values is not target:
                target[...] = values
    return True


def _is_column_major(matrix: np.ndarray) -> bool:
    return min(matrix.shape) > 1 and abs(matrix.strides[0]) < abs(matrix.strides[1])


def _copy_compiled(source: np.ndarray, out: np.ndarray) -> bool:
    """Copy and cast a matrix with the C library.

    Return False if the library does not support the dtypes or strides, or if a result is not finite.
    """
    source_kind = KINDS.get(source.dtype)
    out_kind = KINDS.get(out.dtype)
    if not library.kernel or source_kind is None or out_kind is None:
        return False
    if source.shape != out.shape or not out.flags.writeable:
        return False
    transposes = out.strides[1] != out.itemsize
    target = out.T if transposes else out
    if source.strides[1] != source.itemsize or target.strides[1] != target.itemsize:
        return False
    source_rows = source.ctypes.data, source.strides[0], source_kind
    target_rows = target.ctypes.data, target.strides[0], out_kind
    return bool(library.kernel.convert(*source_rows, *target_rows, *source.shape, transposes))


def sum_of_rows(values: np.ndarray) -> np.ndarray:
    """Sum a matrix's rows in float64, in order, so that the result is the same on every machine."""
    total = np.zeros(values.shape[1])
    is_compact = values.dtype == np.float16 and values.flags.c_contiguous
    if library.kernel and is_compact and library.kernel.add_rows(values.ctypes.data, *values.shape, total.ctypes.data):
        return total
    return np.asarray(cast(values, "float32").sum(axis=0, dtype=np.float64))


def add_product(weights: np.ndarray, x: np.ndarray, sums: np.ndarray) -> None:
    """Add `weights @ x` to `sums`, in float32. `x` and `sums` are contiguous, with a column for each token."""
    if (
        library.kernel
        and x.shape[1] == KERNEL_TOKENS
        and x.dtype == weights.dtype == np.float32
        and weights.flags.aligned
    ):
        steps = [stride // weights.itemsize for stride in weights.strides]
        if library.kernel.multiply(weights.ctypes.data, *steps, *weights.shape, x.ctypes.data, sums.ctypes.data):
            return
    sums += weights @ x


def all_finite(values: np.ndarray) -> bool:
    if values.dtype not in (np.float16, BFLOAT16):
        return bool(np.isfinite(values).all())
    # Ten times as fast as isfinite: infinity and NaN are the largest bit patterns of each sign.
    infinity = 0x7F80 if values.dtype == BFLOAT16 else 0x7C00
    return bool(values.view(np.int16).max() < infinity and values.view(np.uint16).max() < (0x8000 | infinity))


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return a copy of the values in another dtype. bfloat16, which numpy lacks, has the dtype `BFLOAT16`."""
    out = np.empty(values.shape, array_dtype(dtype))
    cast_into(values, out)
    return out


def cast_into(source: np.ndarray, out: np.ndarray) -> None:
    """Cast values into a contiguous array, rounding to the nearest. A value that overflows becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if source.dtype == np.float64:
            source = source.astype(np.float32)  # so that it converts as its float32 values do
        if library.kernel and source.shape == out.shape and out.flags.c_contiguous:
            shape = source.shape if source.ndim == 2 and not source.flags.c_contiguous else (1, source.size)
            if _copy_compiled(source.reshape(shape), out.reshape(shape)):
                return
        if source.dtype == BFLOAT16:
            source = widen_bfloat16(source)
        if out.dtype == BFLOAT16:
            out.view(np.uint16)[...] = _round_to_bfloat16(source.astype(np.float32, copy=False))
        else:
            np.copyto(out, source, casting="same_kind")


def _round_to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    upper = bits >> 16
    rounded = (bits + 0x7FFF + (upper & 1)) >> 16
    return np.where(np.isnan(values), upper | 0x40, rounded)  # rounding could carry a NaN over into a number
