"""One report of everything that is wrong with a set of tensors."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import groupby
from typing import Iterable, Sequence

from gptmap.errors import MismatchError, MissingKeysError

LAYER_NUMBER = re.compile(r"\b(h|decoder)\.([0-9]{1,18})\.")
FOLD_ABOVE = 12
MOST_LINES = 40


def count_layers(names: Iterable[str]) -> int:
    return max((int(match[2]) + 1 for match in map(LAYER_NUMBER.search, names) if match), default=0)


def fold_layers(lines: Iterable[str]) -> list[str]:
    """Merge lines that differ only in their layer.

    >>> fold_layers(["h.0.x", "h.1.x", "h.2.x", "h.5.x", "wte"])
    ['h.{0-2,5}.x', 'wte']
    """
    layers: dict[str, list[int]] = {}
    for line in lines:
        numbers = layers.setdefault(LAYER_NUMBER.sub("\\1.\0.", line), [])
        numbers.extend(int(number) for _, number in LAYER_NUMBER.findall(line))
    return [pattern.replace("\0", _ranges(numbers)) for pattern, numbers in layers.items()]


def _ranges(numbers: list[int]) -> str:
    unique = sorted(set(numbers))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(unique), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(unique) > 1 else text


@dataclass
class Report:
    causes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    malformed: list[str] = field(default_factory=list)

    def compare(self, name: str, found: object, expected: object) -> None:
        if found != expected:
            self.malformed.append(f"{name} is {found}, expected {expected}")

    def raise_any(self, headline: str) -> None:
        lines = [
            *self.causes,
            *_section("Missing", self.missing),
            *_section("Unknown", self.unknown),
            *_section("Wrong shape or dtype", self.malformed),
        ]
        if lines:
            error = MissingKeysError if self.missing else MismatchError
            raise error("\n".join([headline, *lines]), self.missing, self.unknown, self.malformed)


def _section(title: str, entries: Sequence[str]) -> list[str]:
    if not entries:
        return []
    lines = fold_layers(entries) if len(entries) > FOLD_ABOVE else list(entries)
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"and {len(lines) - MOST_LINES} more"]
    return [f"{title} ({len(entries)}):", *(f"  {line}" for line in lines)]
