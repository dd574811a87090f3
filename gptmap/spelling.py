"""Naming options and commands in messages, as the caller spells them.

>>> option("dtype", "float32"), option("overwrite", True), option("config")
('dtype="float32"', 'overwrite=True', 'config=')
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator


class Speller:
    """Python's spelling. The command line puts its own in place with `spelled_by`."""

    def option(self, name: str, value: object) -> str:
        if value is None:
            return f"{name}="
        return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"

    def command(self, name: str) -> str:
        return f"gptmap.{name}"


# One for the process and not a context variable, since worker threads raise errors too.
_speller = Speller()


def option(name: str, value: object = None) -> str:
    """The option of this Python name, alone or with a value."""
    return _speller.option(name, value)


def command(name: str) -> str:
    """The command of this Python name."""
    return _speller.command(name)


@contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    global _speller
    previous, _speller = _speller, speller
    try:
        yield
    finally:
        _speller = previous
