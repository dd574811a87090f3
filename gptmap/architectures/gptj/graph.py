"""GPT-J's graph, with plain or 4-bit weights."""

from __future__ import annotations

from functools import partial
from typing import Iterator, Mapping

from torch import Tensor

from gptmap.architectures.gptj.config import GPTJConfig
from gptmap.formats.stored import LazyArray
from gptmap.graphs.operations import Rotary, activation, as_graph_has_it, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, Placement, Rows, weight_and_bias, whole
from gptmap.graphs.reference import ReferenceModel, SourceWeights, build_empty_model
from gptmap.graphs.stages import Graph, HeadUse, Stage, StageReading
from gptmap.graphs.variables import CodedVariables, GraphVariables

HEAD = (Columns("head.weight", "lm_head.weight", transposed=True), Columns("head.bias", "lm_head.bias"))

ROTARY_BASE = 10000
HIGHEST_PADDING_BIAS = -1e3


def _layer_placements(number: int) -> list[Placement]:
    attention, mlp, source = f"decoder.{number}.attention", f"decoder.{number}.feed_forward", f"h.{number}"
    qkv = [f"{source}.attn.{part}_proj.weight" for part in "qkv"]
    return [
        *weight_and_bias(f"decoder.{number}.ln_1", f"{source}.ln_1"),
        Columns(f"{attention}.heads.qkv.weight", *qkv, transposed=True),
        Rows(f"{attention}.output.weight", f"{source}.attn.out_proj.weight", transposed=True),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.fc_in.weight", transposed=True),
        Columns(f"{mlp}.intermediate.bias", f"{source}.mlp.fc_in.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.fc_out.weight", transposed=True),
        whole(f"{mlp}.bias", f"{source}.mlp.fc_out.bias"),
    ]


class GPTJGraph(Graph[GPTJConfig]):
    @property
    def most_tokens(self) -> int:
        return min(self.config.n_positions, super().most_tokens)

    @property
    def head(self) -> HeadUse | None:
        return HeadUse() if "head.bias" in self.variables else None

    def address(self, stored: Mapping[str, LazyArray]) -> GraphVariables:
        qkv, output = (f"decoder.0.attention.{name}.weight_compressed" for name in ("heads.qkv", "output"))
        if qkv not in stored:
            return super().address(stored)
        # The axis that is not grouped comes first. One matrix alone does not show which that is at every degree.
        shards = stored[output].shape[0] if len(stored[output].shape) == 4 else 1
        inputs = self.config.n_embd, self.config.n_embd // shards
        groups_inputs = (stored[qkv].shape[-3], stored[output].shape[-3]) != inputs
        return CodedVariables(stored, lambda name: groups_inputs or name == "head.weight")

    def stages(self, ids: Tensor) -> Iterator[Stage]:
        yield self.embedding_stage("embeddings.word.weight", "wte.weight")
        for number in range(self.config.n_layer):
            yield self.layer_stage(number, self._layer, _layer_placements(number))
        yield self.norm_stage(partial(self._norm, "ln_f"), "ln_f", weight_and_bias("ln_f", "ln_f"))
        if self.head:
            run = partial(self.replicas.logits, "head", bias="head.bias")
            yield Stage("The head", run, _head_twin, HEAD, read=self._check_padding_bias)

    @property
    def _head_size(self) -> int:
        return self.config.n_embd // self.config.n_head

    @property
    def _rotary_dim(self) -> int:
        return self.config.rotary_dim or self._head_size

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.replicas.layer_norm(name, x, self.config.layer_norm_epsilon)

    def _layer(self, number: int, x: Tensor) -> Tensor:
        replicas, attention, mlp = self.replicas, f"decoder.{number}.attention", f"decoder.{number}.feed_forward"
        normed = self._norm(f"decoder.{number}.ln_1", x)
        heads = [self._attend(shard) for shard in replicas.column_parallel(f"{attention}.heads.qkv", normed)]
        x = replicas.add(x, replicas.row_parallel(f"{attention}.output", heads))

        inner = replicas.column_parallel(f"{mlp}.intermediate", normed, f"{mlp}.intermediate.bias")
        activate = activation(as_graph_has_it(self.config.activation_function))
        return replicas.add(
            x, replicas.row_parallel(f"{mlp}.output", [activate(part) for part in inner], f"{mlp}.bias")
        )

    def _attend(self, fused: Tensor) -> Tensor:
        query, key, value = split_heads(fused, 3, self._head_size)
        rotary = Rotary.exact(len(fused), self._rotary_dim, ROTARY_BASE)
        query, key = rotary.turn_neighbours(query), rotary.turn_neighbours(key)
        return attend(query, key, value, self._head_size**-0.5, causal_mask(len(fused)), self.peaks)

    def _check_padding_bias(self, weights: SourceWeights) -> StageReading:
        padding = self.variables.whole("head.bias")[len(weights("lm_head.bias")) :]
        if (padding > HIGHEST_PADDING_BIAS).any():
            return StageReading(
                faults=["The padding of lm_head.head.bias is not -1e4, so generation could choose padding."]
            )
        return StageReading()

    def build_twin(self) -> ReferenceModel:
        config = self.config
        model = build_empty_model(
            "GPTJModel",
            n_layer=1,
            n_embd=config.n_embd,
            n_head=config.n_head,
            n_inner=config.n_inner,
            n_positions=self.most_tokens,
            rotary_dim=self._rotary_dim,
            activation_function=as_graph_has_it(config.activation_function),
            layer_norm_epsilon=config.layer_norm_epsilon,
        )
        return ReferenceModel(model, layers="h", norms=["ln_f"])


def _head_twin(weights: SourceWeights, x: Tensor) -> Tensor:
    return x @ weights("lm_head.weight").T + weights("lm_head.bias")


GRAPH = GPTJGraph
