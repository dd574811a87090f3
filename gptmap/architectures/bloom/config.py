"""BLOOM's config, and the settings in it that Graphcore's graph does not support."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gptmap.model.config import ModelConfig, check_divides
from gptmap.model.dims import Sizes
from gptmap.model.mismatches import LAYER_NORM_EPSILON, ConfigMismatch, refused_if, unless_equal
from gptmap.model.table import Layout


@dataclass(frozen=True)
class BloomConfig(ModelConfig):
    SIZE_KEYS: ClassVar = {"layers": "n_layer", "hidden": "hidden_size", "heads": "n_head", "vocab": "vocab_size"}
    UNSEEN_KEYS: ClassVar = ("vocab_size",)
    ALIASES: ClassVar = {"n_embed": "hidden_size", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    OTHER_DEFAULTS: ClassVar = {"bos_token_id": 1, "eos_token_id": 2}
    TIED_BY_DEFAULT: ClassVar = True

    vocab_size: int = 250880
    hidden_size: int = 64
    n_layer: int = 2
    n_head: int = 8
    layer_norm_epsilon: float = 1e-5
    apply_residual_connection_post_layernorm: bool = False

    def validated(self, where: str) -> BloomConfig:
        check_divides(self, "n_head", "hidden_size", where)
        return self

    def derived_sizes(self) -> Sizes:
        return {"inner": 4 * self.hidden_size}

    @property
    def _drops_biases(self) -> bool:
        return bool(self.other.get("slow_but_exact")) and self.other.get("pretraining_tp", 1) != 1

    def arithmetic(self) -> dict[str, object]:
        return {**super().arithmetic(), "slow_but_exact": self._drops_biases}

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        key = "apply_residual_connection_post_layernorm"
        change = "Take each residual from the norm's output"
        slow = (
            "slow_but_exact is true and pretraining_tp is not 1, so transformers leaves out two biases in each layer; "
            "the graph adds them. Set slow_but_exact to false"
        )
        return [
            *super().mismatches(layout),
            *refused_if(self._drops_biases, "slow_but_exact", slow),
            *unless_equal("layer_norm_epsilon", self.layer_norm_epsilon, LAYER_NORM_EPSILON),
            *unless_equal(key, self.apply_residual_connection_post_layernorm, False, change),
        ]
