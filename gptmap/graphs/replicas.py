"""The graphs' operations on variables, replica by replica, with the sums where the IPU has them.

Activations are float32, of shape (tokens, features). Shard i of a layer holds some of its heads or of its inner
features. A two-dimensional graph also cuts the hidden features into blocks j.
"""

from __future__ import annotations

import re
from typing import Sequence

import torch
from torch import Tensor

from gptmap.graphs.peaks import Peaks
from gptmap.graphs.variables import Variable, Variables

LAYER_NUMBER = re.compile(r"^\w+\.\d+\.")


class Replicas:
    def __init__(self, variables: Variables, peaks: Peaks) -> None:
        self._variables, self._peaks, self._blocks = variables, peaks, variables.feature_blocks

    def look_up(self, tables: Sequence[str], ids: Tensor, offsets: str | None = None) -> Tensor:
        """Each shard gives the rows of `id - offset`, and zeros where that is out of its range.

        A replica's tables lie side by side. Without a variable of offsets, the host subtracts them.
        """
        matrices = [self._variables.matrix(table) for table in tables]
        height, width = matrices[0].height, sum(matrix.width for matrix in matrices)
        shards = matrices[0].replicas // self._blocks
        firsts = (
            self._variables.stored[offsets].read().ravel().tolist() if offsets else range(0, shards * height, height)
        )
        total = torch.zeros(len(ids), self._blocks * width)
        for shard, first in enumerate(firsts):
            replicas = range(shard * self._blocks, (shard + 1) * self._blocks)
            for token, row in enumerate((ids - first).tolist()):
                if 0 <= row < height:
                    parts = [matrix.rows(replica, slice(row, row + 1)) for replica in replicas for matrix in matrices]
                    total[token] += torch.cat(parts, dim=1)[0]
        return total

    def layer_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return self.rms_norm(name, centred, epsilon) + self._variables.whole(f"{name}.bias")

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        return x / torch.sqrt(x.square().mean(-1, keepdim=True) + epsilon) * self._variables.whole(f"{name}.weight")

    def column_parallel(self, name: str, x: Tensor, bias: str | None = None) -> list[Tensor]:
        """The output of each shard i, summed over j, with the shard's own entry of the bias."""
        matrix, blocks = self._variables.matrix(f"{name}.weight"), x.chunk(self._blocks, dim=-1)
        outputs = []
        for first in range(0, matrix.replicas, self._blocks):
            products = [self._product(name, block, matrix, first + j) for j, block in enumerate(blocks)]
            outputs.append(self._sum(name, products))
        if bias is None:
            return outputs
        return [output + entry for output, entry in zip(outputs, self._variables.entries(bias))]

    def row_parallel(self, name: str, inputs: Sequence[Tensor], bias: str | None = None) -> Tensor:
        """The sum over the shards i, to which the bias is added once."""
        output = torch.cat([self.row_block(name, inputs, j) for j in range(self._blocks)], dim=-1)
        return output if bias is None else output + self._variables.whole(bias)

    def row_block(self, name: str, inputs: Sequence[Tensor], j: int) -> Tensor:
        """Block j of the features of `row_parallel`."""
        matrix = self._variables.matrix(f"{name}.weight")
        return self._sum(name, [self._product(name, x, matrix, i * self._blocks + j) for i, x in enumerate(inputs)])

    def add(self, residual: Tensor, update: Tensor) -> Tensor:
        return self._peaks.see("residual", residual + update)

    def logits(self, name: str, x: Tensor, bias: str | None = None) -> Tensor:
        """A head's output, padding included."""
        return self._peaks.see("logits", torch.cat(self.column_parallel(name, x, bias), dim=-1))

    def tied_logits(self, tables: Sequence[str], x: Tensor) -> Tensor:
        """The product with every row of an embedding, padding included."""
        matrices = [self._variables.matrix(table) for table in tables]
        blocks = x.chunk(self._blocks * len(matrices), dim=-1)
        shards = []
        for first in range(0, matrices[0].replicas, self._blocks):
            holders = [(matrix, first + j) for j in range(self._blocks) for matrix in matrices]
            products = []
            for block, (matrix, replica) in zip(blocks, holders):
                product = torch.cat([block @ band.values.float().T for band in matrix.bands(replica)], dim=-1)
                products.append(self._peaks.see("head product", product))
            shards.append(self._sum("head", products))
        return self._peaks.see("logits", torch.cat(shards, dim=-1))

    def _product(self, name: str, x: Tensor, matrix: Variable, replica: int) -> Tensor:
        product = torch.zeros(len(x), matrix.width)
        for band in matrix.bands(replica):
            product[:, band.columns].addmm_(x[:, band.rows], band.values.float())
        return self._peaks.see(f"{LAYER_NUMBER.sub('', name)} product", product)

    def _sum(self, name: str, products: Sequence[Tensor]) -> Tensor:
        if len(products) == 1:
            return products[0]
        return self._peaks.see(f"{LAYER_NUMBER.sub('', name)} sum", sum(products[1:], products[0]))
