"""mT5: a T5 1.1 whose output is never scaled, and whose head is its own if the file has one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from typing_extensions import Self

from gptmap.architectures.t5.config import SCALES, T5Config
from gptmap.architectures.t5.mapping import APPLICATION, T5Conventions
from gptmap.model.config import HfClasses, ModelType


@dataclass(frozen=True)
class MT5Config(T5Config):
    vocab_size: int = 250112
    d_ff: int = 1024
    num_layers: int = 8
    num_heads: int = 6
    feed_forward_proj: str = "gated-gelu"

    @classmethod
    def respell(cls, given: dict[str, object], where: str) -> None:
        """transformers 5 saves every mT5 as tied, and means nothing by it."""
        given.pop(SCALES, None)
        given["tie_word_embeddings"] = False

    def settled(self, where: str) -> Self:
        return replace(super().settled(where), may_omit_head=True)


CLASSES = HfClasses("MT5ForConditionalGeneration", "MT5Model", since="4.25")
MODEL_TYPE = ModelType("mt5", "mT5", APPLICATION, MT5Config, T5Conventions(), CLASSES)
