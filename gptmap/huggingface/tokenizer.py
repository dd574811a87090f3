"""What a tokenizer's JSON files say, read without any tokenizer library."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any, Collection, Mapping

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json
from gptmap.huggingface.companions import companions_in, has_vocabulary
from gptmap.huggingface.folders import locate
from gptmap.kinds import PathLike
from gptmap.model.config import ModelConfig

FAST, VOCAB, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
SETTINGS, SPECIAL, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TOKENIZER_BYTES = 2**28
DAMAGE = (KeyError, TypeError, AttributeError, ValueError)  # what a document of another structure raises

Documents = Mapping[str, Any]


def read_tokenizer(source: PathLike, cache_dir: str | None = None) -> dict[str, Path]:
    """The companions at a path or a Hub id."""
    companions = companions_in(locate(source, cache_dir=cache_dir)[0].path)
    if not has_vocabulary(companions):
        raise GptmapError(f"{source} has no tokenizer files.")
    return companions


def read_documents(companions: Mapping[str, Path]) -> Documents:
    names = (FAST, VOCAB, SETTINGS, SPECIAL, ADDED)
    return {name: read_json(companions[name], TOKENIZER_BYTES) for name in names if name in companions}


def token_ids(documents: Documents) -> dict[str, int]:
    fast = documents.get(FAST, {"model": {"vocab": {}}})
    vocabulary = fast["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model's pieces, each with its score
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in fast.get("added_tokens", ())}
    decoder = documents.get(SETTINGS, {}).get("added_tokens_decoder", {})
    added.update({token["content"]: int(number) for number, token in decoder.items()})
    return {**vocabulary, **documents.get(VOCAB, {}), **documents.get(ADDED, {}), **added}


def token_text(token: Any) -> Any:
    """A special token is saved as its text, or as a dict that has flags too."""
    return token.get("content") if isinstance(token, dict) else token


def special_ids(companions: Mapping[str, Path]) -> dict[str, int]:
    """Such as `eos_token_id`, as far as the files show them."""
    found = {}
    with suppress(GptmapError, *DAMAGE):
        documents = read_documents(companions)
        ids, roles = token_ids(documents), {**documents.get(SETTINGS, {}), **documents.get(SPECIAL, {})}
        for role in ("bos_token", "eos_token", "pad_token"):
            text = token_text(roles.get(role))
            if text in ids:
                found[f"{role}_id"] = int(ids[text])
    return found


def count_tokens(companions: Mapping[str, Path], without: Collection[str] = ()) -> int:
    """0 if the JSON files do not show it."""
    with suppress(GptmapError, *DAMAGE):
        ids = token_ids(read_documents(companions))
        return len({number for token, number in ids.items() if token not in without})
    return 0


def with_counted_tokens(config: ModelConfig, companions: Mapping[str, Path]) -> ModelConfig:
    """A classifier's config, marked as having the new tokens if its vocabulary is the tokenizer's plus those."""
    classifier = config.architecture.classifier
    if classifier is None or config.has_new_tokens:
        return config
    new_tokens = classifier.new_tokens.values()
    size = count_tokens(companions, without=new_tokens) if has_vocabulary(companions) else classifier.usual_vocab
    if size and config.vocab_size == size + len(new_tokens):
        return config.updated(vocab_size=size).with_new_tokens()
    return config
