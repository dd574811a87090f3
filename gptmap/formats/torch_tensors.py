"""Live tensors and arrays, as lazy ones."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, cast

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import MemoryArray, Stored

if TYPE_CHECKING:
    import torch


class TorchArray(Stored):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tuple(tensor.shape), str(tensor.dtype).replace("torch.", ""))
        self.tensor = tensor.detach()

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        if self.tensor.is_meta or self.tensor.is_sparse:
            raise GptmapError(f"{self.name} is a meta or sparse tensor. Load the model's weights as dense tensors.")
        values = self.tensor.reshape(self.flat_shape)[rows, columns].cpu()
        return (values.float() if self.dtype == "bfloat16" else values).numpy()


def as_stored(name: str, value: object) -> Stored | None:
    """A torch tensor, a numpy array or a Stored, under this name; None for anything else."""
    if isinstance(value, Stored):
        renamed = copy.copy(value)
        object.__setattr__(renamed, "name", name)  # frozen, and each subclass has a constructor of its own
        return renamed
    if isinstance(value, np.ndarray):
        return MemoryArray(name, value)
    return TorchArray(name, cast("torch.Tensor", value)) if hasattr(value, "detach") else None
