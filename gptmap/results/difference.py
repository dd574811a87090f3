"""What `diff` returns. It prints as a heat map, with a row for each layer and a column for each weight."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Iterable, Mapping, Sequence

from gptmap.errors import printable
from gptmap.layer_names import LAYER_NUMBER, fold_layers
from gptmap.results.result import Result
from gptmap.results.text import columns

SHADES = "░▒▓█"
EQUAL = "·"
FROM_ZERO = "+"
NOT_FINITE = "!"
MEANINGS = {EQUAL: "equal", FROM_ZERO: "zero in A", NOT_FINITE: "not finite"}
CELL_WIDTH = 3
MARGIN = 4
MOST_LISTED = 8


@dataclass(frozen=True)
class TensorChange:
    """How one tensor differs between two models.

    Attributes:
        name: Its Hugging Face name.
        relative: ‖B - A‖ / ‖A‖, after both are cast to `dtype`. If the shapes differ, only the part that both have
            counts. It is infinite if only A is all zeros. It is NaN if they differ and either has a value that is not
            finite.
        equal: Whether shapes and values are the same.
        dtype: The narrower of the two sides' dtypes.
        shapes: A's and B's, as matrices, if they differ.
        finite: False if `relative` is NaN. This tells NaN from infinity in JSON, where both are null.
    """

    name: str
    relative: float
    equal: bool
    dtype: str
    shapes: tuple[tuple[int, int], tuple[int, int]] | None = None
    finite: bool = True

    def is_within(self, tolerance: float | None) -> bool:
        """Whether the two tensors are equal, or have the same shape and differ by at most this relative change."""
        return self.equal or (tolerance is not None and not self.shapes and self.relative <= tolerance)


@dataclass(frozen=True, repr=False)
class Difference(Result):
    """The result of `diff`. It is true if the models are equal.

    Attributes:
        equal: Whether both sides have the same tensors, each is equal or within the tolerance, and no setting differs.
        tensors: Those that both sides have, in the model's order.
        only_in_a: The names that B lacks.
        only_in_b: The names that A lacks.
        tolerance: The largest relative change that counted as equal, if one was given.
        settings: A sentence for each difference in the configs, the generation settings or the tokenizers.
        relative: ‖B - A‖ / ‖A‖ for the whole model, as if all the tensors that both have were one.
    """

    _SHOWN = "equal", "tolerance", "settings"

    equal: bool
    tensors: tuple[TensorChange, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    tolerance: float | None
    settings: tuple[str, ...] = ()
    relative: float = 0.0

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        changed = [change for change in self.tensors if not change.equal]
        paragraphs = [
            *(_map(self.tensors) if changed else ()),
            _largest(changed),
            _listed("Of different shapes:", [_with_shapes(change) for change in changed if change.shapes]),
            _listed("Not finite:", [change.name for change in changed if math.isnan(change.relative)]),
            _listed("Only in A:", self.only_in_a),
            _listed("Only in B:", self.only_in_b),
            ["Other differences:", *(f"  {setting}" for setting in self.settings)] if self.settings else [],
            [f"The whole model has changed by {self.relative:.1e}, as |B - A| / |A|."] if changed else [],
            [_verdict(self)],
        ]
        return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _verdict(result: Difference) -> str:
    total = len(result.tensors)
    changed = sum(not change.equal for change in result.tensors)
    if result.equal and changed:
        return f"EQUAL within {result.tolerance:g}: {changed} of {total} tensors changed, by at most that."
    if result.equal:
        dtypes = " or ".join(sorted({change.dtype for change in result.tensors}))
        return f"EQUAL: all {total} tensors are the same in {dtypes}."
    verdict = f"DIFFERENT: {changed} of {total} tensors changed"
    if result.tolerance is not None:
        beyond = sum(not change.is_within(result.tolerance) for change in result.tensors)
        verdict += f", {beyond} by more than {result.tolerance:g}"
    if result.settings:
        verdict += f", {len(result.settings)} other {'difference' if len(result.settings) == 1 else 'differences'}"
    one_sided = len(result.only_in_a) + len(result.only_in_b)
    return f"{verdict}, and one side lacks {one_sided} more." if one_sided else f"{verdict}."


class _ShadeScale:
    """Chooses the heat map's shade for each change. The shades divide the range evenly on a logarithmic scale."""

    def __init__(self, changes: Sequence[TensorChange]) -> None:
        sizes = [change.relative for change in changes if _is_measured(change)] or [1.0]
        low = min(sizes)
        high = max(sizes)
        self._edges = [low * (high / low) ** (step / len(SHADES)) for step in range(len(SHADES) + 1)]

    def mark(self, change: TensorChange) -> str:
        if _is_measured(change):
            return SHADES[bisect_right(self._edges[1:-1], change.relative)]
        if math.isnan(change.relative):
            return NOT_FINITE
        return FROM_ZERO if change.relative else EQUAL

    def legend(self, used: set[str]) -> list[str]:
        shades = {shade: f"up to {edge:.1e}" for shade, edge in zip(SHADES, self._edges[1:])}
        return [
            "   ".join(f"{mark * CELL_WIDTH} {text}" for mark, text in meanings.items() if mark in used)
            for meanings in (shades, MEANINGS)
            if not used.isdisjoint(meanings)
        ]


