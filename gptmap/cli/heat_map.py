"""A `diff` as text: a map of the relative changes, with layers down and weights across, and then the largest."""

from __future__ import annotations

import math
from bisect import bisect_right
from string import ascii_letters
from typing import TYPE_CHECKING, Sequence

from gptmap.cli.printing import columns
from gptmap.errors import printable
from gptmap.report import LAYER_NUMBER, fold_layers

if TYPE_CHECKING:
    from gptmap.workflows.comparing import Difference, TensorChange

EQUAL, SHADES, NOT_FINITE = "·", "░▒▓█", "!"
MOST_LISTED = 8


def difference(result: Difference) -> str:
    changed = [change for change in result.tensors if not change.equal]
    lines = [*_map(result.tensors), "", *_largest(changed), ""] if changed else []
    for side, names in (("A", result.only_in_a), ("B", result.only_in_b)):
        if names:
            lines += [f"Only in {side}:", *(f"  {name}" for name in fold_layers(names)), ""]
    return printable("\n".join([*lines, _verdict(result, len(changed))]))


def _verdict(result: Difference, changed: int) -> str:
    total = len(result.tensors)
    if not result.equal:
        return f"DIFFERENT: {changed} of the {total} tensors that both have are changed."
    if changed:
        return f"EQUAL within {result.tolerance:g}: {changed} of {total} tensors are changed by at most that."
    dtypes = " or ".join(sorted({change.dtype for change in result.tensors}))
    return f"EQUAL: all {total} tensors are the same in {dtypes}."


def _bounds(changes: Sequence[TensorChange]) -> list[float]:
    """Where one shade ends and the next begins. They divide the changes' range evenly, on a logarithmic scale."""
    sizes = [change.relative for change in changes if 0 < change.relative < math.inf] or [1.0]
    low, high = min(sizes), max(sizes)
    return [low * (high / low) ** (step / len(SHADES)) for step in range(1, len(SHADES))]


def _cell(change: TensorChange, bounds: Sequence[float]) -> str:
    if change.equal:
        return EQUAL
    return SHADES[bisect_right(bounds, change.relative)] if math.isfinite(change.relative) else NOT_FINITE


def _map(changes: Sequence[TensorChange]) -> list[str]:
    bounds = _bounds(changes)
    stacks: dict[str, dict[int, dict[str, str]]] = {}
    lone = []
    for change in changes:
        match = LAYER_NUMBER.match(change.name)
        if match:
            layer = stacks.setdefault(match[1], {}).setdefault(int(match[2]), {})
            layer[change.name[match.end() :]] = _cell(change, bounds)
        else:
            lone.append(f"{_cell(change, bounds) * 2} {change.name}")
    lines = [line for stack, layers in stacks.items() for line in (*_stack_map(stack, layers), "")]
    below = [f"{shade * 2} under {bound:.1e}" for shade, bound in zip(SHADES, bounds)]
    legend = [f"{EQUAL * 2} equal", *(below if bounds[0] < bounds[-1] else ()), f"{SHADES[-1] * 2} the largest"]
    if any(_cell(change, bounds) == NOT_FINITE for change in changes):
        legend.append(f"{NOT_FINITE * 2} not finite")
    return [*lines, *lone, "", "   ".join(legend)]


def _stack_map(stack: str, layers: dict[int, dict[str, str]]) -> list[str]:
    """The key to the columns' letters stands to the right of the map."""
    weights = list(dict.fromkeys(weight for cells in layers.values() for weight in cells))
    grid = [(f"{stack}N", " ".join(f"{letter} " for letter in ascii_letters[: len(weights)]))]
    for number, cells in layers.items():
        grid.append((str(number).rjust(len(stack) + 1), " ".join(cells.get(weight, " ") * 2 for weight in weights)))
    key = ["", *(f"{letter}  {weight}" for letter, weight in zip(ascii_letters, weights))]
    grid += [("", "")] * (len(key) - len(grid))
    key += [""] * (len(grid) - len(key))
    return columns([(*row, " ", entry) for row, entry in zip(grid, key)])


def _largest(changed: Sequence[TensorChange]) -> list[str]:
    def importance(change: TensorChange) -> float:
        return math.inf if change.shapes or math.isnan(change.relative) else change.relative

    rows = []
    for change in sorted(changed, key=importance, reverse=True)[:MOST_LISTED]:
        shapes = "shapes {} and {}".format(*change.shapes) if change.shapes else ""
        rows.append((f"  {change.relative:.2e}", change.name, shapes))
    return ["The largest changes, as |B - A| / |A|:", *columns(rows)]
