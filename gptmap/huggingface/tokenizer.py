"""Finding the tokenizer that the user names, and warning if it is missing or does not match the model."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Mapping

from gptmap.errors import GptmapError, warn
from gptmap.formats.documents import read_json
from gptmap.formats.tokenizer_files import (
    SETTINGS,
    TOKENIZER_BYTES,
    has_vocabulary,
    tokenizer_files_in,
)
from gptmap.formats.tokenizer_json import (
    count_tokens,
)
from gptmap.huggingface.hub import locate, retrying
from gptmap.kinds import LiveTokenizer, PathLike, TokenizerLike
from gptmap.model.unsharded import Model


@retrying
def tokenizer_files_at(source: PathLike, cache_dir: str | None = None) -> dict[str, Path]:
    """Find the tokenizer's files in a folder, or fetch them from the Hub."""
    return tokenizer_files_in(locate(source, cache_dir=cache_dir).folder.path)


def read_tokenizer(source: TokenizerLike, cache_dir: str | None = None) -> dict[str, Path]:
    """Return the files of a tokenizer that is given as a path, a Hub id or a live object.

    A live tokenizer is saved to a temporary folder, which lasts as long as the tokenizer does.
    """
    if isinstance(source, LiveTokenizer):
        scratch = tempfile.mkdtemp(prefix="gptmap-tokenizer-")
        weakref.finalize(source, shutil.rmtree, scratch, ignore_errors=True)
        folder = Path(scratch, "tokenizer")  # the outer one is private, which an output would inherit
        source.save_pretrained(str(folder))
        source = folder
    tokenizer_files = tokenizer_files_at(source, cache_dir)
    if not has_vocabulary(tokenizer_files):
        raise GptmapError(f"{source} has no tokenizer files.")
    return tokenizer_files


def warn_of_tokenizer_code(tokenizer_files: Mapping[str, Path]) -> None:
    """Warn if the tokenizer depends on Python code of its own, which gptmap does not copy."""
    with suppress(GptmapError):
        named = (
            read_json(tokenizer_files[SETTINGS], TOKENIZER_BYTES).get("auto_map")
            if SETTINGS in tokenizer_files
            else None
        )
        if named:
            warn(f"auto_map in {tokenizer_files[SETTINGS]} names code, {named}, which is not copied. Copy it yourself.")


def warn_of_larger_tokenizer(model: Model) -> None:
    count = count_tokens(model.tokenizer_files)
    if count > model.config.vocab_size:
        warn(f"The tokenizer has {count} tokens and the model only {model.config.vocab_size}, so some texts will fail.")
