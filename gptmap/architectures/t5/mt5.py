"""mT5, which is T5 1.1 with a config that transformers 4 and 5 interpret differently."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping

from typing_extensions import Self

from gptmap.architectures.t5.config import SCALES, T5Config
from gptmap.architectures.t5.mapping import APPLICATION, T5Conventions
from gptmap.model.config import HfClasses, ModelType

VERSION = "transformers_version"


def _is_from_release_4(given: Mapping[str, object]) -> bool:
    return str(given.get(VERSION)).startswith("4.")


@dataclass(frozen=True)
class MT5Config(T5Config):
    vocab_size: int = 250112
    d_ff: int = 1024
    num_layers: int = 8
    num_heads: int = 6
    feed_forward_proj: str = "gated-gelu"

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        """Drop `tie_word_embeddings` from a config that transformers 5 saved, since that release always sets it."""
        given.pop(SCALES, None)
        given["tie_word_embeddings"] = _is_from_release_4(given) and bool(given.get("tie_word_embeddings"))

    @property
    def fields(self) -> dict[str, object]:
        return {**super().fields, VERSION: self.as_given[VERSION]} if self.is_tied else super().fields

    def validated(self, where: str) -> Self:
        return replace(super().validated(where), may_omit_head=True)


CLASSES = HfClasses("MT5ForConditionalGeneration", "MT5Model", since="4.25")
MODEL_TYPE = ModelType("mt5", "mT5", APPLICATION, MT5Config, T5Conventions(), CLASSES)
