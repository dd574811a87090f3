"""Turning text into a model's token ids and back, and whether two tokenizers do that alike."""

from __future__ import annotations

import filecmp
import json
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Callable, List, Mapping, NamedTuple, Sequence

from gptmap.architectures import BYTE_LEVEL_TOKENIZER, TOKENIZER_SYNONYMS, WORD_BY_WORD_TOKENIZER, edits_of
from gptmap.errors import GptmapError
from gptmap.huggingface.tokenizer import (
    DAMAGE,
    END_OF_TEXT,
    Documents,
    byte_level_tokenizer,
    read_documents,
    read_merges,
    special_texts,
    token_ids,
    token_settings,
)
from gptmap.huggingface.tokenizer_files import (
    FAST,
    MERGES,
    SETTINGS,
    TOKENIZER_FILES,
    VOCAB,
    has_vocabulary,
    token_text,
)
from gptmap.model.config import ModelConfig

SAMPLE = "The Ferry's 2 decks,  at 6:45:\n\tnaïve café ﬁsh, 東京 1851!"  # cases, digits, spaces and other scripts

PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # they have no rules but those of tokenizer.json
SPLITS_SPECIAL = "split_special_tokens"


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
                own = {name: path for name, path in files.items() if name != FAST or name in names}
                return load(read_documents(own), files[names[-1]])
            except Exception as error:  # the libraries raise nothing more specific
                failures.append(f"The tokenizer {files[names[0]]} cannot be read: {error}")
    if failures:
        raise GptmapError("\n".join(failures))
    return None


def _of_tokenizer_json(documents: Documents, _: Path) -> TextCodec:
    """As in transformers, the settings and the class win over the file in what becomes of spaces."""
    described, adds_space = dict(documents[FAST]), documents.get(SETTINGS, {}).get("add_prefix_space")
    splitter = described.get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel" and adds_space is not None:
        described["pre_tokenizer"] = {**splitter, "add_prefix_space": bool(adds_space)}
    elif splitter.get("type") == "Metaspace" and _class_of(documents) == WORD_BY_WORD_TOKENIZER:
        described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, splitter]}
    return _of_description(described, documents)


def _of_merges(documents: Documents, merges: Path) -> TextCodec:
    name = _class_of(documents)
    if name not in ("", BYTE_LEVEL_TOKENIZER, *PLAIN_CLASSES):
        raise GptmapError(f"a {name} splits text by rules that only {FAST} holds. Save it again with transformers.")
    codec = _of_description(byte_level_tokenizer(documents, merges), documents)
    ids, roles = token_ids(documents), token_settings(documents)
    start, end = (
        [ids[token_text(roles.get(role, END_OF_TEXT))]] if roles.get(f"add_{role}") else []
        for role in ("bos_token", "eos_token")
    )

    def encode(text: str, special: bool = True) -> list[int]:
        return [*start, *codec.encode(text), *end] if special else codec.encode(text)

    return TextCodec(encode, codec.decode)


def _of_description(described: Mapping[str, Any], documents: Documents) -> TextCodec:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if documents.get(SETTINGS, {}).get(SPLITS_SPECIAL):
        tokenizer.encode_special_tokens = True
    return TextCodec(
        lambda text, special=True: tokenizer.encode(text, add_special_tokens=special).ids, tokenizer.decode
    )


def _of_sentencepiece(documents: Documents, path: Path) -> TextCodec:
    from sentencepiece import SentencePieceProcessor

    processor, settings = SentencePieceProcessor(model_file=str(path)), documents.get(SETTINGS, {})
    start = [processor.bos_id()] if settings.get("add_bos_token", True) and processor.bos_id() >= 0 else []
    end = [processor.eos_id()] if settings.get("add_eos_token") else []
    marks = special_texts(documents)

    def encode(text: str, special: bool = True) -> list[int]:
        for mark in marks:
            if mark in text:
                raise GptmapError(f"The text has the token {mark}, which {path.name} cannot encode without {FAST}.")
        return [*start, *processor.encode(text), *end] if special else list(processor.encode(text))

    return TextCodec(encode, lambda ids: processor.decode([token for token in ids if token < len(processor)]))


