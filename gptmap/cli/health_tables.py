"""What `inspect --values` found, as text."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Callable, Iterable, Sequence

from gptmap.cli.printing import columns, inspection
from gptmap.errors import printable
from gptmap.report import fold_layers, in_first_layer

if TYPE_CHECKING:
    from gptmap import Inspection
    from gptmap.workflows.health import VariableHealth

TITLES = {"weight": "weights", "first moment": "first moments", "second moment": "second moments"}
HEADINGS = ("NaN", "inf", "largest", "headroom", "negative", "dead", "drift")
LEGEND = {
    "headroom": "how many times the largest magnitude fits into float16",
    "dead": "second moments that are still zero, so their weights never had a gradient",
    "drift": "how far the padding has moved, at most, from what a conversion writes",
}
AFFIXES = re.compile(r"^(fwd|optim)\.|\.(first|second)_order$")  # which a table's title makes plain
FOLD_ABOVE, MOST_FAULTS = 40, 20


def inspection_with_values(result: Inspection) -> str:
    tables = [_table(title, [v for v in result.values or () if v.kind == kind]) for kind, title in TITLES.items()]
    headings = {word for table in tables if table for word in table[0].split()}
    legend = [f"{heading}: {meaning}" for heading, meaning in LEGEND.items() if heading in headings]
    paragraphs = [[inspection(result)], *tables, legend, _verdict(result.faults)]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _verdict(faults: Sequence[str]) -> list[str]:
    if not faults:
        return ["HEALTHY: every value is finite, and the optimizer's state, if there is any, is sound."]
    lines = [f"fault: {fault}" for fault in faults[:MOST_FAULTS]]
    if len(faults) > MOST_FAULTS:
        lines.append(f"and {len(faults) - MOST_FAULTS} more, which --json lists")
    return [*lines, "FAULTY"]


def _table(title: str, variables: Sequence[VariableHealth]) -> list[str]:
    """In a long table, all layers' copies of a variable share one row."""
    if not variables:
        return []
    groups: dict[str, list[VariableHealth]] = {}
    for variable in variables:
        key = in_first_layer(variable.name) if len(variables) > FOLD_ABOVE else variable.name
        groups.setdefault(key, []).append(variable)
    rows = [(title, *HEADINGS), *map(_row, groups.values())]
    filled_columns = [column for column in zip(*rows) if any(column[1:])]
    return columns(list(zip(*filled_columns)))


def _row(group: Sequence[VariableHealth]) -> tuple[str, ...]:
    """Counts are added up, and of the other figures the worst is shown."""
    return (
        fold_layers(AFFIXES.sub("", variable.name) for variable in group)[0],
        _cell("{:,}", sum, (variable.nans for variable in group)),
        _cell("{:,}", sum, (variable.infinities for variable in group)),
        _cell("{:.3g}", max, (variable.largest for variable in group)),
        _cell("{:,.7g}x", _least_rounded, (variable.headroom for variable in group)),
        _cell("{:,}", sum, (variable.negative for variable in group)),
        _cell("{:,}", sum, (variable.dead for variable in group)),
        _cell("{:.2g}", max, (variable.padding_drift for variable in group)),
    )


def _least_rounded(figures: list[float]) -> float:
    return float(f"{min(figures):.3g}")


def _cell(form: str, combine: Callable[[list[float]], float], figures: Iterable[float | None]) -> str:
    known = [figure for figure in figures if figure is not None]
    return form.format(combine(known)) if known else ""
