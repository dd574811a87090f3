"""Mistral: a Llama whose attention may have a sliding window, in all layers or in some."""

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

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        super().normalise(given, where)
        for key in ("attention_bias", "mlp_bias"):  # transformers obeys these only in Llama itself
            given.pop(key, None)

    @property
    def sliding_layers(self) -> list[int]:
        """The numbers of the layers whose attention has the window, if the model has one."""
        kinds = self.other.get("layer_types")
        if isinstance(kinds, list):
            return [number for number, kind in enumerate(kinds) if kind != "full_attention"]
        return list(range(self.num_hidden_layers))

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.sliding_layers else None

    def arithmetic(self) -> dict[str, object]:
        layers = self.sliding_layers if self.window else []
        return {**super().arithmetic(), "sliding_window": self.window, "layer_types": layers}

    def oldest_transformers(self) -> tuple[str, str]:
        if self.rope_scaling and self.model_type is MODEL_TYPE:
            return max(super().oldest_transformers(), ("4.48", "a Mistral with rope_scaling"))
        return super().oldest_transformers()

    @property
    def fields(self) -> dict[str, object]:
        """The config as config.json would hold it.

        A config with `layer_types` also gets the `head_dim` that Ministral needs.
        """
        is_ministral = "layer_types" in self.other or self.model_type.variant_of == MODEL_TYPE.name
        return {**super().fields, "head_dim": self.head_dim or self.head_size} if is_ministral else super().fields


CLASSES = HfClasses("MistralForCausalLM", "MistralModel", since="4.34")
MODEL_TYPE = ModelType("mistral", "Mistral", APPLICATION, MistralConfig, LlamaConventions(), CLASSES)
