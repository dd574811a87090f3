"""Tensors with an update added as they are read. They come as float32, so that a destination rounds them once."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gptmap.formats.stored import ALL, Stored
from gptmap.tensors.kernels import cast

NORM_BLOCK_ELEMENTS = 2**20


def _block(tensor: Stored, rows: slice, columns: slice) -> np.ndarray:
    return cast(tensor.block(rows, columns), "float32")


class ScaledSum(Stored):
    """`base + scale * update`."""

    def __init__(self, base: Stored, update: Stored, scale: float) -> None:
        super().__init__(base.name, base.shape, "float32")
        self.base, self.update, self.scale = base, update, scale

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        base, update = _block(self.base, rows, columns), _block(self.update, rows, columns)
        with np.errstate(all="ignore"):  # whoever reads the values refuses those that are not finite
            return np.asarray(base + np.float32(self.scale) * update)


class LowRankSum(Stored):
    """`base + scale * up @ down`, transposed if the base is (in, out). `magnitude` is the norm to give each output."""

    def __init__(
        self, base: Stored, down: Stored, up: Stored, scale: float, is_out_in: bool, magnitude: Stored | None
    ) -> None:
        super().__init__(base.name, base.shape, "float32")
        self.base, self.down, self.up, self.scale = base, down, up, scale
        self.is_out_in, self.magnitude = is_out_in, magnitude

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
        """What brings each output's weights to its magnitude."""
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
