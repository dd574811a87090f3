"""The errors and the warning that gptmap raises."""

from __future__ import annotations

import sys
import traceback
import warnings
from contextlib import contextmanager
from typing import Iterator, Sequence


def printable(text: str) -> str:
    """Escape control characters: messages quote names from files, which must not drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


class GptmapError(Exception):
    """Bad input, or a conversion that could not be completed."""

    def __str__(self) -> str:
        return printable(str(self.args[0])) if self.args else ""


class MismatchError(GptmapError):
    """The tensors are not the expected ones. The attributes list them all, even where the message folds them.

    Attributes:
        missing: The names that were expected and are not there.
        unknown: The names that are there and were not expected.
        malformed: A sentence for each tensor of another shape or dtype.
    """

    def __init__(
        self, message: str, missing: Sequence[str] = (), unknown: Sequence[str] = (), malformed: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.missing, self.unknown, self.malformed = tuple(missing), tuple(unknown), tuple(malformed)


class MissingKeysError(MismatchError, KeyError):
    """A mismatch in which at least one expected tensor is absent."""


class GptmapWarning(UserWarning):
    """The conversion goes ahead, but dropped, assumed or changed something."""


def warn(message: str) -> None:
    """Attributed to the first caller outside gptmap."""
    depth = 0
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("gptmap", "contextlib"):
            break
        depth += 1
    warnings.warn(printable(message), GptmapWarning, stacklevel=depth + 1)


@contextmanager
def os_errors() -> Iterator[None]:
    """Report what the operating system refuses (a full disk, a permission) as a GptmapError."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise GptmapError(f"{where}{error.strerror or error}.") from error
