"""The tokens that `verify` runs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, Mapping, NamedTuple

import numpy as np

from gptmap.errors import GptmapError, option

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


def choose_tokens(files: Mapping[str, Path], text: str | os.PathLike[str] | None, vocab: int, most: int) -> Tokens:
    """Real text where a tokenizer is at hand, and seeded tokens otherwise."""
    if text is not None:
        return _tokens_of_file(files, text, vocab, most)
    try:
        ids, obstacle = _encode(files, PASSAGE), "no tokenizer fits the model"
    except GptmapError:
        ids, obstacle = None, "the tokenizer cannot be read"
    if ids is not None and len(ids) > 1 and max(ids) < vocab:
        return Tokens(np.array(ids[:most]), "a built-in English passage")
    return Tokens(np.random.RandomState(0).randint(vocab, size=most), f"seeded, as {obstacle}")


def _tokens_of_file(files: Mapping[str, Path], text: str | os.PathLike[str], vocab: int, most: int) -> Tokens:
    ids = _encode(files, _read_text(text))
    if ids is not None and len(ids) < 2:
        raise GptmapError(f"{os.fspath(text)} is too short: a loss needs at least two tokens.")
    if ids is None or max(ids) >= vocab:
        raise GptmapError(
            f"{option('text')} needs the model's tokenizer, but neither the source nor the checkpoint has it."
        )
    return Tokens(np.array(ids[:most]), os.fspath(text))


def _read_text(text: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(text), encoding="utf-8-sig") as file:
            return file.read(MOST_CHARACTERS)
    except UnicodeDecodeError as error:
        raise GptmapError(f"{os.fspath(text)} is not UTF-8 text. Save it as UTF-8.") from error


def _encode(files: Mapping[str, Path], text: str) -> list[int] | None:
    """An old library cannot read every tokenizer.json, so each older form is tried next. None if there is no form."""
    forms: dict[tuple[str, ...], Callable[..., list[int]]] = {
        ("tokenizer.json",): _with_tokenizer_json,
        ("vocab.json", "merges.txt"): _with_merges,
        **{(name,): _with_sentencepiece for name in files if name.endswith(".model")},
    }
    failures = []
    for names, encode in forms.items():
        if all(name in files for name in names):
            try:
                return encode(text, *(str(files[name]) for name in names))
            except Exception as error:  # the libraries raise nothing more specific
                failures.append(f"The tokenizer {files[names[0]]} cannot be read: {error}")
    if failures:
        raise GptmapError("\n".join(failures))
    return None


def _with_tokenizer_json(text: str, path: str) -> list[int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return list(tokenizer.encode(text).ids)


def _with_merges(text: str, vocab: str, merges: str) -> list[int]:
    from tokenizers import ByteLevelBPETokenizer

    return list(ByteLevelBPETokenizer.from_file(vocab, merges).encode(text).ids)


def _with_sentencepiece(text: str, path: str) -> list[int]:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_file=path)
    return list(processor.encode(text, add_bos=processor.bos_id() >= 0))
