"""The tokens that `verify` runs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping, NamedTuple

import numpy as np

from gptmap.errors import GptmapError

MOST_TOKENS, MOST_CHARACTERS = 256, 2**16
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


def choose_tokens(files: Mapping[str, Path], text: str | os.PathLike[str] | None, vocab: int, positions: int) -> Tokens:
    """Real text where a tokenizer is at hand, and seeded tokens otherwise."""
    count = min(MOST_TOKENS, positions)
    ids = _encode(files, PASSAGE if text is None else _read_text(text))
    if ids is not None and len(ids) > 1 and max(ids) < vocab:
        return Tokens(np.array(ids[:count]), "a built-in English passage" if text is None else os.fspath(text))
    if text is None:
        return Tokens(np.random.RandomState(0).randint(vocab, size=count), "seeded, as no tokenizer fits the model")
    if ids is not None and len(ids) < 2:
        raise GptmapError(f"{os.fspath(text)} is too short: a loss needs at least two tokens.")
    raise GptmapError(
        "--text needs the model's tokenizer, and neither the source nor the checkpoint has one that fits."
    )


def _read_text(text: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(text), encoding="utf-8-sig") as file:
            return file.read(MOST_CHARACTERS)
    except UnicodeDecodeError as error:
        raise GptmapError(f"{os.fspath(text)} is not UTF-8 text. Save it as UTF-8.") from error


def _encode(files: Mapping[str, Path], text: str) -> list[int] | None:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    try:
        if "vocab.json" in files and "merges.txt" in files:  # old releases cannot read every tokenizer.json
            return list(ByteLevelBPETokenizer(str(files["vocab.json"]), str(files["merges.txt"])).encode(text).ids)
        if "tokenizer.json" in files:
            return list(Tokenizer.from_file(str(files["tokenizer.json"])).encode(text).ids)
    except Exception as error:  # the library raises nothing more specific
        raise GptmapError(f"The tokenizer in {next(iter(files.values())).parent} cannot be read: {error}") from error
    return None
