"""Reading the sharded checkpoints of large GPU runs. Each format is one module here."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Protocol

from gptmap.formats.sharded import deepspeed, distributed, safetensors_shards
from gptmap.formats.sharded.shards import Shards


class Reader(Protocol):
    """The interface that each sharded format's module implements, to find and to read its checkpoints."""

    def find(self, folder: Path, for_optimizer: bool) -> Path | None:
        """Look for this format's shards in a folder and its subfolders. Return the folder that has them, or None."""

    def read(self, folder: Path) -> Shards:
        """Read the headers of the shards in a folder. Refuse them unless they are one complete save."""


READERS: tuple[Reader, ...] = (distributed, safetensors_shards, deepspeed)

ShardsReader = Callable[[Reader, Path], Shards]


def find_shards(folder: Path, for_optimizer: bool = False) -> tuple[Reader, Path] | None:
    """Look for a sharded GPU checkpoint in a folder. Return its format's reader and its own folder, or None."""
    for reader in READERS:
        if shards_folder := reader.find(folder, for_optimizer):
            return reader, shards_folder
    return None


def read_shards(reader: Reader, folder: Path) -> Shards:
    return reader.read(folder)
