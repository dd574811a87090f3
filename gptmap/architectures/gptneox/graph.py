"""GPT-NeoX's forward pass, as Graphcore's Dolly application computes it."""

from __future__ import annotations

from functools import partial
from typing import Iterator

import numpy as np

from gptmap.architectures.gptneox.config import GPTNeoXConfig
from gptmap.graphs.operations import MASK_PENALTY, activation, as_graph_has_it, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, HeadByHead, Placement, Rows, weight_and_bias, whole
from gptmap.graphs.rotary import Rotary
from gptmap.graphs.stages import Graph, HeadUse, StackNames, Stage

FINAL_NORM = weight_and_bias("ln_f", "final_layer_norm")


def _layer_placements(number: int, head_size: int) -> list[Placement]:
    attention = f"decoder.{number}.attention"
    mlp = f"decoder.{number}.feed_forward"
    source = f"layers.{number}"
    return [
        *weight_and_bias(f"decoder.{number}.ln_1", f"{source}.input_layernorm"),
        HeadByHead(f"{attention}.heads.qkv.weight", f"{source}.attention.query_key_value.weight", head_size),
        HeadByHead(f"{attention}.heads.qkv.bias", f"{source}.attention.query_key_value.bias", head_size),
        Rows(f"{attention}.output.weight", f"{source}.attention.dense.weight", transposed=True),
        whole(f"{attention}.output_bias", f"{source}.attention.dense.bias"),
        *weight_and_bias(f"decoder.{number}.ln_2", f"{source}.post_attention_layernorm"),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.dense_h_to_4h.weight", transposed=True),
        Columns(f"{mlp}.intermediate.bias", f"{source}.mlp.dense_h_to_4h.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.dense_4h_to_h.weight", transposed=True),
        whole(f"{mlp}.bias", f"{source}.mlp.dense_4h_to_h.bias"),
    ]


class GPTNeoXGraph(Graph[GPTNeoXConfig]):
    stacks = (StackNames("layers", ("final_layer_norm",)),)

    @property
    def head(self) -> HeadUse | None:
        return HeadUse() if "head.weight" in self.variables else None

    def stages(self, ids: np.ndarray) -> Iterator[Stage]:
        yield self.embedding_stage("embeddings.word.weight", "embed_in.weight")
        for number in range(self.config.num_hidden_layers):
            yield self.layer_stage(number, self._layer, _layer_placements(number, self.config.head_size))
        yield self.norm_stage(partial(self._norm, "ln_f"), "final_layer_norm", FINAL_NORM)
        if self.head:
            yield self.head_stage("head", "embed_out.weight")

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        return self.replicas.layer_norm(name, x, self.config.layer_norm_eps)

    def _layer(self, number: int, x: np.ndarray) -> np.ndarray:
        scope = f"decoder.{number}"
        attended = self.replicas.add(x, self._attention(f"{scope}.attention", self._norm(f"{scope}.ln_1", x)))
        normed = self._norm(f"{scope}.ln_2", x if self.config.use_parallel_residual else attended)
        return self.replicas.add(attended, self._feed_forward(f"{scope}.feed_forward", normed))

    def _attention(self, scope: str, x: np.ndarray) -> np.ndarray:
        rotary = Rotary.of(len(x), self.config.rotary_dim, self.config.rotary_emb_base, self.config.rotary_scaling)
        mask = causal_mask(len(x), MASK_PENALTY)
        heads = []
        for fused in self.replicas.column_parallel(f"{scope}.heads.qkv", x, f"{scope}.heads.qkv.bias"):
            query, key, value = split_heads(fused, 3, self.config.head_size)
            query = rotary.turn_halves(query)
            key = rotary.turn_halves(key)
            heads.append(attend(query, key, value, self.config.head_size**-0.5, [mask], self.peaks))
        return self.replicas.row_parallel(f"{scope}.output", heads, f"{scope}.output_bias")

    def _feed_forward(self, scope: str, x: np.ndarray) -> np.ndarray:
        inner = self.replicas.column_parallel(f"{scope}.intermediate", x, f"{scope}.intermediate.bias")
        activate = activation(as_graph_has_it(self.config.hidden_act))
        return self.replicas.row_parallel(f"{scope}.output", [activate(part) for part in inner], f"{scope}.bias")
