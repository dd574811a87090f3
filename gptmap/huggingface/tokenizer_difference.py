"""Finding out whether two saved tokenizers encode text in the same way."""

from __future__ import annotations

import filecmp
import json
import random
from pathlib import Path
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.formats.tokenizer_files import TOKENIZER_FILES, chat_templates, has_vocabulary
from gptmap.huggingface.encoding import TextCodec, load_codec
from gptmap.model.config import ModelConfig

SAMPLE = "The Ferry's 2 decks,  at 6:45:\n\tnaïve café ﬁsh, 東京 1851!"  # cases, digits, spaces and other scripts
SAMPLED_TOKENS = 2000


def tokenizer_difference(first: Mapping[str, Path], second: Mapping[str, Path], config: ModelConfig) -> str | None:
    """Describe how two tokenizers differ, or return None. A classifier's added PAD, SEP and CLS are ignored."""
    if not (has_vocabulary(first) and has_vocabulary(second)):
        return None
    if chat_templates(first) != chat_templates(second):
        return "their chat templates differ"
    if all(_have_same_file(first, second, name) for name in TOKENIZER_FILES):
        return None
    try:
        ours = load_codec(first, config)
        theirs = load_codec(second, config)
        assert ours
        assert theirs
        return _vocabulary_difference(ours, theirs, config) or _encoding_difference(ours, theirs, config)
    except GptmapError as error:
        return "their files differ, and cannot be compared. " + str(error).replace("\n", " ").rstrip(".")


def _have_same_file(first: Mapping[str, Path], second: Mapping[str, Path], name: str) -> bool:
    if name in first and name in second:
        return filecmp.cmp(first[name], second[name], shallow=False)
    return name not in first and name not in second


def _vocabulary_difference(first: TextCodec, second: TextCodec, config: ModelConfig) -> str | None:
    classifier = config.model_type.application.edits.classifier
    added = set(classifier.new_tokens.values()) if classifier else set()
    ours = first.tokenizer.get_vocab()
    theirs = second.tokenizer.get_vocab()
    for token in sorted({*ours, *theirs} - added):
        if ours.get(token) != theirs.get(token):
            return f"{token!r} has the id {ours.get(token)} in one and {theirs.get(token)} in the other"
    if first.tokenizer.eos_token != second.tokenizer.eos_token:
        return f"the end token is {first.tokenizer.eos_token!r} in one and {second.tokenizer.eos_token!r} in the other"
    if first.tokenizer.is_fast and second.tokenizer.is_fast and _merges(first) != _merges(second):
        return "their merges differ"
    return None


def _merges(codec: TextCodec) -> object:
    return json.loads(codec.tokenizer.backend_tokenizer.to_str())["model"].get("merges")


def _encoding_difference(first: TextCodec, second: TextCodec, config: ModelConfig) -> str | None:
    """Compare two tokenizers on sample texts. That finds differences, such as lower-casing, outside the vocabulary."""
    ids = random.Random(0).choices(range(len(first.tokenizer)), k=SAMPLED_TOKENS)
    texts = [SAMPLE, first.decode(ids), f"{SAMPLE}{first.tokenizer.eos_token or ''}{SAMPLE}"]
    special = not config.has_new_tokens  # an exported classifier's tokenizer appends CLS
    for text in texts:
        if (
            first.can_encode(text)
            and second.can_encode(text)
            and first.encode(text, special) != second.encode(text, special)
        ):
            return "they give other ids for the same text"
    return None
