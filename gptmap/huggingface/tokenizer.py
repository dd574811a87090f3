"""A tokenizer's JSON files: what they say, and the one edit that they get, which is a classifier's new tokens."""

from __future__ import annotations

import itertools
import json
import shutil
import tempfile
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Collection, Mapping, NamedTuple, Sequence

from gptmap.architectures import edits_of
from gptmap.errors import GptmapError, option, warn
from gptmap.formats.documents import read_json
from gptmap.huggingface.hub import locate, retrying
from gptmap.huggingface.tokenizer_files import (
    ADDED,
    FAST,
    MERGES,
    SETTINGS,
    SPECIAL,
    TOKENIZER_BYTES,
    VOCAB,
    companions_in,
    has_vocabulary,
    token_text,
)
from gptmap.kinds import LiveTokenizer, PathLike, TokenizerLike
from gptmap.model.config import ModelConfig
from gptmap.model.logical import Model

DAMAGE = (KeyError, TypeError, AttributeError, ValueError)  # what a document of another structure raises

Documents = Mapping[str, Any]

TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
END_OF_TEXT = "<|endoftext|>"
SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")


@retrying
def companions_at(source: PathLike, cache_dir: str | None = None) -> dict[str, Path]:
    """Find the tokenizer's files in a folder, or fetch them from the Hub."""
    return companions_in(locate(source, cache_dir=cache_dir).folder.path)


def read_tokenizer(source: TokenizerLike, cache_dir: str | None = None) -> dict[str, Path]:
    """Return the companions at a path or a Hub id. A live tokenizer's are saved, and last as long as it does."""
    if isinstance(source, LiveTokenizer):
        scratch = tempfile.mkdtemp(prefix="gptmap-tokenizer-")
        weakref.finalize(source, shutil.rmtree, scratch, ignore_errors=True)
        folder = Path(scratch, "tokenizer")  # the outer one is private, which an output would inherit
        source.save_pretrained(str(folder))
        source = folder
    companions = companions_at(source, cache_dir)
    if not has_vocabulary(companions):
        raise GptmapError(f"{source} has no tokenizer files.")
    return companions


def read_documents(companions: Mapping[str, Path]) -> Documents:
    names = (FAST, VOCAB, SETTINGS, SPECIAL, ADDED)
    return {name: read_json(companions[name], TOKENIZER_BYTES) for name in names if name in companions}


def read_merges(file: Path) -> list[str]:
    lines = file.read_text("utf-8-sig").split("\n")
    return [line for line in lines if line and not line.startswith("#version")]


def token_ids(documents: Documents) -> dict[str, int]:
    fast = documents.get(FAST, {"model": {"vocab": {}}})
    vocabulary = fast["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model's pieces, each with its score
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in fast.get("added_tokens", ())}
    decoder = documents.get(SETTINGS, {}).get("added_tokens_decoder", {})
    added.update({token["content"]: int(number) for number, token in decoder.items()})
    return {**vocabulary, **documents.get(VOCAB, {}), **documents.get(ADDED, {}), **added}


def token_settings(documents: Documents) -> dict[str, Any]:
    """Return the settings, with the roles of special tokens. Their own file wins."""
    return {**documents.get(SETTINGS, {}), **documents.get(SPECIAL, {})}


def special_ids(companions: Mapping[str, Path]) -> dict[str, int]:
    """Read the ids of special tokens, such as `eos_token_id`, as far as the files show them."""
    found = {}
    with suppress(GptmapError, *DAMAGE):
        documents = read_documents(companions)
        ids, roles = token_ids(documents), token_settings(documents)
        for role in ("bos_token", "eos_token", "pad_token"):
            text = token_text(roles.get(role))
            if text in ids:
                found[f"{role}_id"] = int(ids[text])
    return found


def count_tokens(companions: Mapping[str, Path], without: Collection[str] = ()) -> int:
    """Count a tokenizer's ids, or return 0 if its JSON files do not show them."""
    with suppress(GptmapError, *DAMAGE):
        ids = token_ids(read_documents(companions))
        return len({number for token, number in ids.items() if token not in without})
    return 0


def warn_of_tokenizer_code(companions: Mapping[str, Path]) -> None:
    """A tokenizer's own module is not among the files that travel."""
    with suppress(GptmapError):
        named = read_json(companions[SETTINGS], TOKENIZER_BYTES).get("auto_map") if SETTINGS in companions else None
        if named:
            warn(f"auto_map in {companions[SETTINGS]} names code, {named}, which is not copied. Copy it yourself.")


