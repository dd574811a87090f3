"""Reading the layer number in a tensor's name, and shortening lists of names that differ only in that number."""

from __future__ import annotations

import re
from typing import Iterable

# The first number in a dotted name is its layer's.
LAYER_NUMBER = re.compile(r"(?<![\w.])((?:[A-Za-z_]\w*\.)+)([0-9]{1,18})\.")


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
