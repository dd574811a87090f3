"""Formatting plain-text tables, messages and sizes. Markup is not used, because a tensor's name could contain some."""

from __future__ import annotations

import math
import shutil
import sys
import textwrap
from typing import Sequence

from gptmap.errors import printable


def columns(rows: Sequence[Sequence[object]]) -> list[str]:
    """Format rows as a table with aligned columns, and return its lines. Line breaks inside a cell are escaped."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells]


def labelled(label: str, message: str) -> str:
    """Put a label such as "error" before a message. Long lines are wrapped only on a terminal, and not in logs."""
    lines = message.splitlines()
    indent = " " * (len(label) + 2)
    if sys.stderr.isatty() and sys.stdout.isatty():
        width = max(40, shutil.get_terminal_size().columns - len(indent))
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [part for line in lines for part in wrapper.wrap(line)]
    return f"{label}: " + f"\n{indent}".join(lines)


def size(count: int) -> str:
    """Format a number of bytes, such as "4.9 GB"."""
    power = min(4, int(math.log10(max(count, 1))) // 3)
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{count} B"
