"""GPT-2's config."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Mapping

from gptmap.architectures.gpt2.base_config import GPTConfig

NEW_TOKENS = {"pad_token": "<|pad|>", "sep_token": "<|sep|>", "cls_token": "<|cls|>"}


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

    @classmethod
    def recognises(cls, raw: Mapping[str, object]) -> bool:
        return "n_embd" in raw and "rotary_dim" not in raw

    @property
    def has_new_tokens(self) -> bool:
        """PAD's id shows it. A classifier that pads with a token of its own records SEP's and CLS's instead."""
        first = self.vocab_size - len(NEW_TOKENS)
        pad, sep, cls = (self.other.get(f"{role}_id") for role in NEW_TOKENS)
        return pad == first or (sep, cls) == (first + 1, first + 2)

    def with_new_tokens(self) -> GPT2Config:
        if self.has_new_tokens:
            return self
        is_classifier = self.classes or self.default_layout.classifies
        has_own_pad = self.other.get("pad_token_id") not in (None, self.vocab_size)
        return self.grown(keeps_pad=bool(is_classifier and has_own_pad))

    def grown(self, keeps_pad: bool) -> GPT2Config:
        """With rows for the new tokens. An export appends CLS to each text unless the model keeps its own padding."""
        first = self.vocab_size
        grown = replace(self, vocab_size=first + len(NEW_TOKENS))
        if keeps_pad and self.other.get("pad_token_id") != first:
            return grown.updated(sep_token_id=first + 1, cls_token_id=first + 2)
        return grown.updated(pad_token_id=first)
