"""The files that travel with the weights: the tokenizer, its chat templates, and the generation settings."""

from __future__ import annotations

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Mapping

GENERATION, TEMPLATES = "generation_config.json", "additional_chat_templates"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "vocab.*", "*.model", "chat_template.*"),
)
VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")


def is_companion(name: str) -> bool:
    """`name` is relative to the model's folder."""
    folder, _, file = name.rpartition("/")
    if file.startswith("."):
        return False
    if folder:
        return folder == TEMPLATES
    return file == GENERATION or any(fnmatchcase(file, pattern) for pattern in TOKENIZER_FILES)


def companions_in(folder: Path | None) -> dict[str, Path]:
    if folder is None:
        return {}
    paths = sorted([*folder.glob("*"), *folder.glob(f"{TEMPLATES}/*")], key=str)
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path for name, path in named.items() if is_companion(name) and path.is_file()}


def has_vocabulary(companions: Mapping[str, Path]) -> bool:
    return any(fnmatchcase(name, pattern) for name in companions for pattern in VOCABULARIES)


def preferring(first: Mapping[str, Path], second: Mapping[str, Path]) -> dict[str, Path]:
    """A tokenizer's files are never mixed with another's, unless the first has only settings."""
    if has_vocabulary(first):
        second = {name: path for name, path in second.items() if name == GENERATION}
    return {**second, **first}
