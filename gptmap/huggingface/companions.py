"""The files that travel with the weights: the tokenizer, its chat templates, and the generation settings."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

GENERATION, TEMPLATES = "generation_config.json", "additional_chat_templates"
# Exact names, since a user's own file must neither travel into an output nor be replaced with one.
VOCABULARIES = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "encoder.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "spm.model", "spm_char.model", "tiktoken.model"),
)
TOKENIZER_FILES = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)


def is_companion(name: str) -> bool:
    """`name` is relative to the model's folder."""
    folder, _, file = name.rpartition("/")
    if file.startswith("."):
        return False
    if folder:
        return folder == TEMPLATES and file.endswith(".jinja")
    return file == GENERATION or file in TOKENIZER_FILES


def companions_in(folder: Path | None) -> dict[str, Path]:
    if folder is None:
        return {}
    paths = sorted([*folder.glob("*"), *folder.glob(f"{TEMPLATES}/*")], key=str)
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path for name, path in named.items() if is_companion(name) and path.is_file()}


def has_vocabulary(companions: Mapping[str, Path]) -> bool:
    return any(name in companions for name in VOCABULARIES)


def preferring(first: Mapping[str, Path], second: Mapping[str, Path]) -> dict[str, Path]:
    """A tokenizer's files are never mixed with another's, unless the first has only settings."""
    if has_vocabulary(first):
        second = {name: path for name, path in second.items() if name == GENERATION}
    return {**second, **first}
