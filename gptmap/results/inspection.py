"""What `inspect` returns."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterable, Sequence

from gptmap.errors import printable
from gptmap.layer_names import fold_layers, in_first_layer
from gptmap.results.result import Result
from gptmap.results.text import columns, size

KINDS = {"popxl": "PopXL checkpoint", "huggingface": "Hugging Face model"}
TITLES = {"weight": "weights", "first moment": "first moments", "second moment": "second moments"}
HEALTH_HEADINGS = ("NaN", "inf", "largest", "headroom", "negative", "dead", "drift")
LEGEND = {
    "headroom": "how many times the largest magnitude fits into float16",
    "dead": "second moments that are still zero, so their weights never had a gradient",
    "drift": "how far the padding has moved, at most, from what a conversion writes",
}
AFFIXES = re.compile(r"^(fwd|optim)\.|\.(first|second)_order$")  # which a table's title makes plain
FOLD_ABOVE = 40
MOST_FAULTS = 20


@dataclass(frozen=True)
class VariableHealth:
    """The statistics of one variable's values. An attribute that does not apply to it is None.

    Attributes:
        name: As the checkpoint or the model's file has it.
        kind: "weight", "first moment", "second moment" or "step".
        nans: How many values are NaN.
        infinities: How many are infinite.
        largest: The largest finite magnitude.
        headroom: float16's largest value, divided by `largest`. None if it is zero.
        negative: How many values of a second moment or a step count are below zero, which Adam never makes.
        dead: How many values of a second moment are zero after training, because they never had a gradient.
        padding_drift: The largest difference between the padding and the values that a conversion gives it.
    """

    name: str
    kind: str
    nans: int
    infinities: int
    largest: float
    headroom: float | None
    negative: int | None = None
    dead: int | None = None
    padding_drift: float | None = None

    @property
    def is_faulty(self) -> bool:
        """Whether the variable has a NaN, an infinity, or a negative second moment or step count."""
        return bool(self.nans or self.infinities or self.negative)


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    """The result of `inspect`. An attribute is None if it does not apply, or is not recorded.

    Attributes:
        kind: "popxl" or "huggingface".
        architecture: The family's model_type.
        layout: The checkpoint's layout, or the one that a Hugging Face model gets by default.
        dtype: The weights' dtype. None for torch files on the Hub that were not fetched.
        layers: The number of layers. For T5, the encoder and the decoder each have this many.
        hidden_size: The width of the residual stream.
        heads: The number of attention heads.
        vocab_size: The number of tokens, without padding.
        parameters: The number of weights, without padding.
        bytes: The size of all arrays, if their dtypes are known.
        has_optimizer: Whether optimizer state is there too.
        tp: The tensor-parallel degree.
        tp2: The second degree.
        steps: The number of training steps that have been made.
        quantize_group: The size of the 4-bit groups.
        quantize_dim: The dimension along which those groups run.
        bytes_per_ipu: For a Hugging Face model, the float16 bytes that each IPU would hold, at each degree that fits.
        attention_tp: How many ways attention is split.
        dp: The data-parallel degree.
        graph: Which two-dimensional graph the checkpoint is for.
        sequence_length: The session's sequence length, if variables depend on it.
        values: The health of each variable, if the values were read.
        faults: A sentence for each reason why other commands would refuse the checkpoint, such as a NaN, a negative
            second moment, or files from two different saves.
        step: The number in its folder's name, if it is part of a `Series`.
        path: Its folder, if it is part of a `Series`.
    """

    _SHOWN = "kind", "architecture", "layout", "tp", "dtype", "layers"

    kind: str
    architecture: str
    layout: str
    dtype: str | None
    layers: int
    hidden_size: int
    heads: int | None
    vocab_size: int | None
    parameters: int | None
    bytes: int | None
    has_optimizer: bool
    tp: int | None = None
    tp2: int | None = None
    steps: int | None = None
    quantize_group: int | None = None
    quantize_dim: int | None = None
    bytes_per_ipu: dict[int, int] = field(default_factory=dict)
    attention_tp: int | None = None
    dp: int | None = None
    graph: str | None = None
    sequence_length: int | None = None
    values: tuple[VariableHealth, ...] | None = None
    faults: tuple[str, ...] = ()
    step: int | None = None
    path: Path | None = None

    def __str__(self) -> str:
        return _description(self) if self.values is None else _description_with_values(self)


def _description(result: Inspection) -> str:
    is_popxl = result.kind == "popxl"
    rows = {
        "kind": KINDS[result.kind],
        "architecture": result.architecture,
        "layout" if is_popxl else "default layout": result.layout,
        "degree": f"{result.tp} x {result.tp2}" if result.tp2 else result.tp,
        "attention degree": result.attention_tp,
        "data parallelism": result.dp,
        "graph": result.graph,
        "sequence length": result.sequence_length,
        "dtype": result.dtype or "not read",
        "4-bit groups": result.quantize_group and f"{result.quantize_group} along dim {result.quantize_dim}",
        "layers": result.layers,
        "hidden size": result.hidden_size,
        "heads": result.heads or "not recorded",
        "vocabulary": result.vocab_size or "not recorded",
        "parameters": result.parameters and f"{result.parameters:,}",
        "size": result.bytes and size(result.bytes),
        "steps": result.steps,
        "optimizer state": "yes" if result.has_optimizer else "no",
    }
    lines = columns([row for row in rows.items() if row[1] is not None])
    if result.bytes_per_ipu:
        degrees = [(degree, size(count)) for degree, count in result.bytes_per_ipu.items()]
        lines += ["", *columns([("degree", "float16 weights per IPU"), *degrees])]
    return printable("\n".join(lines))


def _description_with_values(result: Inspection) -> str:
    tables = [
        _health_table(title, [v for v in result.values or () if v.kind == kind]) for kind, title in TITLES.items()
    ]
    headings = {word for table in tables if table for word in table[0].split()}
    legend = [f"{heading}: {meaning}" for heading, meaning in LEGEND.items() if heading in headings]
    paragraphs = [[_description(result)], *tables, legend, _health_verdict(result.faults)]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _health_verdict(faults: Sequence[str]) -> list[str]:
    if not faults:
        return ["HEALTHY: every value is finite, and the optimizer's state, if there is any, is sound."]
    lines = [f"fault: {fault}" for fault in faults[:MOST_FAULTS]]
    if len(faults) > MOST_FAULTS:
        lines.append(f"and {len(faults) - MOST_FAULTS} more, which --json lists")
    return [*lines, "FAULTY"]


def _health_table(title: str, variables: Sequence[VariableHealth]) -> list[str]:
    """Format the statistics of some variables as a table. A long table merges the rows of all layers."""
    if not variables:
        return []
    groups: dict[str, list[VariableHealth]] = {}
    for variable in variables:
        key = in_first_layer(variable.name) if len(variables) > FOLD_ABOVE else variable.name
        groups.setdefault(key, []).append(variable)
    rows = [(title, *HEALTH_HEADINGS), *map(_health_row, groups.values())]
    filled_columns = [column for column in zip(*rows) if any(column[1:])]
    return columns(list(zip(*filled_columns)))


def _health_row(group: Sequence[VariableHealth]) -> tuple[str, ...]:
    """Format one table row for several variables.

    Counts such as NaNs are added up, and other columns show the worst.
    """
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
