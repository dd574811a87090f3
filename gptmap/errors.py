"""gptmap's errors and warnings, and the helpers that name options and commands in their messages.

>>> option("dtype", "float32"), option("overwrite", True), option("config")
('dtype="float32"', 'overwrite=True', 'config=')
"""

from __future__ import annotations

import re
import sys
import traceback
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Iterable, Iterator, Sequence

EXTRA_OF = {"torch": "torch", "omegaconf": "train", "mpi4py": "mpi"}
# Python and torch raise a plain RuntimeError for these.
OUT_OF_RESOURCES = re.compile("can't start new thread|can't allocate|out of memory")


def printable(text: str) -> str:
    """Escape control characters, so that text from a file is safe to print on a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def without_controls(text: str) -> str:
    """Escape the control characters that could affect a terminal, but keep tabs, line breaks and Unicode spaces."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class GptmapError(Exception):
    """The error that gptmap raises for bad input, or for a conversion that could not be completed."""

    def __str__(self) -> str:
        return printable(str(self.args[0])) if self.args else ""


class MismatchError(GptmapError):
    """The error for tensors that are missing, unexpected or of the wrong shape.

    The message may shorten its lists, but the attributes are complete.

    Attributes:
        missing: The names that were expected and are not there.
        unknown: The names that are there and were not expected.
        malformed: A sentence for each tensor of another shape or dtype.
    """

    def __init__(
        self, message: str, missing: Sequence[str] = (), unknown: Sequence[str] = (), malformed: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.missing = tuple(missing)
        self.unknown = tuple(unknown)
        self.malformed = tuple(malformed)


class MissingKeysError(MismatchError, KeyError):
    """A MismatchError in which at least one expected tensor is missing. It is also a KeyError."""


class NotFiniteError(GptmapError):
    """A weight or an output is NaN or infinite."""


class GptmapWarning(UserWarning):
    """A warning that gptmap has gone ahead, but has dropped, assumed or changed something."""


def warn(message: str) -> None:
    """Issue a warning, attributed to the first caller outside gptmap."""
    depth = 0
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("gptmap", "contextlib"):
            break
        depth += 1
    warnings.warn(printable(message), GptmapWarning, stacklevel=depth + 1)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Return a context that silences gptmap's warnings, so that repeated work does not warn twice."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GptmapWarning)
        yield


@contextmanager
def os_errors() -> Iterator[None]:
    """Report what the operating system refuses (disk space, a permission, memory, a thread) as a GptmapError."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise GptmapError(f"{where}{error.strerror or error}.") from error
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not OUT_OF_RESOURCES.search(str(error)):
            raise
        reason = str(error).partition("\n")[0] or "an allocation failed"
        raise GptmapError(
            f"The system has run out of memory or threads: {reason}.\n"
            f"Raise the process's limits, or use fewer {option('jobs')} or a shorter input."
        ) from error


class Speller:
    """Formats the names of options and commands for error messages, in their Python form.

    The command line uses a subclass that formats them as flags.
    """

    def option(self, name: str, value: object) -> str:
        if value is None:
            return f"{name}="
        return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"

    def command(self, name: str) -> str:
        return f"gptmap.{name}"


# One for the process and not a context variable, since worker threads raise errors too.
_speller = Speller()


def option(name: str, value: object = None) -> str:
    """Return an option as a message shows it: as a keyword argument in Python, or as a flag on the command line."""
    return _speller.option(name, value)


def command(name: str) -> str:
    """Return a command as a message should show it, such as `gptmap.to_ipu` or `gptmap to-ipu`."""
    return _speller.command(name)


@contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    global _speller
    previous = _speller
    _speller = speller
    try:
        yield
    finally:
        _speller = previous


def require(job: str, *modules: str) -> None:
    """Raise an error if any of these modules is not installed. The error gives the pip command that installs them."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        extra = EXTRA_OF[modules[-1]]
        raise GptmapError(
            f"{job} needs {' and '.join(missing)}.\n"
            f"Install the extra gptmap[{extra}]: in a clone, pip install '.[{extra}]'"
        )


def listed(items: Iterable[object], most: int = 6) -> str:
    """Join the first few items with commas for a message, and say how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
