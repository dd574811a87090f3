"""The operations that the graphs are made of, with their sums where the IPU has them.

Activations are float32, of shape (tokens, features). Shard i of a layer holds some of its heads or of its inner
features, and a two-dimensional graph also cuts the hidden features into blocks j. Within a shard, attention heads have
the shape (heads, tokens, head size).
"""

from __future__ import annotations

import math
import re
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from gptmap.errors import GptmapError
from gptmap.graphs.variables import GraphVariables, ShardedVariable

Activation = Callable[[Tensor], Tensor]
TANH_GELU = "gelu_new"
GELUS = ("gelu", "gelu_python", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")

MASK_PENALTY = -10000.0

LAYER_NUMBER = re.compile(r"^\w+\.\d+\.")


class Peaks:
    """The largest magnitude at each place, since the last `take`."""

    def __init__(self) -> None:
        self._largest: dict[str, float] = {}

    def see(self, place: str, values: Tensor) -> Tensor:
        """Record the values, and return them. NaN has no magnitude, and is left to the other checks."""
        magnitude = float(values.abs().max())
        if magnitude >= self._largest.get(place, 0.0):
            self._largest[place] = magnitude
        return values

    def take(self) -> dict[str, float]:
        largest, self._largest = self._largest, {}
        return largest


def as_graph_has_it(name: str) -> str:
    """A graph with a GELU computes the tanh form, even where a config asks for the exact one."""
    return TANH_GELU if name in GELUS else name


def activation(name: str) -> Activation:
    """The stock graphs' own functions are written out here. An adapted graph's is taken from transformers."""
    if name == TANH_GELU:
        return _tanh_gelu
    if name in ("silu", "swish"):
        return _silu
    from transformers.activations import ACT2FN

    if name not in ACT2FN:
        raise GptmapError(f"The installed transformers has no activation {name!r}, so it cannot compute this model.")
    function: Activation = ACT2FN[name]
    return function


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


def split_heads(fused: Tensor, parts: int, head_size: int) -> list[Tensor]:
    """Cut a shard's output into equal parts, and each part into heads."""
    return [part.reshape(len(fused), -1, head_size).transpose(0, 1) for part in fused.chunk(parts, dim=-1)]


def causal_mask(tokens: int, penalty: float = -math.inf) -> Tensor:
    """What is added to the scores: the penalty where the key comes after the query."""
    return torch.full((tokens, tokens), penalty).triu(1)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | float, peaks: Peaks) -> Tensor:
    """The heads' outputs side by side. Consecutive query heads share a key-value head if there are fewer of those."""
    sharing = len(query) // len(key)
    key, value = key.repeat_interleave(sharing, dim=0), value.repeat_interleave(sharing, dim=0)
    scores = peaks.see("query-key product", query @ key.transpose(1, 2))
    weights = torch.softmax(scores * scale + bias, dim=-1)
    output = peaks.see("attention-value product", weights @ value)
    return output.transpose(0, 1).flatten(1)


class Rotary(NamedTuple):
    """The cosine and sine of the angle of each position and pair of features."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def exact(cls, tokens: int, features: int, base: float) -> Rotary:
        frequencies = torch.pow(float(base), -torch.arange(0, features, 2, dtype=torch.float64) / features)
        angles = torch.outer(torch.arange(tokens, dtype=torch.float64), frequencies)
        return cls(angles.cos().float(), angles.sin().float())

    def turn_halves(self, heads: Tensor) -> Tensor:
        """Feature n is paired with feature n of the second half of the turned features."""
        pairs = self.cos.shape[1]
        return self._turn(heads, slice(0, pairs), slice(pairs, 2 * pairs))

    def turn_neighbours(self, heads: Tensor) -> Tensor:
        """Each even feature is paired with the next."""
        features = 2 * self.cos.shape[1]
        return self._turn(heads, slice(0, features, 2), slice(1, features, 2))

    def _turn(self, heads: Tensor, first: slice, second: slice) -> Tensor:
        turned = heads.clone()
        turned[..., first] = heads[..., first] * self.cos - heads[..., second] * self.sin
        turned[..., second] = heads[..., second] * self.cos + heads[..., first] * self.sin
        return turned


class Replicas:
    def __init__(self, variables: GraphVariables, peaks: Peaks) -> None:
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
        """Return the output of each shard i, summed over j, with the shard's own entry of the bias."""
        matrix, blocks = self._variables.matrix(f"{name}.weight"), x.chunk(self._blocks, dim=-1)
        outputs = []
        for first in range(0, matrix.replicas, self._blocks):
            products = [self._product(name, block, matrix, first + j) for j, block in enumerate(blocks)]
            outputs.append(self._sum(name, products))
        if bias is None:
            return outputs
        return [output + entry for output, entry in zip(outputs, self._variables.entries(bias))]

    def row_parallel(self, name: str, inputs: Sequence[Tensor], bias: str | None = None) -> Tensor:
        """Return the sum over the shards i, to which the bias is added once."""
        output = torch.cat([self.row_block(name, inputs, j) for j in range(self._blocks)], dim=-1)
        return output if bias is None else output + self._variables.whole(bias)

    def row_block(self, name: str, inputs: Sequence[Tensor], j: int) -> Tensor:
        """Block j of the features of `row_parallel`."""
        matrix = self._variables.matrix(f"{name}.weight")
        return self._sum(name, [self._product(name, x, matrix, i * self._blocks + j) for i, x in enumerate(inputs)])

    def add(self, residual: Tensor, update: Tensor) -> Tensor:
        return self._peaks.see("residual", residual + update)

    def logits(self, name: str, x: Tensor, bias: str | None = None) -> Tensor:
        """Return a head's output, padding included."""
        return self._peaks.see("logits", torch.cat(self.column_parallel(name, x, bias), dim=-1))

    def tied_logits(self, tables: Sequence[str], x: Tensor) -> Tensor:
        """Return the product with every row of an embedding, padding included."""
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

    def _product(self, name: str, x: Tensor, matrix: ShardedVariable, replica: int) -> Tensor:
        product = torch.zeros(len(x), matrix.width)
        for band in matrix.bands(replica):
            product[:, band.columns].addmm_(x[:, band.rows], band.values.float())
        return self._peaks.see(f"{LAYER_NUMBER.sub('', name)} product", product)

    def _sum(self, name: str, products: Sequence[Tensor]) -> Tensor:
        if len(products) == 1:
            return products[0]
        return self._peaks.see(f"{LAYER_NUMBER.sub('', name)} sum", sum(products[1:], products[0]))
