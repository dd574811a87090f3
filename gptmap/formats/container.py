"""Output files whose arrays have fixed places, so that threads and hosts can fill them in any order."""

from __future__ import annotations

from itertools import accumulate
from pathlib import Path
from typing import Mapping, Sequence

from gptmap.formats.stored import ArraySpec


class Container:
    """Arrays back to back after `header_bytes`. This base class is the headerless form."""

    def __init__(self, name: str, arrays: Sequence[ArraySpec], header_bytes: int = 0) -> None:
        self.name, self.arrays = name, arrays
        *starts, self.end = accumulate((spec.nbytes for spec in arrays), initial=header_bytes)
        self.offsets = dict(zip((spec.name for spec in arrays), starts))

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        """Turn the filled file into its format, and return it. Sealing again must give the same result."""
        return path

    def frame(self, path: Path, header: bytes, trailer: bytes = b"") -> Path:
        with open(path, "r+b") as file:
            file.write(header)
            file.seek(self.end)
            file.write(trailer)
        return path
