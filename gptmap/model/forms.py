"""The forms in which Hugging Face stores a weight. Each goes to the logical (in, out) matrix, and back."""

from __future__ import annotations

import re
from typing import Sequence

from gptmap.model.dims import Sizes
from gptmap.tensors.matrix import Matrix, concat

ALTERNATIVES = re.compile(r"(.*)\{(.*)\}(.*)")


class Form:
    """Tensors side by side along the outputs. With no names, Hugging Face lacks the weight."""

    transposed = False  # the tensors are (out, in)

    def __init__(self, *names: str) -> None:
        self.names = names
        self.registered: Sequence[int] = range(len(names))  # their order in `model.parameters()`

    def shape(self, logical: tuple[int, ...]) -> tuple[int, ...]:
        """Of each tensor."""
        *rows, columns = logical
        shape = (*rows, columns // len(self.names))
        return shape[::-1] if self.transposed else shape

    def assemble(self, tensors: Sequence[Matrix], sizes: Sizes) -> Matrix:
        return concat([tensor.T if self.transposed else tensor for tensor in tensors], axis=1)

    def disassemble(self, matrix: Matrix, sizes: Sizes) -> list[Matrix]:
        return [block.T if self.transposed else block for block in _column_blocks(matrix, len(self.names))]


ABSENT = Form()


class AsIs(Form):
    """One tensor that lies as the logical matrix does: a vector, an embedding, or an (in, out) matrix."""


class Linear(Form):
    """The (out, in) weight of an `nn.Linear`."""

    transposed = True


class Separate(Linear):
    """Several `nn.Linear` weights that the IPU fuses.

    >>> Separate("{q,k,v}.weight").names
    ('q.weight', 'k.weight', 'v.weight')
    """

    def __init__(self, pattern: str, registered: str = "") -> None:
        """`registered` gives the alternatives in transformers' order, if that is another."""
        before, alternatives, after = ALTERNATIVES.findall(pattern)[0]
        blocks = alternatives.split(",")
        super().__init__(*(before + block + after for block in blocks))
        if registered:
            self.registered = [blocks.index(block) for block in registered.split(",")]


class Interleaved(Form):
    """A vector that has the first head's q, k and v, then the second head's, and so on."""

    def assemble(self, tensors: Sequence[Matrix], sizes: Sizes) -> Matrix:
        return _regrouped(super().assemble(tensors, sizes), outer=sizes["heads"], inner=3)

    def disassemble(self, matrix: Matrix, sizes: Sizes) -> list[Matrix]:
        return super().disassemble(_regrouped(matrix, outer=3, inner=sizes["heads"]), sizes)


class InterleavedLinear(Interleaved):
    """An `nn.Linear` weight whose outputs are in that order."""

    transposed = True


def _column_blocks(matrix: Matrix, count: int) -> list[Matrix]:
    width = matrix.shape[1] // max(1, count)
    return [matrix[:, index * width : (index + 1) * width] for index in range(count)]


def _regrouped(matrix: Matrix, outer: int, inner: int) -> Matrix:
    """Column blocks in the order (outer, inner) go into the order (inner, outer)."""
    blocks = _column_blocks(matrix, outer * inner)
    return concat([block for first in range(inner) for block in blocks[first::inner]], axis=1)
