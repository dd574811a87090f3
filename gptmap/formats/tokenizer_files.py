"""Finding a model's tokenizer and generation files, and merging those of two folders."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json, read_text

FAST = "tokenizer.json"
VOCAB = "vocab.json"
MERGES = "merges.txt"
SETTINGS = "tokenizer_config.json"
SPECIAL = "special_tokens_map.json"
ADDED = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATES = "additional_chat_templates"
GENERATION = "generation_config.json"
TOKENIZER_BYTES = 2**28
# Exact names, since a user's own file must be neither copied into an output nor replaced with one.
VOCABULARIES = (
    *(FAST, VOCAB, "vocab.txt", "tekken.json", "tokenizer.model", "spiece.model", "encoder.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "spm.model", "spm_char.model", "tiktoken.model"),
)
TOKENIZER_FILES = (*VOCABULARIES, SETTINGS, SPECIAL, ADDED, MERGES, TEMPLATE, PROCESSOR_TEMPLATE)


def is_tokenizer_file(name: str) -> bool:
    """Whether a file of a model's folder is one of its tokenizer's, or its generation settings."""
    folder, _, file = name.rpartition("/")
    if file.startswith("."):
        return False
    if folder:
        return folder == TEMPLATES and file.endswith(".jinja")
    return file == GENERATION or file in TOKENIZER_FILES


def tokenizer_files_in(folder: Path | None) -> dict[str, Path]:
    """Return the tokenizer and generation files of a folder, by their names."""
    if folder is None:
        return {}
    paths = sorted([*folder.glob("*"), *folder.glob(f"{TEMPLATES}/*")], key=str)
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path for name, path in named.items() if is_tokenizer_file(name) and path.is_file()}


def has_vocabulary(tokenizer_files: Mapping[str, Path]) -> bool:
    return any(name in tokenizer_files for name in VOCABULARIES)


def preferring(first: Mapping[str, Path], second: Mapping[str, Path]) -> dict[str, Path]:
    """Combine the tokenizer files of two folders, so that the first folder's settings win.

    Two vocabularies are never mixed. The second folder's vocabulary is used only if the first has none.
    """
    if has_vocabulary(first):
        kept = [name for name in second if name == GENERATION]
    else:
        kept = [name for name in second if name in first or not _would_overrule(name, second[name], first)]
    return {**{name: second[name] for name in kept}, **first}


def _would_overrule(name: str, file: Path, winners: Mapping[str, Path]) -> bool:
    """Whether transformers would let this tokenizer file override settings in the preferred files, `winners`."""
    if name in (TEMPLATE, PROCESSOR_TEMPLATE) or name.startswith(f"{TEMPLATES}/"):
        return bool(chat_templates(winners))
    if name != SPECIAL or SETTINGS not in winners:
        return False
    settings = _readable_json(winners[SETTINGS])
    roles = _readable_json(file)
    if all(token_text(settings.get(role, token)) == token_text(token) for role, token in roles.items()):
        return False
    lost = [role for role in roles if role.endswith("_token") and role not in settings]
    if lost:
        raise GptmapError(
            f"{winners[SETTINGS]} changes special tokens of {file}, and yet lacks its {lost[0]}.\n"
            f"Save the whole tokenizer into {winners[SETTINGS].parent}."
        )
    return True


def chat_templates(files: Mapping[str, Path]) -> dict[str, str]:
    """Return a tokenizer's chat templates by name.

    As in transformers, separate template files take priority over the templates in tokenizer_config.json.
    """
    own_files = {Path(name).stem: path for name, path in files.items() if name.startswith(f"{TEMPLATES}/")}
    if TEMPLATE in files:
        own_files["default"] = files[TEMPLATE]
    if own_files:
        return {name: read_text(path) for name, path in own_files.items()}
    stated = _readable_json(files[SETTINGS]).get("chat_template") if SETTINGS in files else None
    if isinstance(stated, list):
        return {str(entry.get("name")): str(entry.get("template")) for entry in stated if isinstance(entry, dict)}
    return {"default": str(stated)} if stated else {}


def token_text(token: Any) -> Any:
    """Return the text of a special token, which is saved either as a string or as a dict with flags."""
    return token.get("content") if isinstance(token, dict) else token


def _readable_json(path: Path) -> dict[str, Any]:
    """Read a file of settings, or return {} if it is damaged. The damage is reported when the tokenizer is loaded."""
    with suppress(GptmapError):
        return read_json(path, TOKENIZER_BYTES)
    return {}
