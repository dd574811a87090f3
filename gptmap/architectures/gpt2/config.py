"""GPT-2's config, and the base class that it shares with GPT-J's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Mapping

from typing_extensions import Self

from gptmap.model.config import ModelConfig, check_divides
from gptmap.model.dims import Sizes
from gptmap.model.mismatches import (
    LAYER_NORM_EPSILON,
    TANH_GELU,
    ConfigMismatch,
    gelu_mismatches,
    inner_size_mismatches,
    unless_equal,
)
from gptmap.model.table import Layout

NEW_TOKENS = {"pad_token": "<|pad|>", "sep_token": "<|sep|>", "cls_token": "<|cls|>"}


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
    INERT_KEYS: ClassVar = (*ModelConfig.INERT_KEYS, "n_positions")
    PROBABILITIES: ClassVar = ("resid_pdrop", "embd_pdrop", "attn_pdrop")

    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5

    def validated(self, where: str) -> Self:
        check_divides(self, "n_head", "n_embd", where)
        is_tanh = self.activation_function in TANH_GELU
        return replace(
            self,
            activation_function="gelu_new" if is_tanh else self.activation_function,
            n_inner=None if self.n_inner == 4 * self.n_embd else self.n_inner,
        )

    def derived_sizes(self) -> Sizes:
        return {"inner": self.n_inner or 4 * self.n_embd}

    @property
    def dropout(self) -> object:
        return self.other.get("resid_pdrop")

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        how = "The stock graph's feed-forward layer must be given that size."
        return [
            *super().mismatches(layout),
            *gelu_mismatches("activation_function", self.activation_function),
            *inner_size_mismatches("n_inner", self.sizes["inner"], "n_embd", self.n_embd, how),
            *unless_equal("layer_norm_epsilon", self.layer_norm_epsilon, LAYER_NORM_EPSILON),
        ]


@dataclass(frozen=True)
class GPT2Config(GPTConfig):
    UNSEEN_KEYS: ClassVar = ("n_head", "vocab_size", "n_positions")
    OTHER_DEFAULTS: ClassVar = {
        **dict.fromkeys(GPTConfig.PROBABILITIES, 0.1),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 50256),
        **dict.fromkeys(("use_cache", "summary_use_proj", "summary_proj_to_labels"), True),
        "initializer_range": 0.02,
        "reorder_and_upcast_attn": False,
        "summary_type": "cls_index",
        "summary_first_dropout": 0.1,
    }
    NULL_IS_A_VALUE: ClassVar = ("bos_token_id", "eos_token_id")
    TIED_BY_DEFAULT: ClassVar = True

    vocab_size: int = 50257
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    pruned_heads: Mapping[str, object] | None = None

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        context = given.pop("n_ctx", None)
        if context is not None and "max_position_embeddings" not in given:
            given.setdefault("n_positions", context)

    def validated(self, where: str) -> Self:
        return replace(super().validated(where), pruned_heads=self.pruned_heads or None)

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        return [
            *super().mismatches(layout),
            *unless_equal("scale_attn_weights", self.scale_attn_weights, True),
            *unless_equal("scale_attn_by_inverse_layer_idx", self.scale_attn_by_inverse_layer_idx, False),
            *unless_equal("add_cross_attention", self.add_cross_attention, False),
            *unless_equal("pruned_heads", self.pruned_heads or {}, {}),
        ]

    @classmethod
    def recognises(cls, raw: Mapping[str, object]) -> bool:
        return "n_embd" in raw and "rotary_dim" not in raw

    @property
    def has_new_tokens(self) -> bool:
        """Whether the vocabulary ends with the PAD, SEP and CLS tokens that Graphcore's classifier adds.

        It does if `sep_token_id` and `cls_token_id` are the last two ids. It also does if `pad_token_id` is the third
        id from the end, unless the tokenizer has shown that those ids are ordinary tokens.
        """
        first = self.vocab_size - len(NEW_TOKENS)
        pad, sep, cls = (self.other.get(f"{role}_id") for role in NEW_TOKENS)
        return (pad == first and not self.owns_last_rows) or (sep, cls) == (first + 1, first + 2)

    @property
    def vocab_without_new_tokens(self) -> int:
        return self.vocab_size - (len(NEW_TOKENS) if self.has_new_tokens else 0)

    def with_new_tokens(self) -> GPT2Config:
        if self.has_new_tokens:
            return self
        # Only a model with a score head is saved as a classifier, and that head has never seen CLS.
        has_own_pad = self.other.get("pad_token_id") is not None
        return self.grown(keeps_pad=self.default_layout.classifies or bool(self.classes and has_own_pad))

    def grown(self, keeps_pad: bool) -> GPT2Config:
        """Return the config with PAD, SEP and CLS added to its vocabulary.

        `keeps_pad` keeps the model's own pad token.
        """
        first = self.vocab_size
        grown = replace(self, vocab_size=first + len(NEW_TOKENS), owns_last_rows=False)
        if keeps_pad and self.other.get("pad_token_id") != first:
            return grown.updated(sep_token_id=first + 1, cls_token_id=first + 2)
        return grown.updated(pad_token_id=first)
