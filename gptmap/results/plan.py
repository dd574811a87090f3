"""What `plan` returns."""

from __future__ import annotations

from dataclasses import dataclass

from gptmap.errors import printable
from gptmap.results.result import Result
from gptmap.results.text import columns, size

PLAN_HEADINGS = ("degree", "padded vocabulary", "vocab_size to set", "weights per IPU", "optimizer state per IPU")
WHERE_TO_PASTE = "Add this preset under the file's existing `release` key. Do not add a second `release`."
WHAT_TO_ADD = "Add training.steps and checkpoint.save. Without them, a script makes one step and saves nothing."
NO_PROMISE = "These are sizes only: whether they fit an IPU's memory is known only to the compiler."


@dataclass(frozen=True)
class Degree:
    """The sizes of a model at one tensor-parallel degree.

    Attributes:
        tp: The tensor-parallel degree.
        tp2: The second degree, which is 1 outside the two-dimensional layouts.
        attention_tp: How many ways attention is split. It is less than `tp` where `tp` does not divide the heads.
        padded_vocab: The rows of the word embedding, padding included.
        padding_rows: How many of those are padding.
        vocab_size: The `vocab_size` that the application must be given.
        weight_bytes_per_ipu: The weights that each IPU holds.
        optimizer_bytes_per_ipu: Adam's state for them. None if the application does not train.
    """

    tp: int
    tp2: int
    attention_tp: int
    padded_vocab: int
    padding_rows: int
    vocab_size: int
    weight_bytes_per_ipu: int
    optimizer_bytes_per_ipu: int | None


@dataclass(frozen=True, repr=False)
class Plan(Result):
    """The result of `plan`: a model's sizes at each degree.

    Only the compiler knows whether they fit an IPU's memory.

    Attributes:
        architecture: The config's model_type.
        layout: The layout that the sizes are for.
        dtype: The dtype that they are for.
        degrees: Each degree that the model can be split for, or only the one that was asked for.
        obstacles: The model's settings that the stock graph does not support, or supports only after a change.
        yaml: An entry for the application's YAML file, if one was asked for.
        may_overflow: Whether a conversion will first check that the activations fit float16, and so may refuse.
    """

    _SHOWN = "architecture", "layout", "dtype"

    architecture: str
    layout: str
    dtype: str
    degrees: tuple[Degree, ...]
    obstacles: tuple[str, ...]
    yaml: str | None = None
    may_overflow: bool = False

    def __str__(self) -> str:
        obstacles = [line for obstacle in self.obstacles for line in obstacle.splitlines()]
        if self.yaml is not None:
            advice = [WHERE_TO_PASTE, WHAT_TO_ADD] if "\n    training:" in self.yaml else [WHERE_TO_PASTE]
            comments = [f"# {line}" for line in (*advice, *obstacles)]
            return printable("\n".join([*comments, self.yaml.rstrip()]))
        if obstacles:
            verdict = ["The stock graph does not compute this model as it is:", *(f"  {line}" for line in obstacles)]
        else:
            verdict = ["The stock graph computes this model."]
        if self.may_overflow:
            verdict.append("Its activations may overflow float16. A conversion will check that.")
        table = columns([PLAN_HEADINGS, *map(_degree_row, self.degrees)])
        return printable("\n".join([f"{self.layout}, {self.dtype}", "", *table, "", *verdict, NO_PROMISE]))


def _degree_row(degree: Degree) -> tuple[str, ...]:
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
