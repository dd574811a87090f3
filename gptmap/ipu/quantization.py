"""The three variables that stand for a 4-bit weight."""

from __future__ import annotations

from dataclasses import dataclass

from gptmap.formats.stored import ArraySpec
from gptmap.model.table import LOGITS, Weight

SUFFIXES = ("_compressed", "_decompression_scale", "_decompression_bias")


@dataclass(frozen=True)
class Quantization:
    group: int
    dim: int = -1

    def groups_inputs(self, weight: Weight) -> bool:
        return self.dim == 0 or LOGITS in weight.param.dims

    def grouped_shape(self, weight: Weight, host_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The host shape with the grouped axis last."""
        *leading, rows, columns = host_shape
        return (*leading, columns, rows) if self.groups_inputs(weight) else host_shape

    def specs(self, name: str, grouped_shape: tuple[int, ...]) -> tuple[ArraySpec, ...]:
        groups = (*grouped_shape[:-1], grouped_shape[-1] // self.group)
        codes, scale, bias = (name + suffix for suffix in SUFFIXES)
        return (
            ArraySpec(codes, (*groups, self.group // 4), "uint16"),
            ArraySpec(scale, (*groups, 1), "float16"),
            ArraySpec(bias, (*groups, 1), "float16"),
        )
