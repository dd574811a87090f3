"""GPT-NeoX's config, and the settings in it that Graphcore's graph does not support."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, cast

from gptmap.errors import GptmapError
from gptmap.model.config import ScalableRotaryConfig, check_divides
from gptmap.model.mismatches import (
    LAYER_NORM_EPSILON,
    ConfigMismatch,
    gelu_mismatches,
    inner_size_mismatches,
    normalise_rotary,
    refused_if,
    scaling_mismatches,
    unless_equal,
)
from gptmap.model.table import Layout

ROTARY_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


@dataclass(frozen=True)
class GPTNeoXConfig(ScalableRotaryConfig):
    SIZE_KEYS: ClassVar = {
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "inner": "intermediate_size",
        "vocab": "vocab_size",
    }
    UNSEEN_KEYS: ClassVar = ("num_attention_heads", "vocab_size", "rotary_pct", "rotary_emb_base")
    OTHER_DEFAULTS: ClassVar = {"bos_token_id": 0, "eos_token_id": 2}

    vocab_size: int = 50432
    hidden_size: int = 6144
    intermediate_size: int = 24576
    num_hidden_layers: int = 44
    num_attention_heads: int = 64
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    rotary_pct: float = 0.25
    rotary_emb_base: float = 10000
    use_parallel_residual: bool = True
    attention_bias: bool = True

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        is_newer = bool(given.get("rope_parameters"))  # then it was written by a release that passes them over
        normalise_rotary(given, ROTARY_KEYS, where)
        for newer, key in ROTARY_KEYS.items():
            value = given.get(key, getattr(cls, key))
            stray = given.pop(newer, value)
            if stray != value and not is_newer:
                raise GptmapError(
                    f"{where} has {newer} = {stray} at its top level, which transformers 4 obeys and transformers 5 "
                    f"passes over for {key} = {value}. Make the two agree."
                )

    def validated(self, where: str) -> GPTNeoXConfig:
        check_divides(self, "num_attention_heads", "hidden_size", where)
        if not isinstance(self.rotary_pct, (int, float)) or not 0 <= self.rotary_pct <= 1:
            raise GptmapError(f"rotary_pct in {where} is {self.rotary_pct!r}; it must be a number from 0 to 1.")
        return self

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def rotary_dim(self) -> int:
        return int(self.head_size * self.rotary_pct)

    def arithmetic(self) -> dict[str, object]:
        turned = int((cast(int, self.other.get("head_dim")) or self.head_size) * self.rotary_pct)
        return {**super().arithmetic(), "rotary_pct": turned / self.head_size}

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        how = "DollyFeedForwardTP must be given that as ff_size."
        sequential = "Feed its feed-forward layer with the attention's result"
        rotated = f"rotary_pct is {self.rotary_pct}, which turns {self.rotary_dim} features; the graph needs pairs"
        head_dim = self.other.get("head_dim") or self.head_size
        return [
            *super().mismatches(layout),
            *refused_if(head_dim != self.head_size, "head_dim", f"head_dim is {head_dim}, not {self.head_size}"),
            *gelu_mismatches("hidden_act", self.hidden_act),
            *inner_size_mismatches("intermediate_size", self.intermediate_size, "hidden_size", self.hidden_size, how),
            *scaling_mismatches(self.rope_scaling),
            *unless_equal("use_parallel_residual", self.use_parallel_residual, True, sequential),
            *unless_equal("layer_norm_eps", self.layer_norm_eps, LAYER_NORM_EPSILON),
            *refused_if(not self.attention_bias, "attention_bias", "attention_bias is false; the graph has biases"),
            *refused_if(self.rotary_dim == 0 or self.rotary_dim % 2, "rotary_pct", rotated),
        ]