def _is_measured(change: TensorChange) -> bool:
    return 0 < change.relative < math.inf


def _map(changes: Sequence[TensorChange]) -> list[list[str]]:
    """Draw the heat map of `diff` as text: a grid for the layers, a list of the other tensors, and a legend."""
    scale = _ShadeScale(changes)
    stacks: dict[str, dict[int, dict[str, str]]] = {}
    outside_layers = []
    for change in changes:
        cell = scale.mark(change) * CELL_WIDTH
        match = LAYER_NUMBER.match(change.name)
        if match:
            stack = match[1]
            layer = int(match[2])
            weight = change.name[match.end() :]
            stacks.setdefault(stack, {}).setdefault(layer, {})[weight] = cell
        else:
            outside_layers.append(_row("", [cell, change.name]))
    grids = [_grid(stack, layers) for stack, layers in stacks.items()]
    return [*grids, outside_layers, scale.legend(set(map(scale.mark, changes)))]


def _grid(stack: str, layers: Mapping[int, Mapping[str, str]]) -> list[str]:
    """Draw the heat map of one stack of layers, with the weights' names as headings above their columns."""
    weights = list(dict.fromkeys(weight for cells in layers.values() for weight in cells))
    lines = [f"{stack}N"]
    for column, weight in enumerate(weights):
        lines.append(_row("", [*["│".center(CELL_WIDTH)] * column, f"{'┌'.center(CELL_WIDTH)}{weight}"]))
    for layer, cells in layers.items():
        lines.append(_row(str(layer), (cells.get(weight, " " * CELL_WIDTH) for weight in weights)))
    return lines


def _row(label: str, cells: Iterable[str]) -> str:
    return " ".join([label.rjust(MARGIN), *cells]).rstrip()


def _largest(changed: Sequence[TensorChange]) -> list[str]:
    ranked = sorted(filter(_is_measured, changed), key=lambda change: change.relative, reverse=True)
    rows = [(f"  {change.relative:.1e}", change.name) for change in ranked[:MOST_LISTED]]
    return ["The largest changes, as |B - A| / |A|:", *columns(rows)] if rows else []


def _with_shapes(change: TensorChange) -> str:
    in_a, in_b = (f"{height} x {width}" for height, width in change.shapes or ())
    return f"{change.name}: {in_a} in A, {in_b} in B"


def _listed(title: str, names: Sequence[str]) -> list[str]:
    return [title, *(f"  {line}" for line in fold_layers(names))] if names else []
