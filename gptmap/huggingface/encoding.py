"""Turning text into a model's token ids and back, and whether two tokenizers do that alike."""

from __future__ import annotations

import filecmp
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Callable, List, Mapping, NamedTuple, Sequence

from gptmap.architectures import edits_of
from gptmap.errors import GptmapError
from gptmap.huggingface.hub import TOKENIZER_FILES, has_vocabulary
from gptmap.huggingface.tokenizer import (
    DAMAGE,
    END_OF_TEXT,
    FAST,
    MERGES,
    VOCAB,
    read_documents,
    read_merges,
    token_ids,
)
from gptmap.model.config import ModelConfig

SAMPLE = "The Ferry's 2 decks,  at 6:45:\n\tnaïve café ﬁsh, 東京 1851!"  # cases, digits, spaces and other scripts


class TextCodec(NamedTuple):
    encode: Callable[..., List[int]]  # takes a text, and `special=False` to add no special tokens
    decode: Callable[[Sequence[int]], str]


def load_codec(files: Mapping[str, Path]) -> TextCodec | None:
    """Load the first form of the tokenizer that can be read, since an old library cannot read every tokenizer.json."""
    forms: dict[tuple[str, ...], Callable[..., TextCodec]] = {
        (FAST,): _of_tokenizer_json,
        (VOCAB, MERGES): _of_merges,
        **{(name,): _of_sentencepiece for name in files if name.endswith(".model")},
    }
    failures = []
    for names, load in forms.items():
        if all(name in files for name in names):
            try:
                return load(*(str(files[name]) for name in names))
            except Exception as error:  # the libraries raise nothing more specific
                failures.append(f"The tokenizer {files[names[0]]} cannot be read: {error}")
    if failures:
        raise GptmapError("\n".join(failures))
    return None


def _of_tokenizer_json(path: str) -> TextCodec:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return TextCodec(
        lambda text, special=True: tokenizer.encode(text, add_special_tokens=special).ids, tokenizer.decode
    )


def _of_merges(vocab: str, merges: str) -> TextCodec:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer.from_file(vocab, merges)
    if tokenizer.token_to_id(END_OF_TEXT) is not None:
        tokenizer.add_special_tokens([END_OF_TEXT])
    return TextCodec(lambda text, special=True: tokenizer.encode(text).ids, tokenizer.decode)


def _of_sentencepiece(path: str) -> TextCodec:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_file=path)

    def encode(text: str, special: bool = True) -> list[int]:
        return list(processor.encode(text, add_bos=special and processor.bos_id() >= 0))

    return TextCodec(encode, lambda ids: processor.decode([token for token in ids if token < len(processor)]))


def tokenizer_difference(first: Mapping[str, Path], second: Mapping[str, Path], config: ModelConfig) -> str | None:
    """Say how two tokenizers give other ids, if both are there. The tokens that a classifier adds do not count."""
    if not (has_vocabulary(first) and has_vocabulary(second)):
        return None
    names = [name for name in TOKENIZER_FILES if name in first or name in second]
    same = [name for name in names if name in first and name in second and _same_bytes(first[name], second[name])]
    if same == names:
        return None
    with suppress(GptmapError, *DAMAGE):
        return _table_difference(first, second, config) or _encoding_difference(first, second, config)
    differing = [name for name in names if name in first and name in second and name not in same]
    return f"{differing[0]} differs, and cannot be read" if differing else None


def _same_bytes(first: Path, second: Path) -> bool:
    return filecmp.cmp(first, second, shallow=False)


def _table_difference(first: Mapping[str, Path], second: Mapping[str, Path], config: ModelConfig) -> str | None:
    classifier = edits_of(config.model_type).classifier
    added = set(classifier.new_tokens.values()) if classifier else set()
    if not all(FAST in files or VOCAB in files for files in (first, second)):
        models = [name for name in first if name.endswith(".model") and name in second]
        return next((f"{name} differs" for name in models if not _same_bytes(first[name], second[name])), None)
    for ours, theirs in product(_id_tables(first), _id_tables(second)):
        for token in sorted({*ours, *theirs} - added):
            if ours.get(token) != theirs.get(token):
                return f"{token!r} has the id {ours.get(token)} in one and {theirs.get(token)} in the other"
    return "their merges differ" if _merges(first) != _merges(second) else None


def _id_tables(files: Mapping[str, Path]) -> list[dict[str, int]]:
    """A folder may hold its vocabulary twice, and a reader may take either."""
    documents = dict(read_documents(files))
    tables = [token_ids(documents)]
    if FAST in documents and documents.pop(VOCAB, None):
        tables.append(token_ids(documents))
    return tables


def _merges(files: Mapping[str, Path]) -> list[str]:
    if FAST in files:
        merges = read_documents(files)[FAST]["model"].get("merges", ())
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    return read_merges(files[MERGES]) if MERGES in files else []


def _encoding_difference(first: Mapping[str, Path], second: Mapping[str, Path], config: ModelConfig) -> str | None:
    """Find what the tables do not show, such as lower-casing. The CLS that a classifier appends does not count."""
    ours, theirs, special = load_codec(first), load_codec(second), not config.has_new_tokens
    if ours and theirs and ours.encode(SAMPLE, special=special) != theirs.encode(SAMPLE, special=special):
        return "they give other ids for the same text"
    return None
