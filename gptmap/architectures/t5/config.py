"""T5's config, and the settings in it that Graphcore's graph does not support."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar

from typing_extensions import Self

from gptmap.model.config import NOT_A_KEY, ModelConfig
from gptmap.model.dims import Sizes
from gptmap.model.mismatches import ConfigMismatch, gelu_mismatches, refused_if
from gptmap.model.table import Layout

SCALES = "scale_decoder_outputs"
GATED = "is_gated_act"


@dataclass(frozen=True)
class T5Config(ModelConfig):
    """T5's config. As in transformers 4, `tie_word_embeddings` also says whether the decoder's output is scaled."""

    SIZE_KEYS: ClassVar = {
        "layers": "num_layers",
        "hidden": "d_model",
        "heads": "num_heads",
        "inner": "d_ff",
        "vocab": "vocab_size",
        "position buckets": "relative_attention_num_buckets",
    }
    UNSEEN_KEYS: ClassVar = ("vocab_size", "relative_attention_max_distance")
    ALIASES: ClassVar = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }
    OTHER_DEFAULTS: ClassVar = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    NULL_IS_A_VALUE: ClassVar = (*ModelConfig.NULL_IS_A_VALUE, SCALES, GATED)
    PROBABILITIES: ClassVar = ("dropout_rate",)
    TIED_BY_DEFAULT: ClassVar = True
    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int = 0  # as many as the encoder has
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str = ""  # follows from feed_forward_proj
    # transformers 5 saves no head that equals the embedding, whether the output is scaled or not.
    may_omit_head: bool = field(default=False, metadata=NOT_A_KEY, compare=False)

    def validated(self, where: str) -> Self:
        activation = self.feed_forward_proj.rpartition("-")[2]
        named = "gelu_new" if self.feed_forward_proj == "gated-gelu" else activation
        # Both derived keys win over the one that they are derived from.
        is_gated = self.other.get(GATED, self._is_gated)
        config = replace(
            self,
            other={**self.other, GATED: bool(is_gated)} if GATED in self.other else self.other,
            feed_forward_proj=f"gated-{activation}" if is_gated else activation,
            num_decoder_layers=self.num_decoder_layers or self.num_layers,
            dense_act_fn=self.dense_act_fn or named,
        )
        if SCALES not in self.other:
            return config
        other = {key: value for key, value in config.other.items() if key != SCALES}
        return replace(config, other=other, tie_word_embeddings=bool(self.other[SCALES]), may_omit_head=self.is_tied)

    @property
    def _is_gated(self) -> bool:
        return self.feed_forward_proj.startswith("gated-")

    def arithmetic(self) -> dict[str, object]:
        return {
            **super().arithmetic(),
            "feed_forward_proj": "gated" if self._is_gated else "not gated",
            "is_causal": self.other.get("is_causal"),
            "decoder_start_token_id": self.other.get("decoder_start_token_id"),
            SCALES: self.is_tied,
        }

    def derived_sizes(self) -> Sizes:
        return {"attention features": self.num_heads * self.d_kv}

    @property
    def dropout(self) -> object:
        return self.other.get("dropout_rate", 0.1)

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        not_gated = (
            f"feed_forward_proj is {self.feed_forward_proj!r} or {GATED} is false, as in the original T5; "
            "the graph's feed-forward layer is gated, as in T5 1.1 and Flan-T5"
        )
        other_depth = (
            f"num_decoder_layers is {self.num_decoder_layers} and num_layers is {self.num_layers}; "
            "the graph has one count for both stacks"
        )
        scaled = (
            f"the output is scaled (tie_word_embeddings, or {SCALES}, is not false); "
            "the graph does not multiply it by d_model ** -0.5"
        )
        activation = gelu_mismatches("dense_act_fn or the end of feed_forward_proj", self.dense_act_fn)
        return [
            *super().mismatches(layout),
            *refused_if(self.other.get("is_causal"), "is_causal", "is_causal is true; the graph's encoder is not"),
            *refused_if(not self._is_gated, "feed_forward_proj", not_gated),
            *refused_if(self.num_decoder_layers != self.num_layers, "num_decoder_layers", other_depth),
            *refused_if(self.is_tied and layout and layout.predicts_tokens, "tie_word_embeddings", scaled),
            *(entry._replace(key="dense_act_fn") for entry in activation if self._is_gated),
        ]
