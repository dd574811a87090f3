"""The config keys that GPT-J took over from GPT-2, and that both of their graphs fix alike."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Mapping

from typing_extensions import Self

from gptmap.model import arithmetic
from gptmap.model.arithmetic import Departure, unless_equal
from gptmap.model.config import ModelConfig
from gptmap.model.config_parsing import check_divides
from gptmap.model.dims import Sizes
from gptmap.model.layout import Layout


@dataclass(frozen=True)
class GPTConfig(ModelConfig):
    SIZE_KEYS: ClassVar = {
        "layers": "n_layer",
        "hidden": "n_embd",
        "heads": "n_head",
        "inner": "n_inner",
        "vocab": "vocab_size",
        "positions": "n_positions",
    }
    ALIASES: ClassVar = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    PROBABILITIES: ClassVar = ("resid_pdrop", "embd_pdrop", "attn_pdrop")

    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    pruned_heads: Mapping[str, object] | None = None

    @classmethod
    def respell(cls, given: dict[str, object], where: str) -> None:
        context = given.pop("n_ctx", None)
        if context is not None and "max_position_embeddings" not in given:
            given.setdefault("n_positions", context)

    def settled(self, where: str) -> Self:
        check_divides(self, "n_head", "n_embd", where)
        is_tanh = self.activation_function in arithmetic.TANH_GELU
        return replace(
            self,
            activation_function="gelu_new" if is_tanh else self.activation_function,
            n_inner=None if self.n_inner == 4 * self.n_embd else self.n_inner,
            pruned_heads=self.pruned_heads or None,
        )

    def derived_sizes(self) -> Sizes:
        return {"inner": self.n_inner or 4 * self.n_embd}

    def departures(self, layout: Layout | None = None) -> list[Departure]:
        how = "The stock graph's feed-forward layer must be given that size."
        return [
            *arithmetic.gelu_departures("activation_function", self.activation_function),
            *arithmetic.inner_size_departures("n_inner", self.sizes["inner"], "n_embd", self.n_embd, how),
            *unless_equal("layer_norm_epsilon", self.layer_norm_epsilon, arithmetic.LAYER_NORM_EPSILON),
            *unless_equal("scale_attn_weights", self.scale_attn_weights, True),
            *unless_equal("scale_attn_by_inverse_layer_idx", self.scale_attn_by_inverse_layer_idx, False),
            *unless_equal("add_cross_attention", self.add_cross_attention, False),
            *unless_equal("pruned_heads", self.pruned_heads or {}, {}),
        ]
