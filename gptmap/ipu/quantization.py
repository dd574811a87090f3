"""The three variables that stand for a 4-bit weight."""

from __future__ import annotations

from dataclasses import dataclass

from gptmap.formats.stored import ArraySpec
from gptmap.model.rows import Role
from gptmap.model.table import Weight

CODES = "_compressed"
SUFFIXES = (CODES, "_decompression_scale", "_decompression_bias")
CODES_PER_WORD = 4


@dataclass(frozen=True)
class Quantization:
    group: int
    dim: int

    def applies_to(self, weight: Weight) -> bool:
        return weight.role in (Role.MATRIX, Role.HEAD)

    def groups_inputs(self, weight: Weight) -> bool:
        return self.dim == 0 or weight.role is Role.HEAD

    def grouped_shape(self, weight: Weight, host_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The host shape with the grouped axis last."""
        *leading, rows, columns = host_shape
        return (*leading, columns, rows) if self.groups_inputs(weight) else host_shape

    def specs(self, weight: Weight, host_shape: tuple[int, ...], dtype: str) -> tuple[ArraySpec, ...]:
        *others, grouped = self.grouped_shape(weight, host_shape)
        groups = (*others, grouped // self.group)
        codes, scale, bias = (weight.variable + suffix for suffix in SUFFIXES)
        return (
            ArraySpec(codes, (*groups, self.group // CODES_PER_WORD), "uint16"),
            ArraySpec(scale, (*groups, 1), dtype),
            ArraySpec(bias, (*groups, 1), dtype),
        )
