"""gptmap's version, and those of the libraries that it calls."""

from __future__ import annotations

import re
from importlib import import_module

__version__ = "3.0.0"


def release_of(version: str) -> tuple[int, ...]:
    """Return a version's first two numbers.

    >>> release_of("4.25.1")
    (4, 25)
    """
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def installed_release(package: str) -> tuple[int, ...]:
    """Import a package, and return the first two numbers of its version."""
    return release_of(import_module(package).__version__)
