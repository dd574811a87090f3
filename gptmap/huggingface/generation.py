"""The settings that decide what transformers' `generate` writes."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, cast

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json
from gptmap.formats.tokenizer_files import GENERATION
from gptmap.model.config import ModelConfig

# Each of these changes the text unless it is empty or has the value that is given here.
DECODING_SETTINGS: Mapping[str, object] = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("do_sample", "penalty_alpha")),
}
SAMPLING_SETTINGS: Mapping[str, object] = {"temperature": 1, "top_k": 50, "top_p": 1, "typical_p": 1, "min_p": None}


class GenerationSettings(NamedTuple):
    """A model's generation settings, from its generation_config.json or else from its config."""

    values: Mapping[str, object]
    config: ModelConfig

    @classmethod
    def read(cls, files: Mapping[str, Path], config: ModelConfig) -> GenerationSettings:
        return cls(read_json(files[GENERATION]) if GENERATION in files else config.other, config)

    def end_tokens(self) -> list[int]:
        """Return the ids at which generation stops, without any that are outside the vocabulary."""
        ends = self.values.get("eos_token_id", self.config.other.get("eos_token_id"))
        tokens = [limits.whole(end) for end in (ends if isinstance(ends, list) else [ends]) if end is not None]
        if not all(isinstance(token, int) for token in tokens):
            raise GptmapError(f"eos_token_id is {ends!r}; it must be a token's id, or a list of those.")
        return sorted({token for token in cast("list[int]", tokens) if 0 <= token < self.config.vocab_size})

    def start_token(self) -> object:
        """Return the id that a decoder starts with, if the model has an encoder."""
        own = self.values.get("decoder_start_token_id")
        return limits.whole(self.config.other.get("decoder_start_token_id") if own is None else own)

    def beyond_greedy(self) -> dict[str, object]:
        """Return the generation settings that make `generate` differ from greedy decoding."""
        neutral = {**DECODING_SETTINGS, **(SAMPLING_SETTINGS if self.values.get("do_sample") else {})}
        return {key: self.values[key] for key in neutral if self.values.get(key) and self.values[key] != neutral[key]}
