"""Checking the files that lie beside a checkpoint's variables."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Mapping

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_json


def config_faults(path: Path, recorded: Mapping[str, object], source: Mapping[str, object]) -> Iterator[str]:
    """Both are the keys that give a model its sizes and its arithmetic."""
    for key, value in source.items():
        if recorded.get(key) != value:
            yield (
                f"{path} records {key} = {recorded.get(key)!r}, and the source has {value!r}. "
                "An export would get the recorded value."
            )


def session_info_faults(path: Path) -> Iterator[str]:
    try:
        read_json(path)
    except GptmapError as error:
        yield f"A session cannot load this checkpoint: {error}"
