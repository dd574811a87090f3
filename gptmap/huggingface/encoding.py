"""Turning text into a model's token ids and back, through transformers' own tokenizer."""

from __future__ import annotations

import json
import logging
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence

from gptmap.architectures import BYTE_LEVEL_TOKENIZER
from gptmap.errors import GptmapError, option
from gptmap.formats.documents import read_json
from gptmap.formats.tokenizer_files import (
    FAST,
    MERGES,
    SETTINGS,
    TOKENIZER_FILES,
    VOCAB,
    VOCABULARIES,
    chat_templates,
)
from gptmap.formats.tokenizer_json import Documents, read_documents, token_ids
from gptmap.huggingface import older_tokenizers
from gptmap.huggingface.configs import CONFIG
from gptmap.model.config import ModelConfig

CONTEXT_CHARACTERS = 2**9  # how far on each side of a boundary the tokens are compared
BOUNDARIES_TO_TRY = 64
WORD_END = re.compile(r"(?<=\S)\s")


class TextCodec:
    """A wrapper that encodes and decodes text with a transformers tokenizer."""

    def __init__(self, tokenizer: Any, unencodable: Sequence[str] = ()) -> None:
        """Wrap a tokenizer.

        `unencodable` lists special tokens that the installed tokenizers library handles wrongly. A text with one of
        them is refused.
        """
        self.tokenizer = tokenizer
        self._unencodable = unencodable

    def can_encode(self, text: str) -> bool:
        return not any(token in text for token in self._unencodable)

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Return the text's ids. With `special`, they include the tokens that the tokenizer puts around a text."""
        if not self.can_encode(text):
            raise older_tokenizers.too_old("Encoding a text that has special tokens in it", "tokenizers", "0.19")
        try:
            return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])
        except Exception as error:  # the libraries raise nothing more specific
            raise GptmapError(f"The tokenizer cannot encode this text: {_first_line(error)}") from error

    def as_chat(self, prompt: str, files: Mapping[str, Path]) -> str:
        """Apply the chat template, with the prompt as the user's turn and the start of the model's reply after it."""
        template = chat_templates(files).get("default")
        if template is None:
            raise GptmapError(f"The tokenizer has no chat template. Leave out {option('chat', True)}.")
        if not hasattr(self.tokenizer, "apply_chat_template"):
            raise older_tokenizers.too_old("A chat template", "transformers", "4.35")
        turns = [{"role": "user", "content": prompt}]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    turns, chat_template=template, add_generation_prompt=True, tokenize=False
                )
            )
        except Exception as error:  # a template can raise anything
            raise GptmapError(f"The chat template cannot be applied: {_first_line(error)}") from error

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, without special tokens and without ids that the tokenizer lacks."""
        size = len(self.tokenizer)
        known = [token for token in ids if token < size]
        return str(self.tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def encode_stream(self, parts: Iterable[str]) -> Iterator[list[int]]:
        """Tokenize a long text that arrives in parts, and yield the same ids as `encode` gives for the whole text."""
        before, after = self._marks()
        yield before
        context = ""
        waiting = ""
        for part in parts:
            waiting += part
            boundary = self._last_safe_boundary(waiting)
            if boundary:
                yield self._continuing(context, waiting[:boundary])
                context = waiting[boundary - CONTEXT_CHARACTERS : boundary]
                waiting = waiting[boundary:]
        yield self._continuing(context, waiting) + after

    def _marks(self) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer puts before a text, and those that it puts after it."""
        plain = self.encode("a", special=False)
        marked = self.encode("a")
        start = next(start for start in range(len(marked) + 1) if marked[start : start + len(plain)] == plain)
        return marked[:start], marked[start + len(plain) :]

    def _continuing(self, context: str, text: str) -> list[int]:
        """Tokenize a text as the continuation of `context`, and return only the text's own ids."""
        return self.encode(context + text, special=False)[len(self.encode(context, special=False)) :]

    def _last_safe_boundary(self, text: str) -> int | None:
        """Find a position near the end of a text at which it can be split without changing its tokens."""
        first = max(CONTEXT_CHARACTERS, len(text) - 2 * CONTEXT_CHARACTERS)
        last = len(text) - CONTEXT_CHARACTERS
        word_ends = [match.start() for match in WORD_END.finditer(text, first, max(first, last))]
        for boundary in (word_ends or range(first, last))[::-1][:BOUNDARIES_TO_TRY]:
            context = text[boundary - CONTEXT_CHARACTERS : boundary]
            following = text[boundary : boundary + CONTEXT_CHARACTERS]
            # Within a long run of one character, the tokens depend on where the context starts.
            if not context[-1].isspace() and all(self._stays(context[start:], following) for start in (0, 1)):
                return boundary
        return None

    def _stays(self, text: str, following: str) -> bool:
        """Whether appending `following` to a text leaves the text's own tokens unchanged."""
        alone = self.encode(text, special=False)
        return self.encode(text + following, special=False)[: len(alone)] == alone


