"""The operations of a sharded forward pass, which add up the shards' results at the same places as the IPU does.

Activations are float32, of shape (tokens, features). Each shard of a layer holds some of its heads, or some of its
feed-forward features. A two-dimensional graph also splits the hidden features into blocks. The code numbers shards with
i and blocks with j. Within a shard, attention heads have the shape (heads, tokens, head size).
"""

from __future__ import annotations

import math
import re
from concurrent.futures import Executor as Pool
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import ALL
from gptmap.graphs.variables import GraphVariables, ShardedVariable, as_float32
from gptmap.tensors.kernels import add_product

Activation = Callable[[np.ndarray], np.ndarray]
TANH_GELU = "gelu_new"
EXACT_GELUS = ("gelu", "gelu_python")
GELUS = (*EXACT_GELUS, "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")

MASK_PENALTY = -10000.0
LOWEST_EXPONENT = -50  # smaller weights add nothing to a sum in float32, and would be slow subnormal numbers
LARGEST_FLOAT16 = 65504
WINNING_LOGIT = "winning logit"
COARSE_LOGIT = 512
# With this few tokens, moving the weights is most of the work, so they go in bands that stay in the cache.
FEW_TOKENS = 32
CACHED_ELEMENTS = 2**20

LAYER_NUMBER = re.compile(r"^\w+\.\d+\.")


class Peaks:
    """A record of the largest magnitude of each kind of activation in a forward pass, such as the attention scores."""

    def __init__(self) -> None:
        self._largest: dict[str, float] = {}

    def see(self, place: str, values: np.ndarray) -> np.ndarray:
        """Record the largest magnitude of these values, and return them unchanged. NaN is ignored here."""
        magnitude = float(max(values.max(), -values.min()))
        if magnitude >= self._largest.get(place, 0.0):
            self._largest[place] = magnitude
        return values

    def take(self) -> dict[str, float]:
        """Return the magnitudes that have been recorded, and start afresh."""
        largest = self._largest
        self._largest = {}
        return largest


def as_graph_has_it(name: str) -> str:
    """Return the activation function that Graphcore's graph uses for a config's activation name.

    Every GELU becomes the tanh form.
    """
    return TANH_GELU if name in GELUS else name


def activation(name: str) -> Activation:
    """Return an activation by transformers' name for it. The stock graphs have only the tanh GELU and SiLU."""
    functions: dict[str, Activation] = {
        TANH_GELU: lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
        "gelu": lambda x: x * _normal_cdf(x),
        "silu": lambda x: x * _sigmoid(x),
        "swish": lambda x: x * _sigmoid(x),
        "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
        "relu": lambda x: np.maximum(x, 0),
        "relu2": lambda x: np.square(np.maximum(x, 0)),
        "relu6": lambda x: np.clip(x, 0, 6),
        "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
        "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
        "sigmoid": _sigmoid,
        "tanh": np.tanh,
        "linear": np.asarray,
    }
    if name in GELUS:
        name = "gelu" if name in EXACT_GELUS else TANH_GELU
    if name not in functions:
        raise GptmapError(f"gptmap's graphs have no activation {name!r}, so they cannot compute this model.")
    return functions[name]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x)))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return np.asarray(ndtr(x))


def split_heads(fused: np.ndarray, parts: int, head_size: int) -> list[np.ndarray]:
    """Split a shard's fused output into equal parts, such as Q, K and V, and each part into heads."""
    return [part.reshape(len(fused), -1, head_size).swapaxes(0, 1) for part in np.hsplit(fused, parts)]


def causal_mask(tokens: int, penalty: float = -math.inf) -> np.ndarray:
    """Return the mask to add to attention scores.

    It is `penalty` where the key comes after the query, and zero elsewhere.
    """
    return np.triu(np.full((tokens, tokens), penalty, np.float32), 1)


