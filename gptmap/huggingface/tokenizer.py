"""Tokenizer files. They are copied, and edited only to add a classifier's three tokens."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

from gptmap.errors import GptmapError, warn
from gptmap.formats.documents import read_json
from gptmap.model.config import NEW_TOKENS

FAST, VOCAB, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
SETTINGS, SPECIAL, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TOKENIZER_FILES = (FAST, VOCAB, MERGES, SETTINGS, SPECIAL, ADDED, "chat_template.jinja")
TOKENIZER_BYTES = 2**28
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def tokenizer_files(folder: Path | None) -> dict[str, Path]:
    return {name: folder / name for name in TOKENIZER_FILES if (folder / name).is_file()} if folder else {}


def with_new_tokens(files: Mapping[str, Path], first_id: int) -> dict[str, bytes | Path]:
    if FAST not in files and VOCAB not in files:
        return dict(files)
    documents = {name: read_json(path, TOKENIZER_BYTES) for name, path in files.items() if name.endswith(".json")}
    new = {token: first_id + index for index, token in enumerate(NEW_TOKENS.values())}
    known = _ids(documents)
    if len(known) != first_id:
        if len(known) != first_id + len(new):
            warn(
                f"The tokenizer has {len(known)} tokens, so PAD, SEP and CLS would not get the model's ids "
                f"{first_id} to {first_id + 2}. It is copied without them."
            )
        return dict(files)
    documents.setdefault(ADDED, {}).update(new)
    documents.setdefault(SPECIAL, {}).update(NEW_TOKENS)
    documents.setdefault(SETTINGS, {}).update(NEW_TOKENS)
    if "added_tokens_decoder" in documents[SETTINGS]:
        documents[SETTINGS]["added_tokens_decoder"].update({str(new[t]): {"content": t, **FLAGS} for t in new})
    if FAST in documents:
        documents[FAST].setdefault("added_tokens", []).extend({"id": new[t], "content": t, **FLAGS} for t in new)
    return {**files, **{name: json.dumps(documents[name]).encode() for name in documents if name != VOCAB}}


def _ids(documents: Mapping[str, Any]) -> set[int]:
    try:
        fast = documents.get(FAST, {"model": {"vocab": {}}})
        tables = (fast["model"]["vocab"], documents.get(VOCAB, {}), documents.get(ADDED, {}))
        added = (token["id"] for token in fast.get("added_tokens", ()))
        return {*added, *(number for table in tables for number in table.values())}
    except (KeyError, TypeError, AttributeError) as error:
        raise GptmapError("The tokenizer files do not hold a BPE vocabulary, so no tokens can be added.") from error