def load_codec(files: Mapping[str, Path], config: ModelConfig) -> TextCodec | None:
    """Load a model's tokenizer from its files, or return None if they have no vocabulary."""
    vocabulary = next((files[name] for name in VOCABULARIES if name in files), None)
    if vocabulary is None:
        return None
    documents = read_documents(files)
    try:
        with _without_logs(), tempfile.TemporaryDirectory(prefix="gptmap-tokenizer-") as folder:
            ids = token_ids(documents)
            unencodable = older_tokenizers.adapt(documents)
            _write_copy(Path(folder), files, documents)
            tokenizer = _from_folder(folder, documents, _model_fields(vocabulary.parent, config), ids)
    except GptmapError:
        raise
    except Exception as error:  # the libraries raise nothing more specific
        message = f"The tokenizer {vocabulary} cannot be read: {_first_line(error)}"
        raise GptmapError(f"{message}\n{_advice(files)}") from error
    return TextCodec(tokenizer, unencodable)


@contextmanager
def _without_logs() -> Iterator[None]:
    """Keep transformers from logging its advice, such as that torch is absent."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _write_copy(folder: Path, files: Mapping[str, Path], documents: Documents) -> None:
    """Copy a tokenizer's files into one folder, without the settings that refer to code or to other files."""
    for name, path in files.items():
        if name in documents:
            own = documents[name]
            if name == SETTINGS:
                own = {key: value for key, value in own.items() if key != "auto_map" and not key.endswith("_file")}
            (folder / name).write_text(json.dumps(own))
        elif name in TOKENIZER_FILES:
            shutil.copyfile(path, folder / name)


def _model_fields(folder: Path, config: ModelConfig) -> Mapping[str, Any]:
    """Return the model config from which transformers will choose the tokenizer's class.

    A config.json beside the tokenizer is preferred.
    """
    with suppress(GptmapError, OSError):
        return read_json(folder / CONFIG)
    return config.fields


def _from_folder(folder: str, documents: Documents, model: Mapping[str, Any], ids: Mapping[str, int]) -> Any:
    """Load the tokenizer, trying each candidate class until one gives the token ids that the files list.

    The ids must be checked, because a class whose own files are absent loads as an empty tokenizer.
    """
    failure: Exception | None = None
    for loader, options in _candidates(documents, model, Path(folder)):
        try:
            tokenizer = loader.from_pretrained(folder, local_files_only=True, **options)
            older_tokenizers.add_missing_tokens(tokenizer, documents)
            _check_ids(tokenizer, ids)
        except Exception as error:
            failure = failure or error
        else:
            return tokenizer
    assert failure
    raise failure


def _candidates(documents: Documents, model: Mapping[str, Any], folder: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the tokenizer classes to try, each with its arguments. The later ones are for older transformers."""
    import transformers

    named = documents.get(SETTINGS, {}).get("tokenizer_class") or model.get("tokenizer_class")
    if not older_tokenizers.is_from_a_later_release(documents):
        model_type = str(model.get("model_type"))
        is_known = model_type in transformers.CONFIG_MAPPING
        config = transformers.AutoConfig.for_model(model_type) if is_known else transformers.PretrainedConfig()
        config.model_type = model_type
        config.tokenizer_class = model.get("tokenizer_class")
        yield transformers.AutoTokenizer, {"config": config, "trust_remote_code": False}
        if FAST not in documents:  # converting a SentencePiece model needs protobuf, and the slow class does not
            yield transformers.AutoTokenizer, {"config": config, "trust_remote_code": False, "use_fast": False}
    if FAST in documents:
        yield transformers.PreTrainedTokenizerFast, {}
    elif not named and VOCAB in documents and (folder / MERGES).exists():
        yield getattr(transformers, BYTE_LEVEL_TOKENIZER), {}


def _check_ids(tokenizer: Any, ids: Mapping[str, int]) -> None:
    loaded = tokenizer.get_vocab()
    if len(loaded) <= len(set(tokenizer.all_special_tokens)) + 1:
        raise ValueError(f"{type(tokenizer).__name__} finds no vocabulary in these files")
    for token, number in ids.items():
        if loaded.get(token) != number:
            raise ValueError(f"{type(tokenizer).__name__} gives {token!r} the id {loaded.get(token)}, not {number}")


def _advice(files: Mapping[str, Path]) -> str:
    import transformers

    advice = f"Its files may be damaged, or need a later transformers than {transformers.__version__}."
    is_sentencepiece = FAST not in files and any(name.endswith(".model") for name in files)
    if is_sentencepiece and not all(map(find_spec, ("sentencepiece", "google", "google.protobuf"))):
        return f"A SentencePiece model needs two more packages: pip install sentencepiece protobuf\n{advice}"
    return advice


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