def warn_of_larger_tokenizer(model: Model) -> None:
    count = count_tokens(model.companions)
    if count > model.config.vocab_size:
        warn(f"The tokenizer has {count} tokens and the model only {model.config.vocab_size}, so some texts will fail.")


def as_tokenizer_shows(config: ModelConfig, companions: Mapping[str, Path]) -> ModelConfig:
    """Note in the config if its pad token is third from the end, and yet the last rows are not the new tokens."""
    classifier = edits_of(config.model_type).classifier
    owning = replace(config, owns_last_rows=True)
    if classifier is None or owning.has_new_tokens or not config.has_new_tokens:
        return config
    with suppress(GptmapError, *DAMAGE):
        ids = token_ids(read_documents(companions))
        own_ids = [number for token, number in ids.items() if token not in classifier.new_tokens.values()]
        if config.vocab_without_new_tokens <= max(own_ids) < config.vocab_size:
            return owning
    return config


def with_counted_tokens(config: ModelConfig, companions: Mapping[str, Path]) -> ModelConfig:
    """Return a classifier's config, marked as having the new tokens if its vocabulary is the tokenizer's plus those."""
    classifier = edits_of(config.model_type).classifier
    if classifier is None or config.has_new_tokens:
        return as_tokenizer_shows(config, companions)
    new_tokens = classifier.new_tokens.values()
    size = count_tokens(companions, without=new_tokens) if has_vocabulary(companions) else classifier.usual_vocab
    if size and config.vocab_size == size + len(new_tokens):
        return config.updated(vocab_size=size).with_new_tokens()
    return config


def with_exported_tokenizer(model: Model, salvage: bool) -> tuple[Model, dict[str, bytes | Path]]:
    """Return the files that go into an export, and the model with the pad token that they have."""
    config, files, classifier = model.config, model.companions, edits_of(model.config.model_type).classifier
    if classifier is None or not config.has_new_tokens or not has_vocabulary(files) or _pads_by_itself(config, files):
        return model, dict(files)
    documents, roles = dict(read_documents(files)), dict(classifier.new_tokens)
    try:
        new_ids = _new_ids(documents, list(roles.values()))
        if not _has_rows_for(new_ids, documents, model, salvage):
            return model, dict(files)
        _add_tokens(documents, new_ids)
        if _pads_as_the_application(config):
            model = replace(model, config=config.updated(pad_token_id=new_ids[roles["pad_token"]]))
        else:
            del roles["pad_token"]
        _give_roles(documents, roles)
        if _reads_at_cls(model, config):
            if FAST not in documents:
                documents[FAST] = byte_level_tokenizer(documents, files[MERGES])
            documents[FAST]["post_processor"] = _template(roles["sep_token"], roles["cls_token"], new_ids)
    except DAMAGE as error:
        raise GptmapError(
            f"The tokenizer files in {next(iter(files.values())).parent} are not as transformers writes them "
            f"({error!r}), so the classifier's tokens cannot be added.\nMend or remove them."
        ) from error
    before = read_documents(files)
    edited = [name for name in documents if documents[name] != before.get(name)]
    return model, {**files, **{name: json.dumps(documents[name]).encode() for name in edited}}


class ClassifierMarks(NamedTuple):
    sep: int
    cls: int


def classifier_marks(config: ModelConfig, companions: Mapping[str, Path]) -> ClassifierMarks | None:
    """Return the ids of SEP and CLS, if the classifier reads its score at CLS."""
    classifier = edits_of(config.model_type).classifier
    if classifier is None or not _pads_as_the_application(config) or _pads_by_itself(config, companions):
        return None
    roles = classifier.new_tokens
    ids = _new_ids(read_documents(companions), list(roles.values()))
    if max(ids.values()) >= config.vocab_size:
        raise GptmapError(f"The tokenizer is too large for the model. Name the run's own with {option('tokenizer')}.")
    return ClassifierMarks(ids[roles["sep_token"]], ids[roles["cls_token"]])


def exported_pad_token(config: ModelConfig, companions: Mapping[str, Path]) -> object:
    """Return a classifier's pad token as its export has it. The application's PAD takes the tokenizer's next id."""
    classifier = edits_of(config.model_type).classifier
    if classifier and config.has_new_tokens and _pads_as_the_application(config) and has_vocabulary(companions):
        with suppress(GptmapError, *DAMAGE):
            tokens = list(classifier.new_tokens.values())
            if not _pads_by_itself(config, companions):
                return _new_ids(read_documents(companions), tokens)[tokens[0]]
    return config.other.get("pad_token_id")


