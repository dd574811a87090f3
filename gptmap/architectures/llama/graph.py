"""Llama's forward pass, as Graphcore's application computes it."""

from __future__ import annotations

from functools import partial
from typing import Collection, Iterator

import numpy as np

from gptmap.architectures.llama.config import LlamaConfig
from gptmap.graphs.operations import MASK_PENALTY, activation, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, Gathered, Placement, Rows, whole
from gptmap.graphs.rotary import Rotary
from gptmap.graphs.stages import Graph, HeadUse, StackNames, Stage

FINAL_NORM = (whole("ln_f.weight", "norm.weight"),)


def _layer_placements(number: int, config: LlamaConfig, source_names: Collection[str]) -> list[Placement]:
    scope = f"decoder.{number}"
    source = f"layers.{number}"
    is_fused = f"{source}.self_attn.qkv_proj.weight" in source_names
    places = [
        whole(f"{scope}.ln_1.weight", f"{source}.input_layernorm.weight"),
        *(_fused_inputs(scope, source, config) if is_fused else _separate_inputs(scope, source)),
        Rows(f"{scope}.attention.output.weight", f"{source}.self_attn.o_proj.weight", transposed=True),
        whole(f"{scope}.ln_2.weight", f"{source}.post_attention_layernorm.weight"),
        Rows(f"{scope}.feed_forward.down_proj.weight", f"{source}.mlp.down_proj.weight", transposed=True),
    ]
    if config.has_qkv_biases:
        query, key, value = (f"{source}.self_attn.{part}_proj.bias" for part in "qkv")
        places.append(Columns(f"{scope}.attention.heads.q.bias", query))
        places.append(Columns(f"{scope}.attention.heads.kv.bias", key, value))
    return places


def _separate_inputs(scope: str, source: str) -> list[Placement]:
    query, key, value = (f"{source}.self_attn.{part}_proj.weight" for part in "qkv")
    return [
        Columns(f"{scope}.attention.heads.q.weight", query, transposed=True),
        Columns(f"{scope}.attention.heads.kv.weight", key, value, transposed=True),
        Columns(f"{scope}.feed_forward.gate_proj.weight", f"{source}.mlp.gate_proj.weight", transposed=True),
        Columns(f"{scope}.feed_forward.up_proj.weight", f"{source}.mlp.up_proj.weight", transposed=True),
    ]


def _fused_inputs(scope: str, source: str, config: LlamaConfig) -> list[Placement]:
    """Describe how Phi-3's fused `qkv_proj` and `gate_up_proj` are divided among a layer's variables."""
    qkv = f"{source}.self_attn.qkv_proj.weight"
    gate_up = f"{source}.mlp.gate_up_proj.weight"
    queries = config.hidden_size
    keys = config.num_key_value_heads * config.head_size
    inner = config.intermediate_size
    return [
        Gathered(f"{scope}.attention.heads.q.weight", qkv, [[0]], queries),
        Gathered(f"{scope}.attention.heads.kv.weight", qkv, [[queries], [queries + keys]], keys),
        Gathered(f"{scope}.feed_forward.gate_proj.weight", gate_up, [[0]], inner),
        Gathered(f"{scope}.feed_forward.up_proj.weight", gate_up, [[inner]], inner),
    ]


class LlamaGraph(Graph[LlamaConfig]):
    stacks = (StackNames("layers", ("norm",), has_tanh_gelu=False),)

    @property
    def positions(self) -> int | None:
        """The maximum input length, which is the model's sliding window if it has one. The graph has no such window."""
        return self.config.window

    @property
    def head(self) -> HeadUse | None:
        return HeadUse() if "head.weight" in self.variables else None

    def stages(self, ids: np.ndarray) -> Iterator[Stage]:
        yield self.embedding_stage("embeddings.word.weight", "embed_tokens.weight")
        for number in range(self.config.num_hidden_layers):
            yield self.layer_stage(
                number, self._layer, _layer_placements(number, self.config, self.inputs.source_names)
            )
        yield self.norm_stage(partial(self._norm, "ln_f"), "norm", FINAL_NORM)
        if self.head:
            yield self.head_stage("head", "lm_head.weight")

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        return self.replicas.rms_norm(name, x, self.config.rms_norm_eps)

    def _layer(self, number: int, x: np.ndarray) -> np.ndarray:
        scope = f"decoder.{number}"
        x = self.replicas.add(x, self._attention(f"{scope}.attention", self._norm(f"{scope}.ln_1", x)))
        return self.replicas.add(x, self._feed_forward(f"{scope}.feed_forward", self._norm(f"{scope}.ln_2", x)))

    def _attention(self, scope: str, x: np.ndarray) -> np.ndarray:
        queries, keys_and_values = (
            self.replicas.column_parallel(name, x, f"{name}.bias" if self.config.has_qkv_biases else None)
            for name in (f"{scope}.heads.q", f"{scope}.heads.kv")
        )
        rotary = Rotary.of(len(x), self.config.head_size, self.config.rope_theta, self.config.rotary_scaling)
        mask = causal_mask(len(x), MASK_PENALTY)
        heads = []
        for own_queries, fused in zip(queries, keys_and_values):
            (query,) = split_heads(own_queries, 1, self.config.head_size)
            key, value = split_heads(fused, 2, self.config.head_size)
            query = rotary.turn_halves(query)
            key = rotary.turn_halves(key)
            heads.append(attend(query, key, value, self.config.head_size**-0.5, [mask], self.peaks))
        return self.replicas.row_parallel(f"{scope}.output", heads)

    def _feed_forward(self, scope: str, x: np.ndarray) -> np.ndarray:
        gates = self.replicas.column_parallel(f"{scope}.gate_proj", x)
        ups = self.replicas.column_parallel(f"{scope}.up_proj", x)
        activate = activation(self.config.hidden_act)
        gated = [self.peaks.see("gated product", activate(gate) * up) for gate, up in zip(gates, ups)]
        return self.replicas.row_parallel(f"{scope}.down_proj", gated)
