"""The inner loop: cast, check and transpose, a cache-sized tile at a time."""

from __future__ import annotations

import sys

import numpy as np

if sys.version_info >= (3, 9):
    import numkong

TILE_ELEMENTS = 2**18
# A row length that is a power of two would put a whole column into one cache set.
TRANSPOSE_TILE = (512, 480)
HALF_AND_SINGLE = {np.dtype(np.float16), np.dtype(np.float32)}


def copy_checked(source: np.ndarray, out: np.ndarray) -> bool:
    """Do `out[...] = source` for matrices. False if a value is not finite in `out`'s dtype."""
    if _is_column_major(source):
        source, out = source.T, out.T
    height, width = source.shape
    tile_height, tile_width = TRANSPOSE_TILE if _is_column_major(out) else (max(1, TILE_ELEMENTS // width), width)
    for top in range(0, height, tile_height):
        for left in range(0, width, tile_width):
            tile = slice(top, top + tile_height), slice(left, left + tile_width)
            target = out[tile]
            values = target if target.flags.c_contiguous else np.empty(target.shape, out.dtype)
            cast_into(source[tile], values)
            if not all_finite(values):
                return False
            if values is not target:
                target[...] = values
    return True


def _is_column_major(matrix: np.ndarray) -> bool:
    return min(matrix.shape) > 1 and abs(matrix.strides[0]) < abs(matrix.strides[1])


def all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:
        # Ten times as fast as isfinite: infinity and NaN are the largest bit patterns of each sign.
        return bool(values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00)
    return bool(np.isfinite(values).all())


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    out = np.empty(values.shape, dtype)
    cast_into(values, out)
    return out


def cast_into(source: np.ndarray, out: np.ndarray) -> None:
    """Round to nearest even into a contiguous array. Overflow gives infinity."""
    with np.errstate(over="ignore", invalid="ignore"):
        if source.dtype == np.float64:
            source = source.astype(np.float32)  # so that it converts as its float32 values do
        if {source.dtype, out.dtype} != HALF_AND_SINGLE:
            np.copyto(out, source, casting="same_kind")
        else:
            _cast_half(np.require(source, requirements="A"), out)


if sys.version_info >= (3, 9):

    def _cast_half(source: np.ndarray, out: np.ndarray) -> None:
        numkong.astype(source, "float16" if out.dtype == np.float16 else "float32", out=out)

    def prepare_casts(total_bytes: int) -> None:
        """numkong is always ready."""

else:
    # numkong has no build for Python 3.8. torch casts as fast, but takes seconds to import.
    WORTH_IMPORTING_TORCH_BYTES = 2**31

    def _cast_half(source: np.ndarray, out: np.ndarray) -> None:
        torch = sys.modules.get("torch")
        if torch is None:
            np.copyto(out, source, casting="same_kind")
        else:
            torch.from_numpy(out).copy_(torch.from_numpy(np.require(source, requirements="CW")))

    def prepare_casts(total_bytes: int) -> None:
        from importlib import import_module, util

        if total_bytes >= WORTH_IMPORTING_TORCH_BYTES and util.find_spec("torch"):
            import_module("torch")
