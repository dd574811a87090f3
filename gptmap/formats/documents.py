"""Reading and writing small JSON, YAML and text files, such as configs and indexes."""

from __future__ import annotations

import json
import os
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Generator

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import check_not_placeholder
from gptmap.kinds import PathLike


def read_document(path: Path, limit: int = limits.HEADER_BYTES) -> bytes:
    limits.enforce(f"The size of {path} in bytes", path.stat().st_size, limit)
    check_not_placeholder(path)
    return path.read_bytes()


def read_json(path: Path, limit: int = limits.HEADER_BYTES) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        document = json.loads(read_document(path, limit))
    except (ValueError, RecursionError) as error:
        raise GptmapError(f"{path} is not valid JSON, or is truncated: {error}.") from error
    if not isinstance(document, dict):
        raise GptmapError(f"{path} must hold a JSON object.")
    return document


def read_text(path: PathLike, characters: int = -1) -> str:
    with closing(read_text_parts(path, characters)) as parts:
        return next(parts, "")


def read_text_parts(path: PathLike, characters: int) -> Generator[str, None, None]:
    """Yield a UTF-8 file's text, this many characters at a time."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            yield from iter(partial(file.read, characters), "")
    except UnicodeDecodeError as error:
        raise GptmapError(f"{os.fspath(path)} is not UTF-8 text. Save it as UTF-8.") from error


def read_yaml(path: Path) -> object:
    import yaml

    from gptmap.formats.yaml_bounds import check_yaml, yaml_errors

    content = read_document(path, limits.YAML_BYTES)
    check_yaml(content, str(path))
    with yaml_errors(str(path)):
        return yaml.safe_load(content)


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True, default=str) + "\n").encode()
