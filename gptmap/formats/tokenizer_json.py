"""Reading the tokens and their ids from a tokenizer's JSON files, and adding special tokens to those files."""

from __future__ import annotations

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json
from gptmap.formats.tokenizer_files import ADDED, FAST, SETTINGS, SPECIAL, TOKENIZER_BYTES, VOCAB, token_text

DAMAGE = (KeyError, TypeError, AttributeError, ValueError)  # what a document of another structure raises
Documents = Mapping[str, Any]
TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
END_OF_TEXT = "<|endoftext|>"
SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")


def read_documents(tokenizer_files: Mapping[str, Path]) -> Documents:
    names = (FAST, VOCAB, SETTINGS, SPECIAL, ADDED)
    return {name: read_json(tokenizer_files[name], TOKENIZER_BYTES) for name in names if name in tokenizer_files}


def read_merges(file: Path) -> list[str]:
    lines = file.read_text("utf-8-sig").split("\n")
    return [line for line in lines if line and not line.startswith("#version")]


def token_ids(documents: Documents) -> dict[str, int]:
    """Return the id of every token, including the added ones."""
    fast = documents.get(FAST, {"model": {"vocab": {}}})
    vocabulary = fast["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model's pieces, each with its score
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in fast.get("added_tokens", ())}
    decoder = documents.get(SETTINGS, {}).get("added_tokens_decoder", {})
    added.update({token["content"]: int(number) for number, token in decoder.items()})
    return {**vocabulary, **documents.get(VOCAB, {}), **documents.get(ADDED, {}), **added}


def token_settings(documents: Documents) -> dict[str, Any]:
    """Return the tokenizer's settings, merged with special_tokens_map.json, which has priority."""
    return {**documents.get(SETTINGS, {}), **documents.get(SPECIAL, {})}


def special_ids(tokenizer_files: Mapping[str, Path]) -> dict[str, int]:
    """Return the ids of special tokens, such as `eos_token_id`, that a tokenizer's JSON files record."""
    ids_by_role = {}
    with suppress(GptmapError, *DAMAGE):
        documents = read_documents(tokenizer_files)
        ids = token_ids(documents)
        roles = token_settings(documents)
        for role in ("bos_token", "eos_token", "pad_token"):
            text = token_text(roles.get(role))
            if text in ids:
                ids_by_role[f"{role}_id"] = int(ids[text])
    return ids_by_role


def count_tokens(tokenizer_files: Mapping[str, Path], without: Collection[str] = ()) -> int:
    """Count a tokenizer's ids, or return 0 if its JSON files do not show them."""
    with suppress(GptmapError, *DAMAGE):
        ids = token_ids(read_documents(tokenizer_files))
        return len({number for token, number in ids.items() if token not in without})
    return 0


def ids_after_adding(documents: Mapping[str, Any], tokens: Sequence[str]) -> dict[str, int]:
    """Return the id that each token has once it is added. A new token takes the tokenizer's next free id."""
    known = token_ids(documents)
    next_ids = itertools.count(len(set(known.values())))
    return {token: known[token] if token in known else next(next_ids) for token in tokens}


def add_tokens(documents: dict[str, Any], new_ids: Mapping[str, int]) -> None:
    """Add special tokens with these ids to each of the tokenizer's JSON files that lists added tokens."""
    known = token_ids(documents)
    new_ids = {token: number for token, number in new_ids.items() if token not in known}
    if not new_ids:
        return
    documents.setdefault(ADDED, {}).update(new_ids)
    if "added_tokens_decoder" in documents.get(SETTINGS, {}):
        decoder = {str(number): {"content": token, **TOKEN_FLAGS} for token, number in new_ids.items()}
        documents[SETTINGS]["added_tokens_decoder"].update(decoder)
    if FAST in documents:
        documents[FAST].setdefault("added_tokens", []).extend(_as_added(new_ids))


def assign_roles(documents: dict[str, Any], roles: Mapping[str, str]) -> None:
    """Make these tokens the tokenizer's pad_token, sep_token and so on."""
    for name in (SPECIAL, SETTINGS):
        document = documents.setdefault(name, {})
        document.update({role: token for role, token in roles.items() if token_text(document.get(role)) != token})


def _as_added(ids: Mapping[str, int]) -> list[dict[str, object]]:
    return [{"id": number, "content": token, **TOKEN_FLAGS} for token, number in ids.items()]


def pair_template(sep: str, cls: str, new_ids: Mapping[str, int]) -> dict[str, object]:
    """Return the post-processor that encodes a pair of texts as `text SEP pair CLS`, as Graphcore's classifier does."""
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    between, last = ({"SpecialToken": {"id": token, "type_id": 0}} for token in (sep, cls))
    return {
        "type": "TemplateProcessing",
        "single": [first, last],
        "pair": [first, between, second, last],
        "special_tokens": {token: {"id": token, "ids": [new_ids[token]], "tokens": [token]} for token in (sep, cls)},
    }


def special_texts(documents: Documents) -> dict[str, dict[str, Any]]:
    """Return the tokenizer's added and special tokens, each with its options, such as `special` and `lstrip`."""
    settings = token_settings(documents)
    roles = [token for key, token in settings.items() if key.endswith("_token")]
    roles += [token for key in SPECIAL_LISTS for token in settings.get(key) or ()]
    flags = {text: {"special": False} for text in documents.get(ADDED, {})}
    flags.update({text: {} for text in map(token_text, roles) if text and isinstance(text, str)})
    flags.update({token["content"]: token for token in settings.get("added_tokens_decoder", {}).values()})
    return {text: {**TOKEN_FLAGS, **own} for text, own in flags.items()}


def byte_level_tokenizer(documents: Documents, merges_file: Path) -> dict[str, object]:
    """Build the tokenizer.json that is equivalent to a vocab.json with its merges.txt.

    Only tokenizer.json can hold a post-processor.
    """
    settings = documents.get(SETTINGS, {})
    ids = token_ids(documents)
    special = {END_OF_TEXT: TOKEN_FLAGS, **special_texts(documents)}
    added = {ids[text]: {**flags, "content": text} for text, flags in special.items() if text in ids}
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space")), "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, **added[number]} for number in sorted(added)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": documents[VOCAB], "merges": read_merges(merges_file)},
    }
