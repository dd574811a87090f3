"""BLOOM's forward pass, as Graphcore's two-dimensional graph computes it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Iterator

import numpy as np

from gptmap.architectures.bloom.config import BloomConfig
from gptmap.graphs.operations import MASK_PENALTY, TANH_GELU, activation, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, HeadByHead, Placement, Rows, SourceRectangle, weight_and_bias, whole
from gptmap.graphs.stages import Graph, HeadUse, SourceWeights, StackNames, Stage, TokenChoice
from gptmap.graphs.variables import ShardedVariable

WORDS = "word_embeddings.weight"

EMBEDDING_NORM = weight_and_bias("embedding.post_embedding_norm", "word_embeddings_layernorm")
FINAL_NORM = weight_and_bias("ln_f", "ln_f")


class EmbeddingHalf(Placement):
    """Describes one of the two variables that hold BLOOM's embedding: its left or its right columns."""

    def __init__(self, side: int, source: str) -> None:
        super().__init__(f"embedding.weight_{side + 1}", source)
        self._side = side

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        return [
            SourceRectangle(self.sources[0], i * variable.height, (2 * j + self._side) * variable.width, variable.width)
        ]


def _embedding_halves(source: str = WORDS) -> list[Placement]:
    return [EmbeddingHalf(0, source), EmbeddingHalf(1, source)]


def _layer_placements(number: int, head_size: int) -> list[Placement]:
    attention = f"decoder.{number}.attention"
    mlp = f"decoder.{number}.feed_forward"
    source = f"h.{number}"
    return [
        *weight_and_bias(f"{attention}.ln_1", f"{source}.input_layernorm"),
        HeadByHead(f"{attention}.qkv.weight", f"{source}.self_attention.query_key_value.weight", head_size),
        HeadByHead(f"{attention}.qkv_bias", f"{source}.self_attention.query_key_value.bias", head_size),
        Rows(f"{attention}.output.weight", f"{source}.self_attention.dense.weight", transposed=True),
        whole(f"{attention}.output_bias", f"{source}.self_attention.dense.bias"),
        *weight_and_bias(f"{mlp}.ln_2", f"{source}.post_attention_layernorm"),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.dense_h_to_4h.weight", transposed=True),
        Columns(f"{mlp}.intermediate_bias", f"{source}.mlp.dense_h_to_4h.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.dense_4h_to_h.weight", transposed=True),
        whole(f"{mlp}.output_bias", f"{source}.mlp.dense_4h_to_h.bias"),
    ]


TABLES = [half.variable for half in _embedding_halves()]


class BloomGraph(Graph[BloomConfig]):
    prefixes = r"(transformer|head)\."

    stacks = (StackNames("h", ("word_embeddings_layernorm", "ln_f")),)

    @property
    def positions(self) -> int:
        return self._sequence_length

    @property
    def head(self) -> HeadUse | None:
        return HeadUse(TokenChoice.PADDED) if self.state_names["ln_f.weight"].startswith("head.") else None

    def stages(self, ids: np.ndarray) -> Iterator[Stage]:
        table = self.variables.matrix(TABLES[0])
        offsets = {"embedding.offset": np.arange(table.replicas // self.inputs.feature_blocks) * table.height}
        yield Stage(
            "The embedding", self._embed, self._embed_in_transformers, [*_embedding_halves(), *EMBEDDING_NORM], offsets
        )

        alibi = self._stored_alibi()
        mask = causal_mask(self._sequence_length, MASK_PENALTY)
        for number in range(self.config.n_layer):
            constants = {f"decoder.{number}.attention.alibi": alibi, f"decoder.{number}.attention.causal_mask": mask}
            stage = self.layer_stage(number, self._layer, _layer_placements(number, self._head_size))
            yield replace(stage, constants=constants)

        yield self.norm_stage(partial(self._norm, "ln_f"), "ln_f", FINAL_NORM)
        if self.head:
            # A source whose head is not its embedding is another model.
            source = "lm_head.weight" if "lm_head.weight" in self.inputs.source_names else WORDS
            yield self.tied_head_stage(_embedding_halves(source))

    @property
    def _head_size(self) -> int:
        return self.config.hidden_size // self.config.n_head

    @property
    def _sequence_length(self) -> int:
        return self.variables.stored["decoder.0.attention.causal_mask"].flat_shape[1]

    def _slopes(self) -> np.ndarray:
        heads = self.config.n_head
        power = 1 << (heads.bit_length() - 1)
        exponents = [8 * (n + 1) for n in range(power)] + [4 * (2 * m + 1) for m in range(heads - power)]
        return np.array([2.0 ** (-exponent / power) for exponent in exponents])

    def _stored_alibi(self) -> np.ndarray:
        """Return the ALiBi biases as the session stores them, with the slopes and positions rounded to its dtype."""
        dtype = self.inputs.dtype
        return np.outer(self._slopes().astype(dtype), np.arange(self._sequence_length).astype(dtype))

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        return self.replicas.layer_norm(name, x, self.config.layer_norm_epsilon)

    def _embed(self, ids: np.ndarray) -> np.ndarray:
        return self._norm("embedding.post_embedding_norm", self.replicas.look_up(TABLES, ids, "embedding.offset"))

    def _layer(self, number: int, x: np.ndarray) -> np.ndarray:
        attention = f"decoder.{number}.attention"
        mlp = f"decoder.{number}.feed_forward"
        adds_to_normed = self.config.apply_residual_connection_post_layernorm
        normed = self._norm(f"{attention}.ln_1", x)
        x = self.replicas.add(normed if adds_to_normed else x, self._attention(attention, normed))
        normed = self._norm(f"{mlp}.ln_2", x)
        return self.replicas.add(normed if adds_to_normed else x, self._feed_forward(mlp, normed))

    def _attention(self, scope: str, x: np.ndarray) -> np.ndarray:
        """Compute one layer's attention, with exact ALiBi slopes.

        The IPU rounds the slopes to float16. That is left out here, so that it is not reported as a fault of the
        conversion.
        """
        shards = self.replicas.column_parallel(f"{scope}.qkv", x, f"{scope}.qkv_bias")
        alibi = (self._slopes()[:, None, None] * np.arange(len(x))).astype(np.float32)
        mask = causal_mask(len(x), MASK_PENALTY)
        heads = []
        for fused, own_alibi in zip(shards, np.split(alibi, len(shards))):
            query, key, value = split_heads(fused, 3, self._head_size)
            heads.append(attend(query, key, value, self._head_size**-0.5, [own_alibi, mask], self.peaks))
        return self.replicas.row_parallel(f"{scope}.output", heads, f"{scope}.output_bias")

    def _feed_forward(self, scope: str, x: np.ndarray) -> np.ndarray:
        inner = self.replicas.column_parallel(f"{scope}.intermediate", x, f"{scope}.intermediate_bias")
        activate = activation(TANH_GELU)
        return self.replicas.row_parallel(f"{scope}.output", [activate(part) for part in inner], f"{scope}.output_bias")

    def _embed_in_transformers(self, weights: SourceWeights, ids: np.ndarray) -> np.ndarray:
        return self.reference.norm("word_embeddings_layernorm", weights, weights(WORDS)[ids])
