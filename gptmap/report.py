"""Collecting everything that is wrong with a set of tensors, so that one error can report it all."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from gptmap.errors import MismatchError, MissingKeysError
from gptmap.layer_names import fold_layers

FOLD_ABOVE = 12
MOST_LINES = 40


@dataclass
class Report:
    """A collection of missing, unknown and malformed tensors, which `raise_any` turns into one error."""

    causes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    malformed: list[str] = field(default_factory=list)

    def compare(self, name: str, actual: object, expected: object) -> None:
        if actual != expected:
            self.malformed.append(f"{name} is {actual}, expected {expected}")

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
