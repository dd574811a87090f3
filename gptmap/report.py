"""What the user is shown: lists of layers, tables, results, progress, and all that is wrong with a set of tensors."""

from __future__ import annotations

import re
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Callable, ClassVar, ContextManager, Iterable, Iterator, Sequence

from gptmap.errors import MismatchError, MissingKeysError, printable

# The first number in a dotted name is its layer's.
LAYER_NUMBER = re.compile(r"(?<![\w.])((?:[A-Za-z_]\w*\.)+)([0-9]{1,18})\.")
FOLD_ABOVE = 12
MOST_LINES = 40
REPR_CHARACTERS = 200

Progress = Callable[[int, int], None]  # takes what is done, and the total


def count_layers(names: Iterable[str]) -> int:
    matches = (LAYER_NUMBER.search(name) for name in names)
    return max((int(match[2]) + 1 for match in matches if match), default=0)


def in_first_layer(name: str) -> str:
    """Return the name that the same weight has in layer 0."""
    return LAYER_NUMBER.sub(r"\g<1>0.", name)


def fold_layers(lines: Iterable[str]) -> list[str]:
    """Merge lines that differ only in their layer.

    >>> fold_layers(["layers.0.x", "layers.1.x", "layers.2.x", "layers.5.x", "embedding"])
    ['layers.{0-2,5}.x', 'embedding']
    """
    layers: dict[str, set[int]] = {}
    for line in lines:
        pattern = LAYER_NUMBER.sub("\\1\0.", line)
        layers.setdefault(pattern, set()).update(int(number) for _, number in LAYER_NUMBER.findall(line))
    return [pattern.replace("\0", _ranges(numbers)) for pattern, numbers in layers.items()]


def _ranges(numbers: set[int]) -> str:
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    text = ",".join(f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts))
    return f"{{{text}}}" if len(numbers) > 1 else text


def listed(items: Iterable[object], most: int = 6) -> str:
    """Return the first few items, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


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


def reporting(progress: Progress | bool | None, counts_bytes: bool = True) -> ContextManager[Progress | None]:
    """Turn a function's `progress` argument into what is to be called."""
    return progress_bar(counts_bytes) if progress is True else nullcontext(progress or None)


@contextmanager
def progress_bar(counts_bytes: bool = True) -> Iterator[Progress]:
    """Draw a bar on standard error, or in the notebook."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    count = progress.DownloadColumn() if counts_bytes else progress.TaskProgressColumn()
    parts = progress.BarColumn(), count, progress.TimeRemainingColumn()
    bar = progress.Progress(*parts, console=console, transient=console.is_terminal, redirect_stdout=False)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that the Hub's own download bars have the terminal first

    try:
        yield advance
    finally:
        with suppress(OSError):  # the terminal has gone, perhaps after the commit
            bar.stop()
