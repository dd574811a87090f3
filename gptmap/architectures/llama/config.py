"""Llama's config, and the settings in it that Graphcore's graph does not support."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Mapping

from gptmap import limits
from gptmap.model.config import ScalableRotaryConfig, check_divides
from gptmap.model.dims import Sizes
from gptmap.model.mismatches import (
    ROTARY_BASE,
    ConfigMismatch,
    canonical_activation,
    normalise_rotary,
    refused_if,
    scaling_mismatches,
    unless_equal,
)
from gptmap.model.table import Layout

ADAPT = "In a script, gptmap.llama.adapt sees to that"


@dataclass(frozen=True)
class LlamaConfig(ScalableRotaryConfig):
    SIZE_KEYS: ClassVar = {
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "key-value heads": "num_key_value_heads",
        "inner": "intermediate_size",
        "vocab": "vocab_size",
    }
    UNSEEN_KEYS: ClassVar = ("num_attention_heads", "num_key_value_heads", "vocab_size")
    OTHER_DEFAULTS: ClassVar[Mapping[str, object]] = {"bos_token_id": 1, "eos_token_id": 2}

    LENGTH_ADVICE: ClassVar = ", or gptmap.llama.adapt without the key-value cache"
    has_qkv_biases: ClassVar[bool] = False

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 0  # as many as there are heads
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        normalise_rotary(given, {"rope_theta": "rope_theta"}, where)

    def validated(self, where: str) -> LlamaConfig:
        config = replace(
            self,
            num_key_value_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=None if self.head_dim == self.head_size else self.head_dim,
        )
        check_divides(config, "num_attention_heads", "hidden_size", where)
        check_divides(config, "num_key_value_heads", "num_attention_heads", where)
        return config

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def oldest_transformers(self) -> tuple[str, str]:
        needs = [super().oldest_transformers()]
        title = self.model_type.title
        if self.rope_theta != ROTARY_BASE:
            needs.append(("4.33", f"a {title} whose rope_theta is {self.rope_theta:g}"))
        if self.num_key_value_heads != self.num_attention_heads:
            needs.append(("4.31", f"a {title} with grouped key-value heads"))
        return max(needs)

    def derived_sizes(self) -> Sizes:
        return {"key-value features": self.num_key_value_heads * self.head_size}

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        activation = canonical_activation(self.hidden_act)
        set_base = f"Set rotary_pos_emb_base to {limits.whole(self.rope_theta)} in modelling/attention.py. {ADAPT}"
        other_head_size = f"head_dim is {self.head_dim}; the graph's heads have hidden_size / heads = {self.head_size}"
        return [
            *super().mismatches(layout),
            *unless_equal("rope_theta", self.rope_theta, ROTARY_BASE, set_base),
            *(entry._replace(text=f"{entry.text}. {ADAPT}") for entry in scaling_mismatches(self.rope_scaling)),
            *unless_equal("hidden_act", activation, "silu", "Replace the activation of its feed-forward layer"),
            *refused_if(self.attention_bias, "attention_bias", "attention_bias is true; the graph has no such bias"),
            *refused_if(self.mlp_bias, "mlp_bias", "mlp_bias is true; the graph has no such bias"),
            *refused_if(self.head_dim, "head_dim", other_head_size),
            *refused_if(
                self.head_size % 2, "head_dim", f"the head size is {self.head_size}; rotation needs an even one"
            ),
        ]
