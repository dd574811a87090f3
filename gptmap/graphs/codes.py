"""Decoding 4-bit weights as the graph does."""

from __future__ import annotations

from functools import lru_cache
from typing import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from gptmap.formats.stored import ALL, Stored
from gptmap.graphs.variables import Band, Variable, Variables, as_tensor, band_spans

SUFFIXES = ("_compressed", "_decompression_scale", "_decompression_bias")


@lru_cache(maxsize=None)
def _codes_of_words(dtype: str) -> np.ndarray:
    """The four codes of every 16-bit word. The first is in the top nibble."""
    words = np.arange(2**16)
    return np.stack([(words >> shift) & 0xF for shift in (12, 8, 4, 0)], axis=1).astype(dtype)


class CodedVariable(Variable):
    """A weight that is stored as codes, scales and biases, with its grouped axis last."""

    def __init__(self, codes: Stored, scale: Stored, bias: Stored, groups_inputs: bool) -> None:
        self._lines, self._groups, words = codes.shape[-3:]
        self._parts = codes, scale, bias
        self.name, self.dtype, self.is_vector = codes.name, scale.dtype, False
        self.group, self.groups_inputs = 4 * words, groups_inputs
        grouped = self._groups * self.group
        self.height, self.width = (grouped, self._lines) if groups_inputs else (self._lines, grouped)
        self.replicas = codes.flat_shape[0] // (self._lines * self._groups)

    def bands(self, replica: int) -> Iterator[Band]:
        grouped = slice(0, self._groups * self.group)
        for lines in band_spans(self._lines, grouped.stop):
            values = self._decode(replica, lines)
            yield Band(grouped, lines, values.T) if self.groups_inputs else Band(lines, grouped, values)

    def _decode(self, replica: int, lines: slice) -> Tensor:
        first = replica * self._lines
        groups = slice((first + lines.start) * self._groups, (first + lines.stop) * self._groups)
        words, scale, bias = (part.block(groups, ALL) for part in self._parts)
        codes = torch.from_numpy(_codes_of_words(self.dtype).take(words, axis=0)).reshape(-1, self.group)
        values = codes.mul_(as_tensor(scale)).add_(as_tensor(bias))  # each step is rounded to the session's dtype
        return values.reshape(lines.stop - lines.start, -1)


class CodedVariables(Variables):
    """A state with 4-bit weights. `groups_inputs` says of each whether its groups run along its inputs."""

    def __init__(self, stored: Mapping[str, Stored], groups_inputs: Callable[[str], bool]) -> None:
        super().__init__(stored, feature_blocks=1)
        self._groups_inputs = groups_inputs

    def parts(self, name: str) -> tuple[str, ...]:
        return (name,) if name in self else tuple(name + suffix for suffix in SUFFIXES)

    def matrix(self, name: str) -> Variable:
        if name in self:
            return super().matrix(name)
        codes, scale, bias = (self.stored[part] for part in self.parts(name))
        return CodedVariable(codes, scale, bias, self._groups_inputs(name))
