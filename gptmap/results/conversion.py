"""What a function that writes a folder returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gptmap.errors import printable
from gptmap.layer_names import fold_layers
from gptmap.results.result import Result
from gptmap.results.text import size


@dataclass(frozen=True)
class Share:
    """How many variables and bytes one MPI process of a conversion wrote."""

    variables: int
    bytes: int


@dataclass(frozen=True)
class PlanRow:
    """One array that a conversion writes, with the name of its source tensor and how that tensor is sharded."""

    source: str
    target: str
    shape: tuple[int, ...]
    dtype: str
    split: str


@dataclass(frozen=True, repr=False)
class Conversion(Result):
    """The result of a conversion: the folder that was written or, in a dry run, would have been.

    Attributes:
        path: The folder, with symbolic links resolved.
        description: Its layout, degrees and dtype, or its transformers class.
        plan: A row for each array in it.
        bytes: The size of those arrays.
        shares: What each process wrote. That leaves out whatever an interrupted run had written before.
        dry_run: Whether this was a dry run, which writes nothing.
        scripts: The scripts of Graphcore's application that take this checkpoint. None for a Hugging Face model.
    """

    _SHOWN = "description", "bytes", "path"

    path: Path
    description: str
    plan: tuple[PlanRow, ...]
    bytes: int
    shares: tuple[Share, ...]
    dry_run: bool
    scripts: tuple[str, ...] | None = None

    def __str__(self) -> str:
        summary = f"{self.path}\n  {self.description}: {len(self.plan)} tensors, {size(self.bytes)}"
        if self.scripts:
            summary += f"\n  for Graphcore's {' or '.join(self.scripts)}"
        elif self.scripts is not None:
            summary += "\n  None of Graphcore's scripts loads this form. Fill a session from it with gptmap.load_into."
        if self.dry_run:
            rows = (f"{row.source}\n  -> {row.target}\n     {row.dtype} {row.shape}, {row.split}" for row in self.plan)
            return printable("\n".join([*fold_layers(rows), "", f"Would write {summary}"]))
        lines = [f"Wrote {summary}"]
        finished_before = len(self.plan) - sum(share.variables for share in self.shares)
        if finished_before > 0:
            lines.append(f"  resumed: {finished_before} tensors were finished already")
        if len(self.shares) > 1:
            for rank, share in enumerate(self.shares):
                lines.append(f"  rank {rank}: {share.variables} tensors, {size(share.bytes)}")
        return printable("\n".join(lines))
