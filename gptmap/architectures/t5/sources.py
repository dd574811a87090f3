"""T5's tensors as transformers saves them."""

from __future__ import annotations

from typing import ClassVar, Collection

from gptmap.architectures.t5.config import T5Config
from gptmap.model.config import ModelConfig
from gptmap.model.conventions import Conventions


class T5Conventions(Conventions):
    buffers = ("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
    copies: ClassVar = dict.fromkeys(("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"), "shared.weight")

    def head_is_embedding(self, config: ModelConfig, names: Collection[str]) -> bool:
        return config.is_tied or (isinstance(config, T5Config) and config.may_omit_head)

    def embedding_is_head(self, config: ModelConfig) -> bool:
        """transformers 5 calls every T5 tied, so that word cannot be trusted."""
        return False
