"""The source's tensors, held for one stage at a time."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch
from torch import Tensor

from gptmap.errors import GptmapError
from gptmap.formats.stored import ALL, Stored
from gptmap.graphs.variables import BAND_ELEMENTS, as_tensor, band_spans, empty_float32
from gptmap.tensors.low_rank import LowRankSum, ScaledSum
from gptmap.verification.library_loader import LibraryTensor


def load(stored: Stored) -> Tensor:
    """A tensor in float32, in memory that may be written to."""
    if isinstance(stored, LibraryTensor):
        return stored.load()
    if isinstance(stored, ScaledSum):
        return load(stored.base).add_(load(stored.update), alpha=stored.scale)
    if isinstance(stored, LowRankSum):
        return _merge(stored)
    flat = empty_float32(stored.flat_shape)
    for rows in band_spans(*stored.flat_shape):
        flat[rows] = as_tensor(stored.block(rows, ALL))
    return flat.view(stored.shape)


def _merge(parts: LowRankSum) -> Tensor:
    """An adapter's update, added here and not by the converter's code."""
    merged = load(parts.base)
    by_output = merged if parts.is_out_in else merged.T
    by_output.addmm_(load(parts.up), load(parts.down), alpha=parts.scale)
    if parts.magnitude is not None:
        norms = torch.cat([by_output[rows].double().norm(dim=1) for rows in band_spans(*by_output.shape)])
        by_output *= (load(parts.magnitude) / norms).float()[:, None]
    return merged


class HeldWeights:
    """Loads a tensor when it is first asked for, and keeps it, with whatever is then done to it."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self._tensors = tensors
        self._held: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        if name not in self._held:
            if name not in self._tensors:
                raise GptmapError(f"transformers' model for this config has a tensor {name}, which the source lacks.")
            self._held[name] = load(self._tensors[name])
        return self._held[name]

    def is_merged(self, name: str) -> bool:
        """Whether an adapter changes this tensor."""
        return isinstance(self._tensors[name], (ScaledSum, LowRankSum))

    def rewrite(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Hold these tensors instead. Returns where each differs from the one before."""
        changed = {name: tensor != self(name) for name, tensor in tensors.items()}
        self._held.update(tensors)
        return changed

    def round(self, name: str, dtype: str) -> None:
        for part in self._parts(name):
            part.copy_(part.to(getattr(torch, dtype)))

    def check_finite(self, name: str) -> None:
        if not all(torch.isfinite(part).all() for part in self._parts(name)):
            raise GptmapError(f"{self._tensors[name].name} in the source holds NaN or infinity, so it proves nothing.")

    def _parts(self, name: str) -> Sequence[Tensor]:
        return torch.split(self(name).view(-1), BAND_ELEMENTS)
