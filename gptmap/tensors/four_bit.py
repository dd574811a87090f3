"""Quantising weights to 4 bits in groups, and decoding them. Each step rounds to float16, as Graphcore's code does."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from gptmap.compiled import library
from gptmap.errors import GptmapError
from gptmap.formats.stored import ALL, LazyArray
from gptmap.tensors.kernels import all_finite, cast, cast_into

TILE_ELEMENTS = 2**17
LARGEST_CODE = 15


def encode(name: str, group: int, band: np.ndarray) -> Sequence[np.ndarray]:
    """Quantise rows of finite float16 values, and return their codes, scales and biases."""
    groups = band.reshape(-1, group)
    codes = np.empty((len(groups), group // 4), np.uint16)
    scale, bias = np.empty((2, len(groups), 1), np.float16)
    if not _encode_compiled(groups, codes, scale, bias):
        step = max(1, TILE_ELEMENTS // group)
        for top in range(0, len(groups), step):
            tile = slice(top, top + step)
            codes[tile], scale[tile], bias[tile] = _encode_groups(name, groups[tile])
    return [array.reshape(len(band), -1) for array in (codes, scale, bias)]


def _encode_compiled(groups: np.ndarray, *results: np.ndarray) -> bool:
    if not library.kernel or groups.dtype != np.float16 or not groups.flags.carray:
        return False
    return bool(library.kernel.encode(groups.ctypes.data, *groups.shape, *(array.ctypes.data for array in results)))


def _round_to_half(values: np.ndarray) -> np.ndarray:
    """Round float32 values to float16's precision in place. This imitates float16 arithmetic, and is much faster."""
    cast_into(cast(values, "float16"), values)
    return values


def _encode_groups(name: str, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values = cast(groups, "float32")
    across = np.ascontiguousarray(values.T)  # numpy reduces slowly along a short last axis
    low = across.min(axis=0)[:, None]
    high = across.max(axis=0)[:, None]
    _choose_sign_of_zero(values, low)
    scale = np.abs(_round_to_half(_round_to_half(high - low) / np.float32(LARGEST_CODE)))
    if not all_finite(_round_to_half(_round_to_half(scale * LARGEST_CODE) + low)):
        raise GptmapError(
            f"A group of {name} spans {(high - low).max():g}, beyond the range of float16.\nIt cannot be quantised."
        )
    _round_to_half(np.subtract(values, low, out=values))
    _round_to_half(np.divide(values, np.where(scale > 0, scale, np.float32(np.inf)), out=values))
    np.minimum(np.rint(values, out=values), LARGEST_CODE, out=values)  # a subnormal scale may be rounded far down
    pairs = values.astype(np.uint8).view("<u2")
    packed = ((pairs << 4) | (pairs >> 8)).astype(np.uint8).view(">u2")
    return packed, cast(scale, "float16"), cast(low, "float16")


def _choose_sign_of_zero(values: np.ndarray, low: np.ndarray) -> None:
    """Make quantisation give the same bits on every processor when a group's minimum is zero.

    numpy's minimum of 0 and -0 depends on the processor, so the group's last zero is used instead.
    """
    groups = np.flatnonzero(low == 0)
    backwards = values[groups, ::-1]
    low[groups] = np.take_along_axis(backwards, (backwards == 0).argmax(axis=1)[:, None], axis=1)


class DecodedArray(LazyArray):
    """A weight that is dequantised on demand from its 4-bit codes, scales and biases.

    Groups lie along its last axis.
    """

    def __init__(self, codes: LazyArray, scale: LazyArray, bias: LazyArray) -> None:
        *leading, self._groups, words = codes.shape
        super().__init__(
            codes.name, (*leading, self._groups * words * 4), "float32" if scale.dtype == "float32" else "float16"
        )
        self._parts = (codes, scale, bias)
        self._group = words * 4

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        (top, bottom, _) = rows.indices(self.flat_shape[0])
        (left, right, _) = columns.indices(self.shape[-1])
        groups = slice(left // self._group, -(-right // self._group))
        flat_rows = slice(top * self._groups, bottom * self._groups)
        parts = [part.block(flat_rows, ALL).reshape(bottom - top, self._groups, -1)[:, groups] for part in self._parts]
        values = np.empty((*parts[0].shape[:2], self._group), self.dtype)
        step = max(1, TILE_ELEMENTS // max(1, values.shape[1] * self._group))
        for start in range(0, len(values), step):
            words, scale, bias = (part[start : start + step] for part in parts)
            _decode_groups(words, scale, bias, values[start : start + step])
        return values.reshape(bottom - top, -1)[:, left % self._group :][:, : right - left]


def _decode_groups(words: np.ndarray, scale: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    pairs = words.astype(">u2", order="C").view(np.uint8).astype("<u2")
    values = ((pairs >> 4) | ((pairs & 0xF) << 8)).view(np.uint8).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):  # the caller finds and reports what is not finite
        values *= cast(scale, "float32")
        if out.dtype == np.float16:
            _round_to_half(values)
        values += cast(bias, "float32")
    cast_into(values, out)
