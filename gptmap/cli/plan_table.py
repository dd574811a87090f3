"""A `plan` as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gptmap.cli.printing import columns, size
from gptmap.errors import printable

if TYPE_CHECKING:
    from gptmap.workflows.degree_plans import Degree, Plan

HEADINGS = ("degree", "padded vocabulary", "vocab_size to set", "weights per IPU", "optimizer state per IPU")
WHERE_TO_PASTE = "Paste the entry under the `release` that the application's file has: a second one would hide it."
NO_PROMISE = "These are sizes only: whether they fit an IPU's memory is known only to the compiler."


def plan(result: Plan) -> str:
    obstacles = [line for obstacle in result.obstacles for line in obstacle.splitlines()]
    if result.yaml is not None:
        comments = [f"# {line}" for line in (WHERE_TO_PASTE, *obstacles)]
        return printable("\n".join([*comments, result.yaml.rstrip()]))
    if obstacles:
        verdict = ["The stock graph does not compute this model as it is:", *(f"  {line}" for line in obstacles)]
    else:
        verdict = ["The stock graph computes this model."]
    table = columns([HEADINGS, *map(_row, result.degrees)])
    return printable("\n".join([f"{result.layout}, {result.dtype}", "", *table, "", *verdict, NO_PROMISE]))


def _row(degree: Degree) -> tuple[str, ...]:
    optimizer_bytes = degree.optimizer_bytes_per_ipu
    return (
        _flags(degree),
        f"{degree.padded_vocab} (+{degree.padding_rows})",
        str(degree.vocab_size),
        size(degree.weight_bytes_per_ipu),
        "it does not train" if optimizer_bytes is None else size(optimizer_bytes),
    )


def _flags(degree: Degree) -> str:
    flags = [f"--tp {degree.tp}"]
    if degree.tp2 > 1:
        flags.append(f"--tp2 {degree.tp2}")
    if degree.attention_tp != degree.tp:
        flags.append(f"--attention-tp {degree.attention_tp}")
    return " ".join(flags)
