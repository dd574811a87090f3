"""GPT-J's config, and the settings in it that Graphcore's graph does not support."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Mapping

from gptmap.architectures.gpt2.config import GPTConfig
from gptmap.model.mismatches import ROTARY_BASE, ConfigMismatch, Severity, refused_if
from gptmap.model.table import Layout


@dataclass(frozen=True)
class GPTJConfig(GPTConfig):
    UNSEEN_KEYS: ClassVar = ("n_head", "vocab_size", "n_positions", "rotary_dim")
    OTHER_DEFAULTS: ClassVar = {
        **dict.fromkeys(GPTConfig.PROBABILITIES, 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 50256),
        "initializer_range": 0.02,
        "use_cache": True,
    }
    NULL_IS_A_VALUE: ClassVar = ("rotary_dim", "bos_token_id", "eos_token_id")
    rotary_base: ClassVar = ROTARY_BASE  # transformers has no key for it

    vocab_size: int = 50400
    n_positions: int = 2048
    n_embd: int = 4096
    n_layer: int = 28
    n_head: int = 16
    rotary_dim: int | None = 64

    @classmethod
    def recognises(cls, raw: Mapping[str, object]) -> bool:
        return "n_embd" in raw and "rotary_dim" in raw

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        given.pop("n_ctx", None)  # transformers ignores it

    def translate(self, given: dict[str, object]) -> None:
        if given.get("rotary_dim", 0) is None:  # transformers 4 meant whole heads by that, and 5 refuses it
            given["rotary_dim"] = self.n_embd // self.n_head

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        return super().mismatches(layout) + self._rotary_mismatches()

    def _rotary_mismatches(self) -> list[ConfigMismatch]:
        head_size = self.n_embd // self.n_head
        rotated = self.rotary_dim
        if rotated is None:
            return [
                ConfigMismatch("rotary_dim", head_size, Severity.ADAPT, "rotary_dim is null; the graph needs a number")
            ]
        text = f"rotary_dim is {rotated}; it must be even, and at most the head size, {head_size}"
        return refused_if(rotated % 2 or rotated > head_size, "rotary_dim", text)
