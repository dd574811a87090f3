"""T5's forward pass. The encoder's layers are numbered before the decoder's.

The decoder's layers also need the encoder's output, so it is appended to the hidden states that they pass on.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Iterator

import numpy as np

from gptmap.architectures.t5.config import T5Config
from gptmap.errors import GptmapError
from gptmap.graphs.operations import MASK_PENALTY, activation, as_graph_has_it, attend, causal_mask, split_heads
from gptmap.graphs.placements import Columns, Placement, Rows, whole
from gptmap.graphs.stages import Graph, HeadUse, SourceWeights, StackNames, Stage, TokenChoice

POSITION_TABLES = {"encoder": "embeddings.rel_pos_weight", "decoder": "decoder_embeddings.rel_pos_weight"}
POSITION_SOURCE = "layer.0.SelfAttention.relative_attention_bias.weight"
ENCODER_NORM = whole("encoder_head.ln_f.weight", "encoder.final_layer_norm.weight")
FINAL_NORM = whole("ln_f.weight", "decoder.final_layer_norm.weight")

WORDS = "embeddings.word.weight"
FLOAT32_MASK_PENALTY = -1e9


def _layer_placements(stack: str, number: int) -> list[Placement]:
    """Say which source tensor each variable of one encoder or decoder layer comes from.

    All layers of a stack use the relative position bias of its first layer.
    """
    scope = f"{stack}.{number}"
    source = f"{stack}.block.{number}.layer"
    last = f"{source}.{2 if stack == 'decoder' else 1}"
    query, key, value, output = (f"{source}.0.SelfAttention.{part}.weight" for part in "qkvo")
    gate, up, down = (f"{last}.DenseReluDense.{part}.weight" for part in ("wi_0", "wi_1", "wo"))
    return [
        Columns(POSITION_TABLES[stack], f"{stack}.block.0.{POSITION_SOURCE}"),
        whole(f"{scope}.ln_1.weight", f"{source}.0.layer_norm.weight"),
        Columns(f"{scope}.attention.heads.qkv.weight", query, key, value, transposed=True),
        Rows(f"{scope}.attention.output.weight", output, transposed=True),
        *(_cross_attention_placements(scope, f"{source}.1") if stack == "decoder" else []),
        whole(f"{scope}.ln_3.weight", f"{last}.layer_norm.weight"),
        Columns(f"{scope}.feed_forward.intermediate.weight", gate, up, transposed=True),
        Rows(f"{scope}.feed_forward.output.weight", down, transposed=True),
    ]


def _cross_attention_placements(scope: str, source: str) -> list[Placement]:
    query, key, value, output = (f"{source}.EncDecAttention.{part}.weight" for part in "qkvo")
    return [
        whole(f"{scope}.ln_2.weight", f"{source}.layer_norm.weight"),
        Columns(f"{scope}.cross_attention.heads.q.weight", query, transposed=True),
        Columns(f"{scope}.cross_attention.heads.kv.weight", key, value, transposed=True),
        Rows(f"{scope}.cross_attention.output.weight", output, transposed=True),
    ]


def _unused_variables(number: int) -> list[str]:
    """Return the names of the variables that an encoder layer has but never uses.

    Graphcore's encoder shares the decoder's graph, so it has cross-attention too, whose result is multiplied by zero.
    """
    return [place.variable for place in _cross_attention_placements(f"encoder.{number}", source="")]


class T5Graph(Graph[T5Config]):
    stacks = tuple(StackNames("block", ("final_layer_norm",), module) for module in POSITION_TABLES)
    has_encoder = True

    def as_input(self, ids: np.ndarray) -> np.ndarray:
        """Replace the last of the token ids with the end token, as in a real input.

        T5's largest activations are at that token, so a check for overflow must include it.
        """
        end = self.config.other.get("eos_token_id")
        end = end[0] if isinstance(end, list) and end else end
        return np.append(ids[:-1], end) if isinstance(end, int) and 0 <= end < self.config.vocab_size else ids

    def stages_to_continue(self, prompt: np.ndarray, continuation: np.ndarray) -> Iterator[Stage]:
        return self.stages(prompt, np.append(self._start_token, continuation))

    def first_input(self, prompt: np.ndarray, continuation: np.ndarray) -> np.ndarray:
        return prompt

    @property
    def head(self) -> HeadUse | None:
        if "head.weight" not in self.variables:
            return None
        return HeadUse(TokenChoice.PADDED, labels_are_next_tokens=False, loss_covers_padding=True)

    def stages(self, ids: np.ndarray, decoder_ids: np.ndarray | None = None) -> Iterator[Stage]:
        """Yield the parts of the forward pass, in order, for these encoder tokens.

        By default, the decoder gets the same tokens, shifted right.
        """
        layers = self.config.num_layers
        if decoder_ids is None:
            decoder_ids = np.append(self._start_token, ids[:-1])
        count = len(decoder_ids)
        yield self.embedding_stage(WORDS, "shared.weight")
        for number in range(layers):
            yield Stage(
                f"Layer {number} (the encoder's {number})",
                run=partial(self._encoder_layer, number),
                in_transformers=partial(self._encoder_layer_in_transformers, number),
                places=_layer_placements("encoder", number),
                new=_unused_variables(number),
                layer=number,
            )
        yield self._bridge_stage(decoder_ids)
        for number in range(layers):
            yield Stage(
                f"Layer {layers + number} (the decoder's {number})",
                run=partial(self._decoder_layer, number, count),
                in_transformers=partial(self._decoder_layer_in_transformers, number, count),
                places=_layer_placements("decoder", number),
                layer=layers + number,
            )
        yield Stage(
            "The final norm",
            run=lambda both: self._norm("ln_f", both[:count]),
            in_transformers=lambda weights, both: self.reference.norm(
                "final_layer_norm", weights, both[:count], "decoder"
            ),
            places=[FINAL_NORM],
        )
        if self.head:
            yield self.head_stage("head", "lm_head.weight")

    def _bridge_stage(self, shifted: np.ndarray) -> Stage:

        def run(x: np.ndarray) -> np.ndarray:
            return np.concatenate([self.replicas.look_up([WORDS], shifted), self._norm("encoder_head.ln_f", x)])

        def in_transformers(weights: SourceWeights, x: np.ndarray) -> np.ndarray:
            memory = self.reference.norm("final_layer_norm", weights, x, "encoder")
            return np.concatenate([weights("shared.weight")[shifted], memory])

        return Stage("The decoder's input", run, in_transformers, [ENCODER_NORM, Rows(WORDS, "shared.weight")])

    @property
    def _start_token(self) -> int:
        token = self.config.other.get("decoder_start_token_id") or 0
        if not isinstance(token, int) or not 0 <= token < self.config.vocab_size:
            raise GptmapError(f"decoder_start_token_id is {token!r}, which is no token of the model. Mend the config.")
        return token

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        return self.replicas.rms_norm(name, x, self.config.layer_norm_epsilon)

    def _encoder_layer(self, number: int, x: np.ndarray) -> np.ndarray:
        x = self.replicas.add(x, self._self_attention("encoder", number, x))
        return self.replicas.add(x, self._feed_forward(f"encoder.{number}", x))

    def _decoder_layer(self, number: int, count: int, both: np.ndarray) -> np.ndarray:
        x = both[:count]
        memory = both[count:]
        x = self.replicas.add(x, self._self_attention("decoder", number, x))
        x = self.replicas.add(x, self._cross_attention(f"decoder.{number}", x, memory))
        x = self.replicas.add(x, self._feed_forward(f"decoder.{number}", x))
        return np.concatenate([x, memory])

    def _self_attention(self, stack: str, number: int, x: np.ndarray) -> np.ndarray:
        scope = f"{stack}.{number}"
        is_causal = stack == "decoder"
        shards = self.replicas.column_parallel(f"{scope}.attention.heads.qkv", self._norm(f"{scope}.ln_1", x))
        tables = np.split(self.variables.as_rows(POSITION_TABLES[stack]), len(shards))
        buckets = self._buckets(len(x), is_causal)
        penalty = MASK_PENALTY if self.inputs.dtype == "float16" else FLOAT32_MASK_PENALTY
        mask = causal_mask(len(x), penalty if is_causal else 0.0)
        heads = []
        for fused, table in zip(shards, tables):
            query, key, value = split_heads(fused, 3, self.config.d_kv)
            heads.append(attend(query, key, value, 1.0, [table.T[:, buckets], mask], self.peaks))
        return self.replicas.row_parallel(f"{scope}.attention.output", heads)

    def _buckets(self, tokens: int, is_causal: bool) -> np.ndarray:
        """Return the relative position bucket for each pair of a query and a key."""
        ahead = np.arange(tokens)[None] - np.arange(tokens)[:, None]
        count = self.config.relative_attention_num_buckets // (1 if is_causal else 2)
        distance = np.maximum(-ahead, 0) if is_causal else np.abs(ahead)
        exact = count // 2
        reach = math.log(self.config.relative_attention_max_distance / exact)
        # In float32, as transformers has it, so that a distance on the edge of a bucket falls on the same side.
        logarithm = np.log(np.maximum(distance, 1) / exact).astype(np.float32)
        far = exact + (logarithm / np.float32(reach) * np.float32(count - exact)).astype(int)
        buckets = np.where(distance < exact, distance, np.minimum(far, count - 1))
        return np.asarray(buckets if is_causal else buckets + count * (ahead > 0))

    def _cross_attention(self, scope: str, x: np.ndarray, memory: np.ndarray) -> np.ndarray:
        queries = self.replicas.column_parallel(f"{scope}.cross_attention.heads.q", self._norm(f"{scope}.ln_2", x))
        keys_and_values = self.replicas.column_parallel(f"{scope}.cross_attention.heads.kv", memory)
        heads = []
        for own_queries, fused in zip(queries, keys_and_values):
            (query,) = split_heads(own_queries, 1, self.config.d_kv)
            key, value = split_heads(fused, 2, self.config.d_kv)
            heads.append(attend(query, key, value, 1.0, [], self.peaks))
        return self.replicas.row_parallel(f"{scope}.cross_attention.output", heads)

    def _feed_forward(self, scope: str, x: np.ndarray) -> np.ndarray:
        activate = activation(as_graph_has_it(self.config.dense_act_fn))
        gated = []
        normed = self._norm(f"{scope}.ln_3", x)
        for fused in self.replicas.column_parallel(f"{scope}.feed_forward.intermediate", normed):
            gate, up = np.hsplit(fused, 2)
            gated.append(self.peaks.see("gated product", activate(gate) * up))
        return self.replicas.row_parallel(f"{scope}.feed_forward.output", gated)

    def _encoder_layer_in_transformers(self, number: int, weights: SourceWeights, x: np.ndarray) -> np.ndarray:
        return self.reference.layer(number, _with_first_table(weights), x, "encoder")

    def _decoder_layer_in_transformers(
        self, number: int, count: int, weights: SourceWeights, both: np.ndarray
    ) -> np.ndarray:
        x = both[:count]
        memory = both[count:]
        x = self.reference.layer(number, _with_first_table(weights), x, "decoder", memory)
        return np.concatenate([x, memory])


def _with_first_table(weights: SourceWeights) -> SourceWeights:
    """Wrap a lookup of weights by name, so that every layer gets the first layer's relative position bias."""

    def look_up(name: str) -> np.ndarray:
        if name.endswith(POSITION_SOURCE):
            stack = name.partition(".")[0]
            return weights(f"{stack}.block.0.{POSITION_SOURCE}")
        return weights(name)

    return look_up
