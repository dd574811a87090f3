"""GPT-2's forward pass, for the one-dimensional graph and for the stock and corrected two-dimensional graphs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Iterator, NamedTuple

import numpy as np

from gptmap.architectures.gpt2.config import GPT2Config
from gptmap.graphs.operations import activation, as_graph_has_it, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, Placement, PooledThirds, Rows, Thirds, weight_and_bias, whole
from gptmap.graphs.stages import Graph, HeadUse, SourceWeights, StackNames, Stage, StageReading, TokenChoice
from gptmap.graphs.variables import GraphVariables

WORDS = "embeddings.word"
POSITIONS = "embeddings.positional"
EMBEDDINGS = (Rows(f"{WORDS}.weight", "wte.weight"), Rows(f"{POSITIONS}.weight", "wpe.weight"))

SHORTEST_QUERY_BIAS = 1 / 64  # of the longest

LOSS_OFFSET = "loss.fwd.word_offset"
OFFSETS = {f"{WORDS}.offset": WORDS, f"{POSITIONS}.offset": POSITIONS, LOSS_OFFSET: WORDS}


class BiasNames(NamedTuple):
    qkv: str
    attention: str
    intermediate: str
    output: str


def _bias_names(number: int, is_2d: bool) -> BiasNames:
    """Return the names of a layer's biases, which differ between the GPT-2 and the GPT-3 175B applications."""
    attention = f"decoder.{number}.attention"
    mlp = f"decoder.{number}.feed_forward"
    if is_2d:
        return BiasNames(
            f"{attention}.heads.qkv_bias", f"{attention}.output_bias", f"{mlp}.intermediate_bias", f"{mlp}.output_bias"
        )
    return BiasNames(f"{attention}.heads.qkv.bias", f"{attention}.bias", f"{mlp}.intermediate.bias", f"{mlp}.bias")


def _layer_placements(number: int, is_2d: bool, is_stock: bool) -> list[Placement]:
    attention = f"decoder.{number}.attention"
    mlp = f"decoder.{number}.feed_forward"
    source = f"h.{number}"
    bias = _bias_names(number, is_2d)
    qkv_bias = PooledThirds if is_stock else Thirds
    return [
        *weight_and_bias(f"{attention}.ln_1", f"{source}.ln_1"),
        Thirds(f"{attention}.heads.qkv.weight", f"{source}.attn.c_attn.weight"),
        qkv_bias(bias.qkv, f"{source}.attn.c_attn.bias"),
        Rows(f"{attention}.output.weight", f"{source}.attn.c_proj.weight"),
        whole(bias.attention, f"{source}.attn.c_proj.bias"),
        *weight_and_bias(f"{mlp}.ln_2", f"{source}.ln_2"),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.c_fc.weight"),
        Columns(bias.intermediate, f"{source}.mlp.c_fc.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.c_proj.weight"),
        whole(bias.output, f"{source}.mlp.c_proj.bias"),
    ]


def _read_score_head(variables: GraphVariables) -> StageReading:
    """Prepare a classifier checkpoint for comparison with its source, by folding the score bias into `ln_f.bias`."""
    score = variables.as_rows("score.weight").astype(float)
    bias = variables.whole("score.bias").astype(float)
    if not bias.any() or not np.isfinite(score).all():
        return StageReading()
    shifted = variables.whole("ln_f.bias") + bias @ np.linalg.pinv(score)
    return StageReading(
        derived={"ln_f.bias": shifted.astype(np.float32)[None]},
        computed={"ln_f.bias"},
        notes=["score.bias is not zero, so ln_f.bias is compared with that bias folded in, as an export has it."],
    )


