"""Choosing the tokens that `verify` runs through the model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping, NamedTuple

import numpy as np

from gptmap.errors import GptmapError, option
from gptmap.formats.documents import read_text
from gptmap.huggingface.encoding import load_codec
from gptmap.kinds import PathLike
from gptmap.model.config import ModelConfig

MOST_CHARACTERS = 2**16
PASSAGE = (
    "The ferry left the harbour a little after six, while the fishing boats were still unloading. Most of the "
    "passengers went below to find a seat and a cup of tea, but a few stayed on deck to watch the town grow smaller. "
    "The crossing takes about two hours in good weather. In winter it can take twice as long, and on some days the "
    "boat does not sail at all, so the people who live on the island keep enough food in the house for a week. "
    "There is one shop, one school and a doctor who visits on Thursdays. The population was more than 900 in 1851, "
    "but it fell for the next hundred years as young people moved to the mainland to look for work. It has begun "
    "to rise again. Some of the new arrivals work from home, some run guest houses, and one couple has opened a "
    "bakery in the old post office.\n\n"
    '"We came for a summer and never left," the baker said. "You learn to mend things yourself, and you learn the '
    'name of every dog." Asked what she missed about the city, she thought for a moment and said that it would be '
    "nice, once in a while, to walk down a street where nobody knew who she was. Then the timer rang, and she went "
    "back inside to take the bread out of the oven."
)


class Tokens(NamedTuple):
    ids: np.ndarray
    source: str


def choose_tokens(files: Mapping[str, Path], text: PathLike | None, config: ModelConfig, most: int) -> Tokens:
    """Return the tokens of the user's text or of a built-in passage. Without a tokenizer, return seeded random ids."""
    if text is not None:
        return _tokens_of_file(files, text, config, most)
    try:
        ids = _encode(files, config, PASSAGE)
        obstacle = "no tokenizer fits the model"
    except GptmapError:
        ids = None
        obstacle = "the tokenizer cannot be read"
    if ids is not None and len(ids) > 1 and max(ids) < config.vocab_size:
        return Tokens(np.array(ids[:most]), "a built-in English passage")
    return Tokens(np.random.RandomState(0).randint(config.vocab_size, size=most), f"seeded, as {obstacle}")


def _tokens_of_file(files: Mapping[str, Path], text: PathLike, config: ModelConfig, most: int) -> Tokens:
    ids = _encode(files, config, read_text(text, MOST_CHARACTERS))
    if ids is not None and len(ids) < 2:
        raise GptmapError(f"{os.fspath(text)} is too short: a loss needs at least two tokens.")
    if ids is None or max(ids) >= config.vocab_size:
        raise GptmapError(
            f"{option('text')} needs the model's tokenizer, but neither the source nor the checkpoint has it.\n"
            "Give the source as a folder that has its tokenizer's files."
        )
    return Tokens(np.array(ids[:most]), os.fspath(text))


def _encode(files: Mapping[str, Path], config: ModelConfig, text: str) -> list[int] | None:
    codec = load_codec(files, config)
    return codec.encode(text) if codec else None
