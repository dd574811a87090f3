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
    token_text,
)
from gptmap.model.logical import Model

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
END_OF_TEXT = "<|endoftext|>"


def exported_companions(model: Model) -> dict[str, bytes | Path]:
    config, files, classifier = model.config, model.companions, model.config.architecture.classifier
    if classifier is None or not config.has_new_tokens or not has_vocabulary(files):
        return dict(files)
    documents = dict(read_documents(files))
    try:
        _edit(documents, model, classifier.new_tokens)
    except DAMAGE as error:
        raise GptmapError(
            f"The tokenizer files in {next(iter(files.values())).parent} are not as transformers writes them "
            f"({error!r}), so the classifier's tokens cannot be added.\nMend or remove them."
        ) from error
    before = read_documents(files)
    edited = [name for name in documents if documents[name] != before.get(name)]
    return {**files, **{name: json.dumps(documents[name]).encode() for name in edited}}


def _edit(documents: dict[str, Any], model: Model, new_tokens: Mapping[str, str]) -> None:
    first_id = model.config.vocab_without_new_tokens
    new_ids = {token: number for number, token in enumerate(new_tokens.values(), start=first_id)}
    known = token_ids(documents)
    if any(known.get(token) != number for token, number in new_ids.items()):
        size = len(set(known.values()))
        if size != first_id or not (FAST in documents or VOCAB in documents):
            warn(
                f"The tokenizer's JSON files have {size} tokens, so PAD, SEP and CLS would not get the model's ids "
                f"{first_id} to {max(new_ids.values())}. It is copied without them."
            )
            return
        _add_tokens(documents, new_ids)

    roles = dict(new_tokens)
    has_own_pad = model.config.other.get("pad_token_id") != first_id
    if has_own_pad:
        del roles["pad_token"]
    _give_roles(documents, roles)
    if model.layout.classifies and not has_own_pad:
        if FAST not in documents:
            documents[FAST] = _byte_level_tokenizer(documents, model.companions[MERGES])
        documents[FAST]["post_processor"] = _template(roles["sep_token"], roles["cls_token"], new_ids)


def _add_tokens(documents: dict[str, Any], new_ids: Mapping[str, int]) -> None:
    documents.setdefault(ADDED, {}).update(new_ids)
    if "added_tokens_decoder" in documents.get(SETTINGS, {}):
        decoder = {str(number): {"content": token, **FLAGS} for token, number in new_ids.items()}
        documents[SETTINGS]["added_tokens_decoder"].update(decoder)
    if FAST in documents:
        documents[FAST].setdefault("added_tokens", []).extend(_as_added(new_ids))


def _give_roles(documents: dict[str, Any], roles: Mapping[str, str]) -> None:
    for name in (SPECIAL, SETTINGS):
        document = documents.setdefault(name, {})
        document.update({role: token for role, token in roles.items() if token_text(document.get(role)) != token})


def _as_added(ids: Mapping[str, int]) -> list[dict[str, object]]:
    return [{"id": number, "content": token, **FLAGS} for token, number in ids.items()]


def _template(sep: str, cls: str, new_ids: Mapping[str, int]) -> dict[str, object]:
    """It builds `text SEP pair CLS`, as the application does."""
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    between, last = ({"SpecialToken": {"id": token, "type_id": 0}} for token in (sep, cls))
    return {
        "type": "TemplateProcessing",
        "single": [first, last],
        "pair": [first, between, second, last],
        "special_tokens": {token: {"id": token, "ids": [new_ids[token]], "tokens": [token]} for token in (sep, cls)},
    }


def _byte_level_tokenizer(documents: Mapping[str, Any], merges_file: Path) -> dict[str, object]:
    """The tokenizer.json that vocab.json and merges.txt stand for. Only that file can hold a template."""
    lines = merges_file.read_text("utf-8-sig").split("\n")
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
