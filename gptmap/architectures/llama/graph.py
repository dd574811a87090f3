"""Llama's graph."""

from __future__ import annotations

from functools import partial
from typing import Iterator

from torch import Tensor

from gptmap.architectures.llama.config import LlamaConfig
from gptmap.graphs.operations import MASK_PENALTY, Rotary, activation, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, Placement, Rows, whole
from gptmap.graphs.reference import (
    ROTARY_MODULE_RELEASE,
    ReferenceModel,
    build_empty_model,
    need_transformers,
    scaling_settings,
)
from gptmap.graphs.stages import Graph, HeadUse, Stage

FINAL_NORM = (whole("ln_f.weight", "norm.weight"),)

STOCK_ROTARY_BASE = 10000


def _layer_placements(number: int) -> list[Placement]:
    attention, mlp, source = f"decoder.{number}.attention", f"decoder.{number}.feed_forward", f"layers.{number}"
    query, key, value, output = (f"{source}.self_attn.{part}_proj.weight" for part in "qkvo")
    return [
        whole(f"decoder.{number}.ln_1.weight", f"{source}.input_layernorm.weight"),
        Columns(f"{attention}.heads.q.weight", query, transposed=True),
        Columns(f"{attention}.heads.kv.weight", key, value, transposed=True),
        Rows(f"{attention}.output.weight", output, transposed=True),
        whole(f"decoder.{number}.ln_2.weight", f"{source}.post_attention_layernorm.weight"),
        Columns(f"{mlp}.gate_proj.weight", f"{source}.mlp.gate_proj.weight", transposed=True),
        Columns(f"{mlp}.up_proj.weight", f"{source}.mlp.up_proj.weight", transposed=True),
        Rows(f"{mlp}.down_proj.weight", f"{source}.mlp.down_proj.weight", transposed=True),
    ]


class LlamaGraph(Graph[LlamaConfig]):
    @property
    def head(self) -> HeadUse | None:
        return HeadUse() if "head.weight" in self.variables else None

    def stages(self, ids: Tensor) -> Iterator[Stage]:
        yield self.embedding_stage("embeddings.word.weight", "embed_tokens.weight")
        for number in range(self.config.num_hidden_layers):
            yield self.layer_stage(number, self._layer, _layer_placements(number))
        yield self.norm_stage(partial(self._norm, "ln_f"), "norm", FINAL_NORM)
        if self.head:
            yield self.head_stage("head", "lm_head.weight")

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.replicas.rms_norm(name, x, self.config.rms_norm_eps)

    def _layer(self, number: int, x: Tensor) -> Tensor:
        scope = f"decoder.{number}"
        x = self.replicas.add(x, self._attention(f"{scope}.attention", self._norm(f"{scope}.ln_1", x)))
        return self.replicas.add(x, self._feed_forward(f"{scope}.feed_forward", self._norm(f"{scope}.ln_2", x)))

    def _attention(self, scope: str, x: Tensor) -> Tensor:
        queries = self.replicas.column_parallel(f"{scope}.heads.q", x)
        keys_and_values = self.replicas.column_parallel(f"{scope}.heads.kv", x)
        rotary, mask = self._rotary(len(x)), causal_mask(len(x), MASK_PENALTY)
        heads = []
        for own_queries, fused in zip(queries, keys_and_values):
            (query,) = split_heads(own_queries, 1, self.config.head_size)
            key, value = split_heads(fused, 2, self.config.head_size)
            query, key = rotary.turn_halves(query), rotary.turn_halves(key)
            heads.append(attend(query, key, value, self.config.head_size**-0.5, mask, self.peaks))
        return self.replicas.row_parallel(f"{scope}.output", heads)

    def _rotary(self, tokens: int) -> Rotary:
        if self.config.rope_scaling:
            return self.twin.rotary(tokens)
        return Rotary.exact(tokens, self.config.head_size, self.config.rope_theta)

    def _feed_forward(self, scope: str, x: Tensor) -> Tensor:
        gates = self.replicas.column_parallel(f"{scope}.gate_proj", x)
        ups = self.replicas.column_parallel(f"{scope}.up_proj", x)
        activate = activation(self.config.hidden_act)
        gated = [self.peaks.see("gated product", activate(gate) * up) for gate, up in zip(gates, ups)]
        return self.replicas.row_parallel(f"{scope}.down_proj", gated)

    def build_twin(self) -> ReferenceModel:
        config = self.config
        # The newest need comes first, so that one upgrade is enough.
        if config.rope_scaling:
            need_transformers(ROTARY_MODULE_RELEASE, "a Llama with rope_scaling")
        if config.rope_theta != STOCK_ROTARY_BASE:
            need_transformers("4.33", f"a Llama whose rope_theta is {config.rope_theta:g}")
        if config.num_key_value_heads != config.num_attention_heads:
            need_transformers("4.31", "a Llama with grouped key-value heads")
        need_transformers("4.28", "a Llama")
        model = build_empty_model(
            "LlamaModel",
            num_hidden_layers=1,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_key_value_heads=config.num_key_value_heads,
            hidden_act=config.hidden_act,
            rms_norm_eps=config.rms_norm_eps,
            rope_theta=float(config.rope_theta),
            **scaling_settings(config.rope_scaling, config.other),
        )
        return ReferenceModel(model, layers="layers", norms=["norm"])


GRAPH = LlamaGraph
