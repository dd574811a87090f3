"""The padding of one weight in a PopXL state: how far it has drifted, and how much of its moments it makes up."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gptmap.formats.stored import ArraySpec
from gptmap.ipu.joining import Joiner
from gptmap.model.dims import matrix_shape
from gptmap.model.rows import Role
from gptmap.model.table import Weight
from gptmap.tensors.matrix import Matrix
from gptmap.tensors.padding import mean_row


@dataclass(frozen=True)
class Padding:
    weight: Weight
    joiner: Joiner

    def drift(self) -> float | None:
        """From the nearer of what a conversion may write: the fill, or the mean token. None without padding."""
        sharding = self.joiner.sharding
        if sharding.quantization_of(self.weight):
            return None
        real, padding = self._split(self.joiner.padded_weight(self.weight))
        if padding is None:
            return None
        drifts = _row_distances(padding, np.float32(self.weight.param.fill))
        if drifts.any() and self.weight.role in (Role.WORD_EMBEDDING, Role.HEAD):
            drifts = np.minimum(drifts, _row_distances(padding, mean_row(real, sharding.dtype)))
        return float(drifts.max())

    def zeros_in(self, moment: ArraySpec) -> int:
        _, padding = self._split(self.joiner.padded_moment(self.weight, moment))
        bands = () if padding is None else padding.bands("float32")
        return sum(int(np.count_nonzero(band == 0)) for band in bands)

    def _split(self, matrix: Matrix) -> tuple[Matrix, Matrix | None]:
        """The real rows and the padding's, with the padded dimension down. Only a config says where that starts."""
        dims, sizes = self.weight.dims, self.joiner.sizes
        if sizes is None or not any(dim.align for dim in dims):
            return matrix, None
        real_rows, real_columns = matrix_shape(dims, sizes)
        if dims[-1].align:
            matrix, real_rows = matrix.T, real_columns
        return matrix[:real_rows, :], matrix[real_rows:, :] if real_rows < matrix.shape[0] else None


def _row_distances(rows: Matrix, expected: np.ndarray | np.float32) -> np.ndarray:
    return np.concatenate([np.abs(band - expected).max(axis=1) for band in rows.bands("float32")])