def _pads_as_the_application(config: ModelConfig) -> bool:
    """A classifier that was trained elsewhere keeps its own pad token, or has none."""
    return config.other.get("pad_token_id") == config.vocab_without_new_tokens


def _pads_by_itself(config: ModelConfig, companions: Mapping[str, Path]) -> bool:
    """Whether the config's pad token is the tokenizer's own. Release 2.0 stored such a model without new rows."""
    is_the_tokenizers = special_ids(companions).get("pad_token_id") == config.other.get("pad_token_id")
    return is_the_tokenizers and as_tokenizer_shows(config, companions).owns_last_rows


def _reads_at_cls(model: Model, config: ModelConfig) -> bool:
    return model.layout.classifies and _pads_as_the_application(config)


def _new_ids(documents: Mapping[str, Any], tokens: Sequence[str]) -> dict[str, int]:
    """As in the application, a token that the tokenizer lacks gets its next id, whatever rows the model has."""
    known = token_ids(documents)
    next_ids = itertools.count(len(set(known.values())))
    return {token: known[token] if token in known else next(next_ids) for token in tokens}


def _has_rows_for(new_ids: Mapping[str, int], documents: Mapping[str, Any], model: Model, salvage: bool) -> bool:
    """A model that does not read CLS gets the tokens only if they are its last three. One that does must get them."""
    config, is_readable = model.config, FAST in documents or VOCAB in documents
    if not _reads_at_cls(model, config):
        return is_readable and list(new_ids.values()) == list(range(config.vocab_without_new_tokens, config.vocab_size))
    if is_readable and max(new_ids.values()) < config.vocab_size:
        return True
    fault = (
        f"The classifier reads its score at CLS, but the tokenizer's JSON files give no id below the model's "
        f"{config.vocab_size} for each of PAD, SEP and CLS."
    )
    if not salvage:
        raise GptmapError(
            f"{fault}\nName the run's own with {option('tokenizer')}, or copy it as it is with "
            f"{option('salvage', True)}."
        )
    warn(f"{fault} It is copied without them.")
    return False


def _add_tokens(documents: dict[str, Any], new_ids: Mapping[str, int]) -> None:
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


def _give_roles(documents: dict[str, Any], roles: Mapping[str, str]) -> None:
    for name in (SPECIAL, SETTINGS):
        document = documents.setdefault(name, {})
        document.update({role: token for role, token in roles.items() if token_text(document.get(role)) != token})


def _as_added(ids: Mapping[str, int]) -> list[dict[str, object]]:
    return [{"id": number, "content": token, **TOKEN_FLAGS} for token, number in ids.items()]


def _template(sep: str, cls: str, new_ids: Mapping[str, int]) -> dict[str, object]:
    """Make the template that builds `text SEP pair CLS`, as the application does."""
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    between, last = ({"SpecialToken": {"id": token, "type_id": 0}} for token in (sep, cls))
    return {
        "type": "TemplateProcessing",
        "single": [first, last],
        "pair": [first, between, second, last],
        "special_tokens": {token: {"id": token, "ids": [new_ids[token]], "tokens": [token]} for token in (sep, cls)},
    }


def special_texts(documents: Documents) -> dict[str, dict[str, Any]]:
    """Return the tokens that are looked for in a text before it is split, each with its flags."""
    settings = token_settings(documents)
    roles = [token for key, token in settings.items() if key.endswith("_token")]
    roles += [token for key in SPECIAL_LISTS for token in settings.get(key) or ()]
    flags = {text: {"special": False} for text in documents.get(ADDED, {})}
    flags.update({text: {} for text in map(token_text, roles) if text and isinstance(text, str)})
    flags.update({token["content"]: token for token in settings.get("added_tokens_decoder", {}).values()})
    return {text: {**TOKEN_FLAGS, **own} for text, own in flags.items()}


def byte_level_tokenizer(documents: Documents, merges_file: Path) -> dict[str, object]:
    """Return the tokenizer.json that vocab.json and merges.txt stand for. Only that file can hold a template."""
    settings, ids = documents.get(SETTINGS, {}), token_ids(documents)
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
