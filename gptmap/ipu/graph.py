"""Building a family's forward pass over a checkpoint's variables, or over a model that has not been converted yet."""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING, Any, Collection, Mapping

import numpy as np

from gptmap.formats.stored import FLOATS, ArraySpec, LazyArray
from gptmap.ipu.sharding import OPTIM, STOCK, Sharding
from gptmap.model.config import ModelConfig
from gptmap.tensors.kernels import aligned_empty, tolerating_non_finite
from gptmap.tensors.matrix import Matrix

if TYPE_CHECKING:
    from gptmap.graphs.stages import Graph

REUSED_ELEMENTS = 2**17  # from this size on, a block is a band that is used at once


def build_graph(
    config: ModelConfig, sharding: Sharding, variables: Mapping[str, LazyArray], source_names: Collection[str] = ()
) -> Graph[Any]:
    """Build the family's forward pass over these variables."""
    from gptmap.graphs.stages import GraphInputs

    weights = {name: array for name, array in variables.items() if not name.startswith(OPTIM)}
    inputs = GraphInputs(
        weights, frozenset(source_names), sharding.mesh.tp2, sharding.graph == STOCK, sharding.dtype, config.vocab_size
    )
    graph: Graph[Any] = config.model_type.application.load_graph()(config, inputs)
    return graph


class UnwrittenVariable(LazyArray):
    """A variable that has not been written to a checkpoint.

    Its values are read from the source, in float32, on demand.
    """

    def __init__(self, spec: ArraySpec, matrix: Matrix, memory: threading.local | None = None) -> None:
        """Wrap a matrix as a variable.

        `memory` is an optional reusable buffer. Values that are read into it are valid only until the thread's next
        read.
        """
        super().__init__(spec.name, spec.shape, "float32" if spec.dtype in FLOATS else spec.dtype)
        self._matrix = matrix.built()
        self._memory = memory
        self.is_column_major = not self._matrix.is_stored_along(0)

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        window = self._matrix[rows, columns]
        return self._read(window.T).T if self.is_column_major else self._read(window)

    def _read(self, window: Matrix) -> np.ndarray:
        size = math.prod(window.shape)
        if self._memory is None or size < REUSED_ELEMENTS:
            return window.read(self.dtype)
        if len(getattr(self._memory, "band", ())) < size:
            self._memory.band = aligned_empty((size,), np.dtype(np.float32))
        band: np.ndarray = self._memory.band[:size].reshape(window.shape)
        with tolerating_non_finite():  # the conversion checks every value
            window.copy_to(band, 0, 0)
        return band
