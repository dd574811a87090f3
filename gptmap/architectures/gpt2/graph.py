"""GPT-2's graphs: the one-dimensional one, and the two-dimensional one both stock and corrected."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Iterator

import torch
from torch import Tensor, nn

from gptmap.architectures.gpt2 import placement, readings
from gptmap.architectures.gpt2.config import GPT2Config
from gptmap.architectures.gpt2.placement import POSITIONS, WORDS
from gptmap.graphs.activations import activation, as_graph_has_it
from gptmap.graphs.attention import attend, causal_mask, split_heads
from gptmap.graphs.places import Columns, Rows, weight_and_bias
from gptmap.graphs.stages import Choice, Graph, Head, Reading, Stage
from gptmap.graphs.twin import Twin, Weights, build

LOSS_OFFSET = "loss.fwd.word_offset"
OFFSETS = {f"{WORDS}.offset": WORDS, f"{POSITIONS}.offset": POSITIONS, LOSS_OFFSET: WORDS}


class GPT2Graph(Graph[GPT2Config]):
    prefixes = r"(transformer\.|lm_head\.|head\.)+"

    @property
    def most_tokens(self) -> int:
        return min(self.config.n_positions, super().most_tokens)

    @property
    def head(self) -> Head:
        if self._compares_scores:
            return Head(Choice.NONE, predicts_tokens=False)
        if self._is_pretraining:
            return Head(Choice.NONE, loss_skips_zero=True, loss_covers_padding=True)
        return Head(Choice.SESSION if self._generates else Choice.NONE, loss_skips_zero=True)

    def stages(self, ids: Tensor) -> Iterator[Stage]:
        yield Stage("The embedding", self._embed, _embed_twin, placement.EMBEDDINGS, self._offsets())
        for number in range(self.config.n_layer):
            places = placement.layer(number, self._is_2d, self._is_stock)
            yield replace(self.layer_stage(number, self._layer, places), read=partial(self._read_layer, number))
        yield from self._output_stages()

    @property
    def _is_2d(self) -> bool:
        return "decoder.0.attention.heads.qkv_bias" in self.variables

    @property
    def _is_stock(self) -> bool:
        return self._is_2d and self.setting.is_stock

    @property
    def _is_pretraining(self) -> bool:
        return self._is_2d or LOSS_OFFSET in self.variables

    @property
    def _generates(self) -> bool:
        return self.state_names["ln_f.weight"].startswith("lm_head.")

    @property
    def _compares_scores(self) -> bool:
        return "score.weight" in self.variables and "score.weight" in self.setting.source_names

    def _offsets(self) -> dict[str, Tensor]:
        offsets = {}
        for name, table in OFFSETS.items():
            if name in self.variables:
                matrix = self.variables.matrix(f"{table}.weight")
                offsets[name] = torch.arange(matrix.replicas // self.setting.feature_blocks) * matrix.height
        return offsets

    def _embed(self, ids: Tensor) -> Tensor:
        return self.replicas.add(self._look_up(WORDS, ids), self._look_up(POSITIONS, torch.arange(len(ids))))

    def _look_up(self, table: str, ids: Tensor) -> Tensor:
        offsets = f"{table}.offset" if f"{table}.offset" in self.variables else None
        return self.replicas.look_up([f"{table}.weight"], ids, offsets)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.replicas.layer_norm(name, x, self.config.layer_norm_epsilon)

    def _layer(self, number: int, x: Tensor) -> Tensor:
        replicas, biases = self.replicas, placement.biases(number, self._is_2d)
        attention, mlp = f"decoder.{number}.attention", f"decoder.{number}.feed_forward"
        update = self._attention(number, self._norm(f"{attention}.ln_1", x))
        x = replicas.add(x, update + self.variables.whole(biases.attention))

        inner = replicas.column_parallel(f"{mlp}.intermediate", self._norm(f"{mlp}.ln_2", x), biases.intermediate)
        activate = activation(as_graph_has_it(self.config.activation_function))
        return replicas.add(
            x, replicas.row_parallel(f"{mlp}.output", [activate(part) for part in inner], biases.output)
        )

    def _attention(self, number: int, x: Tensor) -> Tensor:
        scope = f"decoder.{number}.attention"
        shards = self.replicas.column_parallel(f"{scope}.heads.qkv", x)
        entries = self.variables.entries(placement.biases(number, self._is_2d).qkv)
        if not self._is_stock:
            heads = [self._attend(number, shard + entry) for shard, entry in zip(shards, entries)]
            return self.replicas.row_parallel(f"{scope}.output", heads)
        # In the stock graph, replica (i, j) adds entry j.
        blocks = []
        for j, entry in enumerate(entries):
            heads = [self._attend(number, shard + entry) for shard in shards]
            blocks.append(self.replicas.row_block(f"{scope}.output", heads, j))
        return torch.cat(blocks, dim=-1)

    def _attend(self, number: int, fused: Tensor) -> Tensor:
        head_size = self.config.n_embd // self.config.n_head
        scale = head_size**-0.5 if self.config.scale_attn_weights else 1.0
        if self.config.scale_attn_by_inverse_layer_idx:
            scale /= number + 1
        query, key, value = split_heads(fused, 3, head_size)
        return attend(query, key, value, scale, causal_mask(len(fused)), self.peaks)

    def _read_layer(self, number: int, weights: Weights) -> Reading:
        if not self._is_stock:
            return Reading()
        return readings.stock_layer(self.variables, weights, number, self.config.n_head)

    def _output_stages(self) -> Iterator[Stage]:
        """A layout that has no head to compare runs the tied one all the same, for the figures of its logits."""
        norm = self.norm_stage(partial(self._norm, "ln_f"), "ln_f", weight_and_bias("ln_f", "ln_f"))
        if self._compares_scores:
            yield Stage(
                "The score head",
                run=self._score,
                twin=lambda weights, x: norm.twin(weights, x) @ weights("score.weight").T,
                places=[*norm.places, Columns("score.weight", "score.weight", transposed=True)],
                new=["score.bias"],
                read=lambda _: readings.score_head(self.variables),
            )
            return
        if "score.weight" in self.variables:
            reading = Reading(notes=["The source has no score head, so the checkpoint's need only be finite."])
            yield replace(norm, new=["score.weight", "score.bias"], read=lambda _: reading)
        else:
            yield norm
        yield self._tied_head_stage()

    def _tied_head_stage(self) -> Stage:
        """A source whose head is not its embedding is another model, for a layout that uses the head."""
        has_head = "lm_head.weight" in self.setting.source_names and (self._is_pretraining or self._generates)
        source = "lm_head.weight" if has_head else "wte.weight"
        return self.tied_head_stage([Rows(f"{WORDS}.weight", source)])

    def _score(self, x: Tensor) -> Tensor:
        """The classes' logits, after each token."""
        return self.replicas.logits("score", self._norm("ln_f", x), "score.bias")

    def build_twin(self) -> Twin:
        config, positions = self.config, self.most_tokens
        model = build(
            "GPT2Model",
            n_layer=config.n_layer,
            n_embd=config.n_embd,
            n_head=config.n_head,
            n_inner=config.n_inner,
            n_positions=positions,
            activation_function=as_graph_has_it(config.activation_function),
            layer_norm_epsilon=config.layer_norm_epsilon,
            scale_attn_weights=config.scale_attn_weights,
            scale_attn_by_inverse_layer_idx=config.scale_attn_by_inverse_layer_idx,
        )
        # A layer's input has its positions added already.
        model.wpe = nn.Embedding(positions, config.n_embd, _weight=torch.zeros(positions, config.n_embd), _freeze=True)
        return Twin(model, layers="h", norms=["ln_f"])


def _embed_twin(weights: Weights, ids: Tensor) -> Tensor:
    return weights("wte.weight")[ids] + weights("wpe.weight")[: len(ids)]


GRAPH = GPT2Graph
