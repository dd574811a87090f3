"""Opening a zip archive, which .npz and torch files both are, that may be damaged or huge."""

from __future__ import annotations

import io
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import damaged


class _BoundedFile(io.FileIO):
    """zipfile reads an archive's whole directory in one call, whatever size the archive claims for it."""

    def read(self, size: int | None = -1) -> bytes:
        limits.enforce(f"The header size of {self.name!s} in bytes", size or 0, limits.HEADER_BYTES)
        return super().read(size)


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with _BoundedFile(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except GptmapError:
            raise
        except Exception as error:  # zipfile, zlib and numpy raise a dozen kinds on damaged input
            raise damaged(path, error) from error
