"""Collecting everything that is wrong with a set of tensors, so that one error can report it all."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, Sequence

from gptmap.errors import MismatchError, MissingKeysError, printable
from gptmap.layer_names import fold_layers

FOLD_ABOVE = 12
MOST_LINES = 40
REPR_CHARACTERS = 200


class Result:
    """What a public function returns. It prints as its command does, in a notebook too, and its `repr` is one line."""

    _SHOWN: ClassVar[tuple[str, ...]]  # the attributes that `repr` has

    def __str__(self) -> str:
        # Looked up only now, since the command line's code is no concern of a program that prints nothing.
        return str(import_module("gptmap.cli.printing").as_text(self))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._SHOWN if getattr(self, name) is not None)
        line = f"{type(self).__name__}({values})"
        return line if len(line) <= REPR_CHARACTERS else f"{line[: REPR_CHARACTERS - 4]}...)"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@dataclass
class Report:
    causes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    malformed: list[str] = field(default_factory=list)

    def compare(self, name: str, found: object, expected: object) -> None:
        if found != expected:
            self.malformed.append(f"{name} is {found}, expected {expected}")

    def raise_any(self, headline: str, advice: str = "") -> None:
        lines = [
            *self.causes,
            *_section("Missing", self.missing),
            *_section("Unknown", self.unknown),
            *_section("Wrong shape or dtype", self.malformed),
        ]
        if lines:
            error = MissingKeysError if self.missing else MismatchError
            message = "\n".join([headline, *lines, advice]).rstrip()
            raise error(message, self.missing, self.unknown, self.malformed)


def _section(title: str, entries: Sequence[str]) -> list[str]:
    if not entries:
        return []
    lines = fold_layers(entries) if len(entries) > FOLD_ABOVE else list(entries)
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"and {len(lines) - MOST_LINES} more"]
    return [f"{title} ({len(entries)}):", *(f"  {line}" for line in lines)]


def columns(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return a table's lines. A cell stays on one line, whatever it holds."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells]
