"""GPT-J's forward pass, with plain or 4-bit weights."""

from __future__ import annotations

from functools import partial
from typing import Collection, Iterator, Mapping

import numpy as np

from gptmap.architectures.gptj.config import GPTJConfig
from gptmap.formats.stored import LazyArray
from gptmap.graphs.operations import activation, as_graph_has_it, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, Gathered, Placement, Rows, weight_and_bias, whole
from gptmap.graphs.rotary import Rotary
from gptmap.graphs.stages import Graph, HeadUse, SourceWeights, StackNames, Stage, StageReading
from gptmap.graphs.variables import CodedVariables, GraphVariables

HEAD = (Columns("head.weight", "lm_head.weight", transposed=True), Columns("head.bias", "lm_head.bias"))

ROTARY_BASE = 10000
HIGHEST_PADDING_BIAS = -1e3


def _qkv_placement(variable: str, scope: str, hidden: int, source_names: Collection[str]) -> Placement:
    """Describe how GPT-J's three Q, K and V tensors, or CodeGen's fused one, make up the QKV variable."""
    if f"{scope}.qkv_proj.weight" not in source_names:
        return Columns(variable, *(f"{scope}.{part}_proj.weight" for part in "qkv"), transposed=True)
    run = hidden // 4
    queries, values, keys = (range(part * run, 3 * hidden, 3 * run) for part in range(3))
    return Gathered(variable, f"{scope}.qkv_proj.weight", [queries, keys, values], run)


def _layer_placements(number: int, hidden: int, source_names: Collection[str]) -> list[Placement]:
    attention = f"decoder.{number}.attention"
    mlp = f"decoder.{number}.feed_forward"
    source = f"h.{number}"
    return [
        *weight_and_bias(f"decoder.{number}.ln_1", f"{source}.ln_1"),
        _qkv_placement(f"{attention}.heads.qkv.weight", f"{source}.attn", hidden, source_names),
        Rows(f"{attention}.output.weight", f"{source}.attn.out_proj.weight", transposed=True),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.fc_in.weight", transposed=True),
        Columns(f"{mlp}.intermediate.bias", f"{source}.mlp.fc_in.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.fc_out.weight", transposed=True),
        whole(f"{mlp}.bias", f"{source}.mlp.fc_out.bias"),
    ]


class GPTJGraph(Graph[GPTJConfig]):
    stacks = (StackNames("h", ("ln_f",)),)

    @property
    def positions(self) -> int:
        return self.config.n_positions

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

    def stages(self, ids: np.ndarray) -> Iterator[Stage]:
        yield self.embedding_stage("embeddings.word.weight", "wte.weight")
        for number in range(self.config.n_layer):
            places = _layer_placements(number, self.config.n_embd, self.inputs.source_names)
            yield self.layer_stage(number, self._layer, places)
        yield self.norm_stage(partial(self._norm, "ln_f"), "ln_f", weight_and_bias("ln_f", "ln_f"))
        if self.head:
            run = partial(self.replicas.logits, "head", bias="head.bias")
            yield Stage("The head", run, _head_in_transformers, HEAD, read=self._check_padding_bias)

    @property
    def _head_size(self) -> int:
        return self.config.n_embd // self.config.n_head

    @property
    def _rotary_dim(self) -> int:
        return self.config.rotary_dim or self._head_size

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        return self.replicas.layer_norm(name, x, self.config.layer_norm_epsilon)

    def _layer(self, number: int, x: np.ndarray) -> np.ndarray:
        replicas = self.replicas
        attention = f"decoder.{number}.attention"
        mlp = f"decoder.{number}.feed_forward"
        normed = self._norm(f"decoder.{number}.ln_1", x)
        heads = [self._attend(shard) for shard in replicas.column_parallel(f"{attention}.heads.qkv", normed)]
        x = replicas.add(x, replicas.row_parallel(f"{attention}.output", heads))

        inner = replicas.column_parallel(f"{mlp}.intermediate", normed, f"{mlp}.intermediate.bias")
        activate = activation(as_graph_has_it(self.config.activation_function))
        return replicas.add(
            x, replicas.row_parallel(f"{mlp}.output", [activate(part) for part in inner], f"{mlp}.bias")
        )

    def _attend(self, fused: np.ndarray) -> np.ndarray:
        query, key, value = split_heads(fused, 3, self._head_size)
        rotary = Rotary.of(len(fused), self._rotary_dim, ROTARY_BASE)
        query = rotary.turn_neighbours(query)
        key = rotary.turn_neighbours(key)
        return attend(query, key, value, self._head_size**-0.5, [causal_mask(len(fused))], self.peaks)

    def _check_padding_bias(self, weights: SourceWeights) -> StageReading:
        padding = self.variables.whole("head.bias")[len(weights("lm_head.bias")) :]
        if (padding > HIGHEST_PADDING_BIAS).any():
            return StageReading(
                faults=["The padding of lm_head.head.bias is not -1e4, so generation could choose padding."]
            )
        return StageReading()


def _head_in_transformers(weights: SourceWeights, x: np.ndarray) -> np.ndarray:
    return np.asarray(x @ weights("lm_head.weight").T + weights("lm_head.bias"))