def _read_stock_layer(variables: GraphVariables, weights: SourceWeights, number: int, heads: int) -> StageReading:
    """Prepare one layer of a source for comparison with a stock-graph checkpoint, by folding its QKV bias."""
    shards = variables.matrix(f"decoder.{number}.attention.output.weight").replicas // variables.feature_blocks
    reading = _read_bias_rows(variables, number, shards)
    groups = weights(f"h.{number}.attn.c_attn.bias").reshape(3, shards, -1)
    if not (groups == groups[:, :1]).all():
        _fold(weights, f"h.{number}", heads, reading)
    return reading


def _read_bias_rows(variables: GraphVariables, number: int, shards: int) -> StageReading:
    names = _bias_names(number, is_2d=True)
    bias_rows = variables.as_rows(names.qkv)
    if all(bias_row.tobytes() == bias_rows[0].tobytes() for bias_row in bias_rows):
        return StageReading(derived={names.qkv: np.tile(bias_rows[0], (shards, 1))})

    mean = bias_rows.mean(axis=0, dtype=float)
    reading = StageReading(derived={names.qkv: np.tile(mean.astype(np.float32), (shards, 1))}, computed={names.qkv})
    queries, _, values = np.hsplit(bias_rows - mean, 3)
    if values.any():
        shift = _shift(variables, f"decoder.{number}.attention.output.weight", values)
        reading.derived[names.attention] = (variables.as_rows(names.attention) + shift).astype(np.float32)
        reading.computed.add(names.attention)
    if queries.any():
        reading.excess = (
            "Training has made the query parts of qkv_bias's rows unequal, which no GPT-2 can express. "
            "The layers' errors show what taking their mean costs."
        )
        reading.notes.append(reading.excess)
    return reading


def _shift(variables: GraphVariables, output: str, values: np.ndarray) -> np.ndarray:
    """Return what the value biases add to the attention's output. The result has one row for each index along `tp2`."""
    matrix = variables.matrix(output)
    blocks = variables.feature_blocks
    shift = np.zeros((blocks, matrix.width))
    for replica in range(matrix.replicas):
        j = replica % blocks
        for band in matrix.bands(replica):
            shift[j, band.columns] += values[j, band.rows] @ band.values.astype(float)
    return shift


def _fold(weights: SourceWeights, scope: str, heads: int, reading: StageReading) -> None:
    """Rewrite a layer so that all its heads share one QKV bias, without changing its outputs."""
    fused = weights(f"{scope}.attn.c_attn.weight").astype(float)
    matrix = fused.reshape(len(fused), 3, heads, -1)
    bias = weights(f"{scope}.attn.c_attn.bias").astype(float).reshape(3, heads, -1)
    norm_bias = weights(f"{scope}.ln_1.bias").astype(float)

    is_live = matrix[:, 0].any(axis=(0, 2)) | bias[0].any(axis=1)
    matrix[:, 1, ~is_live] = 0
    if _has_short_query(bias[0, is_live]):
        lift = weights(f"{scope}.ln_1.weight").astype(float) / 4
        norm_bias += lift
        bias -= (lift @ fused).reshape(bias.shape)
    if _has_short_query(bias[0, is_live]):
        reading.faults.append(f"{scope}.attn.c_attn.bias cannot be folded, so no stock graph computes this source.")
        return

    projection = weights(f"{scope}.attn.c_proj.weight").astype(float)
    output_bias = weights(f"{scope}.attn.c_proj.bias").astype(float) + bias[2].flatten() @ projection
    common = np.zeros_like(bias)
    if bias[0].any():
        common[0] = _transform_heads(matrix, bias[0], is_live)
    reading.rewritten = {
        f"{scope}.ln_1.bias": norm_bias.astype(np.float32),
        f"{scope}.attn.c_attn.weight": fused.astype(np.float32),
        f"{scope}.attn.c_attn.bias": common.flatten().astype(np.float32),
        f"{scope}.attn.c_proj.bias": output_bias.astype(np.float32),
    }
    reading.notes.append("The source is folded for the stock graph. A folded value may differ in its last bit.")