def attend(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, scale: float, biases: Sequence[np.ndarray], peaks: Peaks
) -> np.ndarray:
    """Compute attention for one shard's heads, and return their outputs side by side.

    `biases`, such as masks, are added to the scores. Each is either shared by all heads, or has a first axis of heads.
    If there are fewer key-value heads, consecutive query heads share one.
    """
    sharing = len(query) // len(key)
    outputs = []
    for head, own_query in enumerate(query):  # one at a time, since the scores grow with the square of the tokens
        scores = peaks.see("query-key product", own_query @ key[head // sharing].T)
        scores *= scale
        for bias in biases:
            scores += bias[head] if bias.ndim == 3 else bias
        scores -= scores.max(axis=1, keepdims=True)
        weights = np.exp(np.maximum(scores, LOWEST_EXPONENT, out=scores), out=scores)
        weights /= weights.sum(axis=1, keepdims=True)
        outputs.append(weights @ value[head // sharing])
    return peaks.see("attention-value product", np.hstack(outputs))


def token_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the cross-entropy of each row."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    own = shifted[np.arange(len(labels)), labels]
    return np.asarray(np.log(np.exp(shifted, out=shifted).sum(axis=1, dtype=np.float64)) - own)


class Replicas:
    """The layer operations, such as embeddings, norms and linear layers, computed on sharded variables."""

    def __init__(self, variables: GraphVariables, peaks: Peaks, vocab: int | None = None) -> None:
        self._variables = variables
        self._peaks = peaks
        self._vocab = vocab
        self._blocks = variables.feature_blocks
        self._map: Callable[..., Iterable[Any]] = map
        self._shares = [ALL]

    def use_threads(self, pool: Pool, count: int) -> None:
        """Divide each matrix product among several threads.

        With few tokens, reading the weights takes longer than multiplying, so the threads must share the reading too.
        """
        self._map = pool.map
        self._shares = [slice(first, None, count) for first in range(count)]

    def look_up(self, tables: Sequence[str], ids: np.ndarray, offsets: str | None = None) -> np.ndarray:
        """Look token ids up in a sharded embedding. Each shard contributes the rows that it holds.

        BLOOM stores its embedding as two variables side by side, so `tables` is a list. `offsets` names the variable
        with each shard's first token id, if the graph has one.
        """
        matrices = [self._variables.matrix(table) for table in tables]
        height = matrices[0].height
        width = sum(matrix.width for matrix in matrices)
        shards = matrices[0].replicas // self._blocks
        firsts = (
            self._variables.stored[offsets].read().ravel().tolist() if offsets else range(0, shards * height, height)
        )
        total = np.zeros((len(ids), self._blocks * width), np.float32)
        for shard, first in enumerate(firsts):
            replicas = range(shard * self._blocks, (shard + 1) * self._blocks)
            rows = ids - first
            for run in _consecutive_runs(rows[(rows >= 0) & (rows < height)]):
                tokens = (rows >= run.start) & (rows < run.stop)
                wanted = rows[tokens] - run.start
                parts = [matrix.rows(replica, run)[wanted] for replica in replicas for matrix in matrices]
                total[tokens] += np.hstack(parts)
        return total

    def layer_norm(self, name: str, x: np.ndarray, epsilon: float) -> np.ndarray:
        centred = x - x.mean(axis=1, keepdims=True)
        return np.asarray(self.rms_norm(name, centred, epsilon) + self._variables.whole(f"{name}.bias"))

    def rms_norm(self, name: str, x: np.ndarray, epsilon: float) -> np.ndarray:
        root = np.sqrt(np.square(x).mean(axis=1, keepdims=True) + epsilon)
        return np.asarray(x / root * self._variables.whole(f"{name}.weight"))

    def column_parallel(self, name: str, x: np.ndarray, bias: str | None = None) -> list[np.ndarray]:
        """Apply a linear layer whose outputs are sharded, and return the output of each shard."""
        matrix = self._variables.matrix(f"{name}.weight")
        blocks = np.hsplit(x, self._blocks)
        outputs = []
        for first in range(0, matrix.replicas, self._blocks):
            products = [self._product(name, block, matrix, first + j) for j, block in enumerate(blocks)]
            outputs.append(self._sum(name, products))
        if bias is None:
            return outputs
        return [output + bias_row for output, bias_row in zip(outputs, self._variables.as_rows(bias))]

    def row_parallel(self, name: str, inputs: Sequence[np.ndarray], bias: str | None = None) -> np.ndarray:
        """Apply a linear layer whose inputs are sharded. The shards' results are summed, and the bias is added once."""
        output = np.concatenate([self.row_block(name, inputs, j) for j in range(self._blocks)], axis=-1)
        return output if bias is None else output + self._variables.whole(bias)

    def row_block(self, name: str, inputs: Sequence[np.ndarray], j: int) -> np.ndarray:
        """Compute one slice of a row-parallel linear layer's output. The output has `tp2` slices, numbered by j."""
        matrix = self._variables.matrix(f"{name}.weight")
        return self._sum(name, [self._product(name, x, matrix, i * self._blocks + j) for i, x in enumerate(inputs)])

    def add(self, residual: np.ndarray, update: np.ndarray) -> np.ndarray:
        return self._peaks.see("residual", residual + update)

    def scores(self, name: str, x: np.ndarray, bias: str | None = None) -> np.ndarray:
        """Apply a sharded output head, and return its whole output, including any padding."""
        return self._peaks.see("logits", _side_by_side(self.column_parallel(name, x, bias)))

    def logits(self, name: str, x: np.ndarray, bias: str | None = None) -> np.ndarray:
        """Apply a language-model head, and record the magnitude of each token's highest logit."""
        return self._with_winners_seen(self.scores(name, x, bias))

    def tied_logits(self, tables: Sequence[str], x: np.ndarray) -> np.ndarray:
        """Compute logits with the word embedding as the head. The result includes the padding tokens."""
        matrices = [self._variables.matrix(table) for table in tables]
        blocks = np.hsplit(x, self._blocks * len(matrices))
        shards = []
        for first in range(0, matrices[0].replicas, self._blocks):
            holders = [(matrix, first + j) for j in range(self._blocks) for matrix in matrices]
            products = [
                self._product("head", block, matrix, replica, transposed=True)
                for block, (matrix, replica) in zip(blocks, holders)
            ]
            shards.append(self._sum("head", products))
        return self._with_winners_seen(self._peaks.see("logits", _side_by_side(shards)))

    def _with_winners_seen(self, logits: np.ndarray) -> np.ndarray:
        self._peaks.see(WINNING_LOGIT, logits[:, : self._vocab].max(axis=1))
        return logits

    def _product(
        self, name: str, x: np.ndarray, matrix: ShardedVariable, replica: int, transposed: bool = False
    ) -> np.ndarray:
        """Multiply by one IPU's part of a matrix, or by its transpose, reading a few rows at a time."""
        by_output = np.zeros((matrix.height if transposed else matrix.width, len(x)), np.float32)
        by_input = np.ascontiguousarray(x.T)
        band_elements = CACHED_ELEMENTS if len(x) <= FEW_TOKENS else None

        def multiply(share: slice) -> np.ndarray | None:
            """Do one thread's share of the matrix product, and return any partial sum that remains to be added."""
            partial_sum = None
            with np.errstate(all="ignore"):
                for rows, columns, values in matrix.bands(replica, band_elements, share):
                    weights = as_float32(values) if transposed else as_float32(values).T
                    inputs, outputs = (columns, rows) if transposed else (rows, columns)
                    if weights.shape[1] == len(by_input):
                        add_product(weights, by_input, by_output[outputs])
                        continue
                    if partial_sum is None:
                        partial_sum = np.zeros_like(by_output)
                    add_product(weights, by_input[inputs], partial_sum[outputs])
            return partial_sum

        for partial_sum in list(self._map(multiply, self._shares)):
            if partial_sum is not None:
                by_output += partial_sum
        return self._peaks.see(f"{LAYER_NUMBER.sub('', name)} product", by_output.T)

    def _sum(self, name: str, products: Sequence[np.ndarray]) -> np.ndarray:
        if len(products) == 1:
            return products[0]
        return self._peaks.see(f"{LAYER_NUMBER.sub('', name)} sum", sum(products[1:], products[0]))


def _side_by_side(shards: Sequence[np.ndarray]) -> np.ndarray:
    return shards[0] if len(shards) == 1 else np.concatenate(shards, axis=-1)


def _consecutive_runs(rows: np.ndarray) -> list[slice]:
    """Group row numbers into slices without gaps, so that neighbouring rows, such as positions, take one read."""
    distinct = np.unique(rows)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
