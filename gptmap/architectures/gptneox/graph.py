"""GPT-NeoX's graph, as the Dolly application has it."""

from __future__ import annotations

from functools import partial
from typing import Iterator

from torch import Tensor

from gptmap.architectures.gptneox import placement
from gptmap.architectures.gptneox.config import GPTNeoXConfig
from gptmap.graphs.activations import activation, as_graph_has_it
from gptmap.graphs.attention import MASK_PENALTY, Rotary, attend, causal_mask, split_heads
from gptmap.graphs.stages import Graph, Head, Stage
from gptmap.graphs.twin import ROTARY_MODULE_RELEASE, Twin, build, need_transformers, scaling_settings


class GPTNeoXGraph(Graph[GPTNeoXConfig]):
    @property
    def head(self) -> Head | None:
        return Head() if "head.weight" in self.variables else None

    def stages(self, ids: Tensor) -> Iterator[Stage]:
        yield self.embedding_stage("embeddings.word.weight", "embed_in.weight")
        for number in range(self.config.num_hidden_layers):
            yield self.layer_stage(number, self._layer, placement.layer(number, self.config.head_size))
        yield self.norm_stage(partial(self._norm, "ln_f"), "final_layer_norm", placement.FINAL_NORM)
        if self.head:
            yield self.head_stage("head", "embed_out.weight")

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.replicas.layer_norm(name, x, self.config.layer_norm_eps)

    def _layer(self, number: int, x: Tensor) -> Tensor:
        scope = f"decoder.{number}"
        attended = self.replicas.add(x, self._attention(f"{scope}.attention", self._norm(f"{scope}.ln_1", x)))
        normed = self._norm(f"{scope}.ln_2", x if self.config.use_parallel_residual else attended)
        return self.replicas.add(attended, self._feed_forward(f"{scope}.feed_forward", normed))

    def _attention(self, scope: str, x: Tensor) -> Tensor:
        rotary, mask = self._rotary(len(x)), causal_mask(len(x), MASK_PENALTY)
        heads = []
        for fused in self.replicas.column_parallel(f"{scope}.heads.qkv", x, f"{scope}.heads.qkv.bias"):
            query, key, value = split_heads(fused, 3, self.config.head_size)
            query, key = rotary.turn_halves(query), rotary.turn_halves(key)
            heads.append(attend(query, key, value, self.config.head_size**-0.5, mask, self.peaks))
        return self.replicas.row_parallel(f"{scope}.output", heads, f"{scope}.output_bias")

    def _rotary(self, tokens: int) -> Rotary:
        if self.config.rope_scaling:
            return self.twin.rotary(tokens)
        return Rotary.exact(tokens, int(self.config.head_size * self.config.rotary_pct), self.config.rotary_emb_base)

    def _feed_forward(self, scope: str, x: Tensor) -> Tensor:
        inner = self.replicas.column_parallel(f"{scope}.intermediate", x, f"{scope}.intermediate.bias")
        activate = activation(as_graph_has_it(self.config.hidden_act))
        return self.replicas.row_parallel(f"{scope}.output", [activate(part) for part in inner], f"{scope}.bias")

    def build_twin(self) -> Twin:
        config = self.config
        if config.rope_scaling:
            need_transformers(ROTARY_MODULE_RELEASE, "a GPT-NeoX with rope_scaling")
        need_transformers("4.25", "a GPT-NeoX")
        model = build(
            "GPTNeoXModel",
            num_hidden_layers=1,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            hidden_act=as_graph_has_it(config.hidden_act),
            layer_norm_eps=config.layer_norm_eps,
            use_parallel_residual=config.use_parallel_residual,
            rotary_pct=config.rotary_pct,
            rotary_emb_base=config.rotary_emb_base,
            **scaling_settings(config.rope_scaling, config.other),
        )
        return Twin(model, layers="layers", norms=["final_layer_norm"])


GRAPH = GPTNeoXGraph
