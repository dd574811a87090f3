"""T5's graph. The encoder's layers are numbered first.

In the decoder, what passes from stage to stage is the decoder's tokens with the encoder's output beneath them.
"""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Iterator

import torch
from torch import Tensor

from gptmap.architectures.t5 import placement
from gptmap.architectures.t5.config import T5Config
from gptmap.errors import GptmapError
from gptmap.graphs.activations import activation, as_graph_has_it
from gptmap.graphs.attention import MASK_PENALTY, attend, causal_mask, split_heads
from gptmap.graphs.places import Rows
from gptmap.graphs.stages import Choice, Graph, Head, Stage
from gptmap.graphs.twin import Twin, Weights, build, need_transformers

WORDS = "embeddings.word.weight"
FLOAT32_MASK_PENALTY = -1e9


class T5Graph(Graph[T5Config]):
    @property
    def head(self) -> Head | None:
        if "head.weight" not in self.variables:
            return None
        return Head(Choice.PADDED, labels_are_next_tokens=False, loss_covers_padding=True)

    def stages(self, ids: Tensor) -> Iterator[Stage]:
        layers = self.config.num_layers
        yield self.embedding_stage(WORDS, "shared.weight")
        for number in range(layers):
            yield Stage(
                f"Layer {number} (the encoder's {number})",
                run=partial(self._encoder_layer, number),
                twin=partial(self._encoder_layer_twin, number),
                places=placement.layer("encoder", number),
                new=placement.unused(number),
                layer=number,
            )
        yield self._bridge_stage(ids)
        for number in range(layers):
            yield Stage(
                f"Layer {layers + number} (the decoder's {number})",
                run=partial(self._decoder_layer, number),
                twin=partial(self._decoder_layer_twin, number),
                places=placement.layer("decoder", number),
                layer=layers + number,
            )
        yield Stage(
            "The final norm",
            run=lambda both: self._norm("ln_f", both[: len(ids)]),
            twin=lambda weights, both: self.twin.norm("final_layer_norm", weights, both[: len(ids)]),
            places=[placement.FINAL_NORM],
        )
        if self.head:
            yield self.head_stage("head", "lm_head.weight")

    def _bridge_stage(self, ids: Tensor) -> Stage:
        """The decoder gets the same tokens, shifted right."""
        shifted = torch.cat([torch.tensor([self._start_token]), ids[:-1]])

        def run(x: Tensor) -> Tensor:
            return torch.cat([self.replicas.look_up([WORDS], shifted), self._norm("encoder_head.ln_f", x)])

        def twin(weights: Weights, x: Tensor) -> Tensor:
            memory = self._encoder_twin.norm("final_layer_norm", weights, x)
            return torch.cat([weights("shared.weight")[shifted], memory])

        return Stage("The decoder's input", run, twin, [placement.ENCODER_NORM, Rows(WORDS, "shared.weight")])

    @property
    def _start_token(self) -> int:
        token = self.config.other.get("decoder_start_token_id") or 0
        if not isinstance(token, int) or not 0 <= token < self.config.vocab_size:
            raise GptmapError(f"decoder_start_token_id is {token!r}, which is no token of the model. Mend the config.")
        return token

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.replicas.rms_norm(name, x, self.config.layer_norm_epsilon)

    def _encoder_layer(self, number: int, x: Tensor) -> Tensor:
        x = self.replicas.add(x, self._self_attention("encoder", number, x))
        return self.replicas.add(x, self._feed_forward(f"encoder.{number}", x))

    def _decoder_layer(self, number: int, both: Tensor) -> Tensor:
        x, memory = both.chunk(2)
        x = self.replicas.add(x, self._self_attention("decoder", number, x))
        x = self.replicas.add(x, self._cross_attention(f"decoder.{number}", x, memory))
        x = self.replicas.add(x, self._feed_forward(f"decoder.{number}", x))
        return torch.cat([x, memory])

    def _self_attention(self, stack: str, number: int, x: Tensor) -> Tensor:
        scope, is_causal = f"{stack}.{number}", stack == "decoder"
        shards = self.replicas.column_parallel(f"{scope}.attention.heads.qkv", self._norm(f"{scope}.ln_1", x))
        tables = self.variables.entries(placement.POSITION_TABLES[stack]).chunk(len(shards))
        buckets = self._buckets(len(x), is_causal)
        penalty = MASK_PENALTY if self.variables.stored[WORDS].dtype == "float16" else FLOAT32_MASK_PENALTY
        mask = causal_mask(len(x), penalty if is_causal else 0.0)
        heads = []
        for fused, table in zip(shards, tables):
            query, key, value = split_heads(fused, 3, self.config.d_kv)
            heads.append(attend(query, key, value, 1.0, table[buckets].permute(2, 0, 1) + mask, self.peaks))
        return self.replicas.row_parallel(f"{scope}.attention.output", heads)

    def _buckets(self, tokens: int, is_causal: bool) -> Tensor:
        """The row of the position table for each query and key."""
        ahead = torch.arange(tokens)[None] - torch.arange(tokens)[:, None]
        count = self.config.relative_attention_num_buckets // (1 if is_causal else 2)
        distance = (-ahead).clamp(min=0) if is_causal else ahead.abs()
        exact = count // 2
        reach = math.log(self.config.relative_attention_max_distance / exact)
        far = exact + (torch.log(distance.clamp(min=1).float() / exact) / reach * (count - exact)).long()
        buckets = torch.where(distance < exact, distance, far.clamp(max=count - 1))
        return buckets if is_causal else buckets + count * (ahead > 0)

    def _cross_attention(self, scope: str, x: Tensor, memory: Tensor) -> Tensor:
        queries = self.replicas.column_parallel(f"{scope}.cross_attention.heads.q", self._norm(f"{scope}.ln_2", x))
        keys_and_values = self.replicas.column_parallel(f"{scope}.cross_attention.heads.kv", memory)
        heads = []
        for own_queries, fused in zip(queries, keys_and_values):
            (query,) = split_heads(own_queries, 1, self.config.d_kv)
            key, value = split_heads(fused, 2, self.config.d_kv)
            heads.append(attend(query, key, value, 1.0, 0.0, self.peaks))
        return self.replicas.row_parallel(f"{scope}.cross_attention.output", heads)

    def _feed_forward(self, scope: str, x: Tensor) -> Tensor:
        activate, gated = activation(as_graph_has_it(self.config.dense_act_fn)), []
        for fused in self.replicas.column_parallel(
            f"{scope}.feed_forward.intermediate", self._norm(f"{scope}.ln_3", x)
        ):
            gate, up = fused.chunk(2, dim=-1)
            gated.append(self.peaks.see("gated product", activate(gate) * up))
        return self.replicas.row_parallel(f"{scope}.feed_forward.output", gated)

    def _encoder_layer_twin(self, number: int, weights: Weights, x: Tensor) -> Tensor:
        return self._encoder_twin.layer(number, _with_first_table(weights), x)

    def _decoder_layer_twin(self, number: int, weights: Weights, both: Tensor) -> Tensor:
        x, memory = both.chunk(2)
        x = self.twin.layer(number, _with_first_table(weights), x, encoder_hidden_states=memory[None])
        return torch.cat([x, memory])

    def build_twin(self) -> Twin:
        return self._build_stack("decoder")

    @cached_property
    def _encoder_twin(self) -> Twin:
        return self._build_stack("encoder")

    def _build_stack(self, stack: str) -> Twin:
        config = self.config
        need_transformers("4.25", "a T5")
        model = build(
            "T5Model",
            num_layers=1,
            d_model=config.d_model,
            d_kv=config.d_kv,
            d_ff=config.d_ff,
            num_heads=config.num_heads,
            relative_attention_num_buckets=config.relative_attention_num_buckets,
            relative_attention_max_distance=config.relative_attention_max_distance,
            layer_norm_epsilon=config.layer_norm_epsilon,
            feed_forward_proj=f"gated-{as_graph_has_it(config.dense_act_fn)}",
        )
        return Twin(model.get_submodule(stack), layers="block", norms=["final_layer_norm"], prefix=f"{stack}.")


def _with_first_table(weights: Weights) -> Weights:
    """The twin runs every layer as its first, which is the one that holds the position table."""

    def look_up(name: str) -> Tensor:
        if name.endswith(placement.POSITION_SOURCE):
            stack = name.partition(".")[0]
            return weights(f"{stack}.block.0.{placement.POSITION_SOURCE}")
        return weights(name)

    return look_up


GRAPH = T5Graph
