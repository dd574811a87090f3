"""The one case in which a tokenizer's files are not copied as they are: a classifier's new tokens."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

from gptmap.errors import GptmapError, warn
from gptmap.huggingface.companions import has_vocabulary
from gptmap.huggingface.tokenizer import (
    ADDED,
    DAMAGE,
    FAST,
    MERGES,
    SETTINGS,
    SPECIAL,
    VOCAB,
    read_documents,
    token_ids,
)
from gptmap.model.logical import Model

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
END_OF_TEXT = "<|endoftext|>"


def exported_companions(model: Model) -> dict[str, bytes | Path]:
    config, files, classifier = model.config, model.companions, model.config.architecture.classifier
    if classifier is None or not config.has_new_tokens or not has_vocabulary(files):
        return dict(files)
    first_id = config.vocab_without_new_tokens
    new_ids = {token: first_id + index for index, token in enumerate(classifier.new_tokens.values())}
    has_own_pad = config.other.get("pad_token_id") != first_id
    roles = {role: token for role, token in classifier.new_tokens.items() if not (has_own_pad and role == "pad_token")}
    documents, before = dict(read_documents(files)), read_documents(files)
    try:
        if not _add_tokens(documents, new_ids, roles):
            return dict(files)
        if model.layout.classifies and not has_own_pad:
            _build_sequences(documents, files, new_ids, roles)
    except DAMAGE as error:
        raise GptmapError(
            f"The tokenizer files in {next(iter(files.values())).parent} are not as transformers writes them "
            f"({error!r}), so the classifier's tokens cannot be added.\nMend or remove them."
        ) from error
    edited = {
        name: json.dumps(document).encode() for name, document in documents.items() if document != before.get(name)
    }
    return {**files, **edited}


def _add_tokens(documents: dict[str, Any], new_ids: Mapping[str, int], roles: Mapping[str, str]) -> bool:
    """False if the tokenizer cannot give them the model's ids."""
    known, first_id = token_ids(documents), min(new_ids.values())
    size = len(set(known.values()))
    if any(known.get(token) != number for token, number in new_ids.items()):
        if size != first_id or not {FAST, VOCAB} & set(documents):
            warn(
                f"The tokenizer's JSON files have {size} tokens, so PAD, SEP and CLS would not get the model's ids "
                f"{first_id} to {max(new_ids.values())}. It is copied without them."
            )
            return False
        documents.setdefault(ADDED, {}).update(new_ids)
        if "added_tokens_decoder" in documents.get(SETTINGS, {}):
            decoder = {str(number): {"content": token, **FLAGS} for token, number in new_ids.items()}
            documents[SETTINGS]["added_tokens_decoder"].update(decoder)
        if FAST in documents:
            documents[FAST].setdefault("added_tokens", []).extend(_as_added(new_ids))
    for name in (SPECIAL, SETTINGS):
        document = documents.setdefault(name, {})
        document.update({role: token for role, token in roles.items() if _text(document.get(role)) != token})
    return True


def _text(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _as_added(ids: Mapping[str, int]) -> list[dict[str, object]]:
    return [{"id": number, "content": token, **FLAGS} for token, number in ids.items()]


def _build_sequences(
    documents: dict[str, Any], files: Mapping[str, Path], new_ids: Mapping[str, int], roles: Mapping[str, str]
) -> None:
    """Make the tokenizer build `text SEP pair CLS`, as the application does."""
    if FAST not in documents:
        documents[FAST] = _byte_level_tokenizer(documents, files)
    sep, cls = roles["sep_token"], roles["cls_token"]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    between, last = ({"SpecialToken": {"id": token, "type_id": 0}} for token in (sep, cls))
    documents[FAST]["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first, last],
        "pair": [first, between, second, last],
        "special_tokens": {token: {"id": token, "ids": [new_ids[token]], "tokens": [token]} for token in (sep, cls)},
    }


def _byte_level_tokenizer(documents: Mapping[str, Any], files: Mapping[str, Path]) -> dict[str, object]:
    """The tokenizer.json that vocab.json and merges.txt stand for. Only that file can hold a template."""
    lines = files[MERGES].read_text("utf-8-sig").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    vocabulary, settings = documents[VOCAB], documents[SETTINGS]
    added = {token: number for token, number in token_ids(documents).items() if token not in vocabulary}
    if END_OF_TEXT in vocabulary:
        added[END_OF_TEXT] = vocabulary[END_OF_TEXT]
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space")), "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": _as_added(dict(sorted(added.items(), key=lambda item: item[1]))),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
