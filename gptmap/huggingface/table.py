"""A model's table from Hugging Face's side: which tensors it has, and how they make the logical matrices."""

from __future__ import annotations

from typing import Mapping

from gptmap.formats.stored import Stored
from gptmap.model.config import ModelConfig
from gptmap.model.table import Layout, Weight
from gptmap.tensors.matrix import Leaf, Matrix, concat


def hf_shapes(config: ModelConfig, layout: Layout) -> dict[str, tuple[int, ...]]:
    """In the order of `model.parameters()`."""
    shapes, sizes = {}, config.sizes
    for weight in config.architecture.weights(layout, sizes.layers):
        *rows, columns = sizes.shape(weight.param.dims)
        for block in weight.param.hf_order or range(len(weight.hf)):
            shape = (*rows, columns // len(weight.hf))
            shapes[weight.hf[block]] = shape[::-1] if weight.param.transposed else shape
    return shapes


def assemble(weight: Weight, tensors: Mapping[str, Stored]) -> Matrix:
    blocks = [Leaf(tensors[name]) for name in weight.hf]
    return concat([block.T if weight.param.transposed else block for block in blocks], axis=1)


def disassemble(weight: Weight, matrix: Matrix) -> dict[str, Matrix]:
    width = matrix.shape[1] // max(1, len(weight.hf))
    blocks = {name: matrix[:, index * width : (index + 1) * width] for index, name in enumerate(weight.hf)}
    return {name: block.T if weight.param.transposed else block for name, block in blocks.items()}
