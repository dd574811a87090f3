"""Mistral: a Llama whose attention may have a sliding window."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gptmap.architectures.llama.config import LlamaConfig
from gptmap.architectures.llama.mapping import APPLICATION, LlamaConventions
from gptmap.model.config import HfClasses, ModelType


@dataclass(frozen=True)
class MistralConfig(LlamaConfig):
    NULL_IS_A_VALUE: ClassVar = (*LlamaConfig.NULL_IS_A_VALUE, "sliding_window", "num_key_value_heads")
    DEFAULT_POSITIONS: ClassVar = 131072

    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    sliding_window: int | None = 4096

    @property
    def window(self) -> int | None:
        return self.sliding_window


CLASSES = HfClasses("MistralForCausalLM", "MistralModel", since="4.34")
MODEL_TYPE = ModelType("mistral", "Mistral", APPLICATION, MistralConfig, LlamaConventions(), CLASSES)
