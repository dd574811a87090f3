"""What `inspect` and `run` return for a folder of checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

from gptmap.errors import printable
from gptmap.results.result import Result
from gptmap.results.text import columns, labelled

SHORTEST_BAR = 4
LONGEST_BAR = 32


@dataclass(frozen=True)
class FailedCheckpoint:
    """A checkpoint of a training run that could not be examined, with the reason.

    Attributes:
        step: The number in its folder's name.
        path: Its folder.
        error: Why there is no result.
        not_finite: Whether its weights or its outputs are NaN or infinite. Otherwise it could not be read.
    """

    step: int
    path: Path
    error: str
    not_finite: bool


@dataclass(frozen=True, repr=False)
class Series(Result):
    """The results of `inspect` or `run` for every checkpoint of a training run.

    Attributes:
        path: The run's folder.
        checkpoints: An `Inspection` or a `Run` for each checkpoint, in the order of their steps, with its `step` and
            its `path`. Where there is no result, the entry is a `FailedCheckpoint`.
        best_step: The step with the lowest loss, among those that have a loss and do not overflow.
    """

    _SHOWN = "path", "best_step"

    path: Path
    checkpoints: tuple[Any, ...]
    best_step: int | None = None

    def __str__(self) -> str:
        """Format a row for each checkpoint, followed by the problems of any that failed."""
        losses = [entry.loss for entry in self.checkpoints if getattr(entry, "loss", None) is not None]
        rows = [("step", "checkpoint", *(("loss", "", "") if losses else ("health",)))]
        problems = []
        for entry in self.checkpoints:
            name = entry.path.name
            if hasattr(entry, "error"):
                cells = ["not finite" if entry.not_finite else "unreadable"]
                problems.append(labelled(name, entry.error))
            elif hasattr(entry, "faults"):
                cells = ["FAULTY" if entry.faults else "whole" if entry.values is None else "healthy"]
                problems += [labelled(name, fault) for fault in entry.faults[:1]]
            else:
                verdict = "overflows" if entry.overflow else "best" if entry.step == self.best_step else ""
                cells = (
                    ["no loss", "", verdict]
                    if entry.loss is None
                    else [f"{entry.loss:.4f}", _bar(entry.loss, losses), verdict]
                )
                problems += [labelled(name, entry.overflow)] if entry.overflow else []
            rows.append((str(entry.step), name, *cells, "", "")[: len(rows[0])])
        if any(row[2] == "whole" for row in rows):
            problems.append("whole: the names and shapes fit. Add --values to read the weights too.")
        return printable("\n\n".join("\n".join(lines) for lines in (columns(rows), problems) if lines))


def _bar(loss: float, losses: Sequence[float]) -> str:
    """Draw one checkpoint's bar in the chart of losses.

    The lowest loss gets the shortest bar, and the highest the longest.
    """
    spread = max(losses) - min(losses)
    share = (loss - min(losses)) / spread if spread else 0
    return "█" * round(SHORTEST_BAR + share * (LONGEST_BAR - SHORTEST_BAR))