def _class_of(documents: Documents, default: str = "") -> str:
    name = str(documents.get(SETTINGS, {}).get("tokenizer_class") or default).replace("Fast", "")
    return TOKENIZER_SYNONYMS.get(name, name)


class _SavedTokenizer:
    """One side of a comparison. Its JSON files are large, so the checks share one reading of them."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self.files = files

    @cached_property
    def documents(self) -> Documents:
        return read_documents(self.files)

    def id_tables(self) -> list[dict[str, int]]:
        """A folder may hold its vocabulary twice, and a reader may take either."""
        documents = dict(self.documents)
        tables = [token_ids(documents)]
        if FAST in documents and documents.pop(VOCAB, None):
            tables.append(token_ids(documents))
        return tables

    def merges(self) -> list[str]:
        if FAST in self.files:
            merges = self.documents[FAST]["model"].get("merges", ())
            return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        return read_merges(self.files[MERGES]) if MERGES in self.files else []


def tokenizer_difference(first: Mapping[str, Path], second: Mapping[str, Path], config: ModelConfig) -> str | None:
    """Say how two tokenizers give other ids, if both are there. The tokens that a classifier adds do not count."""
    if not (has_vocabulary(first) and has_vocabulary(second)):
        return None
    names = [name for name in TOKENIZER_FILES if name in first or name in second]
    same = [name for name in names if name in first and name in second and _same_bytes(first[name], second[name])]
    if same == names:
        return None
    with suppress(GptmapError, *DAMAGE):
        checks = (_table_difference, _settings_difference, _encoding_difference)
        sides = _SavedTokenizer(first), _SavedTokenizer(second)
        return next(filter(None, (check(*sides, config) for check in checks)), None)
    differing = [name for name in names if name in first and name in second and name not in same]
    return f"{differing[0]} differs, and cannot be read" if differing else None


def _same_bytes(first: Path, second: Path) -> bool:
    return filecmp.cmp(first, second, shallow=False)


def _table_difference(first: _SavedTokenizer, second: _SavedTokenizer, config: ModelConfig) -> str | None:
    classifier = edits_of(config.model_type).classifier
    added = set(classifier.new_tokens.values()) if classifier else set()
    if not all(FAST in side.files or VOCAB in side.files for side in (first, second)):
        models = [name for name in first.files if name.endswith(".model") and name in second.files]
        differing = [name for name in models if not _same_bytes(first.files[name], second.files[name])]
        return f"{differing[0]} differs" if differing else None
    for ours, theirs in product(first.id_tables(), second.id_tables()):
        for token in sorted({*ours, *theirs} - added):
            if ours.get(token) != theirs.get(token):
                return f"{token!r} has the id {ours.get(token)} in one and {theirs.get(token)} in the other"
    return "their merges differ" if first.merges() != second.merges() else None


def _settings_difference(first: _SavedTokenizer, second: _SavedTokenizer, config: ModelConfig) -> str | None:
    """transformers lets a tokenizer's class decide how it splits text, whatever tokenizer.json says."""
    sides = first.documents, second.documents
    ours, theirs = (_class_of(documents, config.model_type.conventions.tokenizer) for documents in sides)
    if ours != theirs and {ours, theirs}.isdisjoint(("", *PLAIN_CLASSES)):
        return f"one is a {ours} and the other a {theirs}"
    splits = {bool(documents.get(SETTINGS, {}).get(SPLITS_SPECIAL)) for documents in sides}
    return f"only one has {SPLITS_SPECIAL}" if len(splits) > 1 else None


def _encoding_difference(first: _SavedTokenizer, second: _SavedTokenizer, config: ModelConfig) -> str | None:
    """Find what the tables do not show, such as lower-casing. The CLS that a classifier appends does not count."""
    ours, theirs, special = load_codec(first.files), load_codec(second.files), not config.has_new_tokens
    if ours and theirs and ours.encode(SAMPLE, special=special) != theirs.encode(SAMPLE, special=special):
        return "they give other ids for the same text"
    return None
