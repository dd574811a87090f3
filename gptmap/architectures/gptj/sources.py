"""GPT-J's tensors as transformers saves them."""

from __future__ import annotations

from typing import ClassVar, Collection

from gptmap.model.config import ModelConfig
from gptmap.model.conventions import Conventions, HeadTie


class GPTJConventions(Conventions):
    prefix = "transformer."
    tie = HeadTie.NEVER
    buffers = ("h.{n}.attn.bias", "h.{n}.attn.masked_bias")
    aliases: ClassVar = {"lm_head.decoder.weight": "lm_head.weight"}

    def head_is_embedding(self, config: ModelConfig, names: Collection[str]) -> bool:
        """transformers 4 leaves a true tie_word_embeddings out, so a head's bias without its weight is the sign."""
        return "lm_head.bias" in names and config.tie_word_embeddings is not False