def _has_short_query(queries: np.ndarray) -> bool:
    lengths = np.linalg.norm(queries, axis=1)
    return len(lengths) > 0 and bool(lengths.min() < SHORTEST_QUERY_BIAS * lengths.max())


def _transform_heads(matrix: np.ndarray, queries: np.ndarray, is_live: np.ndarray) -> float:
    """Apply the fold to the query and key weights in `matrix`, in place.

    Each head's queries are reflected and scaled until all elements of their bias equal one number, which is returned.
    """
    size = queries.shape[1]
    lengths = np.linalg.norm(queries, axis=1)
    middle = math.sqrt(lengths[is_live].min() * lengths[is_live].max() / size)
    common = float(np.exp2(np.log2(middle).round()))
    for head in np.flatnonzero(is_live):
        sign = 1.0 if queries[head].sum() >= 0 else -1.0
        normal = queries[head] / lengths[head] + sign / math.sqrt(size)
        reflection = np.eye(size) - 2 * np.outer(normal, normal) / (normal @ normal)
        scale = -sign * common * math.sqrt(size) / lengths[head]
        matrix[:, 0, head] = matrix[:, 0, head] @ reflection * scale
        matrix[:, 1, head] = matrix[:, 1, head] @ reflection / scale
    return common


class GPT2Graph(Graph[GPT2Config]):
    prefixes = r"(transformer\.|lm_head\.|head\.)+"

    stacks = (StackNames("h", ("ln_f",), positions="wpe", has_numbered_layers=True),)

    @property
    def positions(self) -> int:
        return self.config.n_positions

    @property
    def head(self) -> HeadUse:
        if self._compares_scores:
            return HeadUse(TokenChoice.NONE, predicts_tokens=False)
        if self._is_pretraining:
            return HeadUse(TokenChoice.NONE, loss_skips_zero=True, loss_covers_padding=True)
        return HeadUse(TokenChoice.SESSION if self._generates else TokenChoice.NONE, loss_skips_zero=True)

    def stages(self, ids: np.ndarray) -> Iterator[Stage]:
        yield Stage("The embedding", self._embed, _embed_in_transformers, EMBEDDINGS, self._offsets())
        for number in range(self.config.n_layer):
            places = _layer_placements(number, self._is_2d, self._is_stock)
            yield replace(self.layer_stage(number, self._layer, places), read=partial(self._read_layer, number))
        yield from self._output_stages()

    @property
    def _is_2d(self) -> bool:
        return "decoder.0.attention.heads.qkv_bias" in self.variables

    @property
    def _is_stock(self) -> bool:
        return self._is_2d and self.inputs.is_stock

    @property
    def _is_pretraining(self) -> bool:
        return self._is_2d or LOSS_OFFSET in self.variables

    @property
    def _generates(self) -> bool:
        return self.state_names["ln_f.weight"].startswith("lm_head.")

    @property
    def _compares_scores(self) -> bool:
        return "score.weight" in self.variables and "score.weight" in self.inputs.source_names

    def _offsets(self) -> dict[str, np.ndarray]:
        offsets = {}
        for name, table in OFFSETS.items():
            if name in self.variables:
                matrix = self.variables.matrix(f"{table}.weight")
                offsets[name] = np.arange(matrix.replicas // self.inputs.feature_blocks) * matrix.height
        return offsets

    def _embed(self, ids: np.ndarray) -> np.ndarray:
        return self.replicas.add(self._look_up(WORDS, ids), self._look_up(POSITIONS, np.arange(len(ids))))

    def _look_up(self, table: str, ids: np.ndarray) -> np.ndarray:
        offsets = f"{table}.offset" if f"{table}.offset" in self.variables else None
        return self.replicas.look_up([f"{table}.weight"], ids, offsets)

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        return self.replicas.layer_norm(name, x, self.config.layer_norm_epsilon)

    def _layer(self, number: int, x: np.ndarray) -> np.ndarray:
        replicas = self.replicas
        biases = _bias_names(number, self._is_2d)
        attention = f"decoder.{number}.attention"
        mlp = f"decoder.{number}.feed_forward"
        update = self._attention(number, self._norm(f"{attention}.ln_1", x))
        x = replicas.add(x, update + self.variables.whole(biases.attention))

        inner = replicas.column_parallel(f"{mlp}.intermediate", self._norm(f"{mlp}.ln_2", x), biases.intermediate)
        activate = activation(as_graph_has_it(self.config.activation_function))
        return replicas.add(
            x, replicas.row_parallel(f"{mlp}.output", [activate(part) for part in inner], biases.output)
        )

    def _attention(self, number: int, x: np.ndarray) -> np.ndarray:
        scope = f"decoder.{number}.attention"
        shards = self.replicas.column_parallel(f"{scope}.heads.qkv", x)
        bias_rows = self.variables.as_rows(_bias_names(number, self._is_2d).qkv)
        if not self._is_stock:
            heads = [self._attend(number, shard + bias_row) for shard, bias_row in zip(shards, bias_rows)]
            return self.replicas.row_parallel(f"{scope}.output", heads)
        # In the stock graph, replica (i, j) adds bias row j.
        blocks = []
        for j, bias_row in enumerate(bias_rows):
            heads = [self._attend(number, shard + bias_row) for shard in shards]
            blocks.append(self.replicas.row_block(f"{scope}.output", heads, j))
        return np.concatenate(blocks, axis=-1)

    def _attend(self, number: int, fused: np.ndarray) -> np.ndarray:
        head_size = self.config.n_embd // self.config.n_head
        scale = head_size**-0.5 if self.config.scale_attn_weights else 1.0
        if self.config.scale_attn_by_inverse_layer_idx:
            scale /= number + 1
        query, key, value = split_heads(fused, 3, head_size)
        return attend(query, key, value, scale, [causal_mask(len(fused))], self.peaks)

    def _read_layer(self, number: int, weights: SourceWeights) -> StageReading:
        if not self._is_stock:
            return StageReading()
        return _read_stock_layer(self.variables, weights, number, self.config.n_head)

    def _output_stages(self) -> Iterator[Stage]:
        """Yield the last parts of the forward pass: the final norm, and then the head.

        If the layout has no head, the embedding serves as one, so that logits can still be reported.
        """
        norm = self.norm_stage(partial(self._norm, "ln_f"), "ln_f", weight_and_bias("ln_f", "ln_f"))
        if self._compares_scores:
            yield Stage(
                "The score head",
                run=self._score,
                in_transformers=lambda weights, x: norm.in_transformers(weights, x) @ weights("score.weight").T,
                places=[*norm.places, Columns("score.weight", "score.weight", transposed=True)],
                new=["score.bias"],
                read=lambda _: _read_score_head(self.variables),
            )
            return
        if "score.weight" in self.variables:
            reading = StageReading(notes=["The source has no score head, so the checkpoint's need only be finite."])
            yield replace(norm, new=["score.weight", "score.bias"], read=lambda _: reading)
        else:
            yield norm
        yield self._tied_head_stage()

    def _tied_head_stage(self) -> Stage:
        """Return the part of the forward pass that computes logits with the embedding.

        `verify` also checks here that any separate head in the source equals the embedding.
        """
        has_head = "lm_head.weight" in self.inputs.source_names and (self._is_pretraining or self._generates)
        source = "lm_head.weight" if has_head else "wte.weight"
        return self.tied_head_stage([Rows(f"{WORDS}.weight", source)])

    def _score(self, x: np.ndarray) -> np.ndarray:
        """Return the classifier's logits at every position."""
        return self.replicas.scores("score", self._norm("ln_f", x), "score.bias")


def _embed_in_transformers(weights: SourceWeights, ids: np.ndarray) -> np.ndarray:
    return np.asarray(weights("wte.weight")[ids] + weights("wpe.weight")[: len(ids)])
