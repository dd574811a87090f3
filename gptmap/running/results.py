"""What a conversion returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PlanRow:
    """One array of the output: the source's name for it, its own, and how it is split."""

    source: str
    target: str
    shape: tuple[int, ...]
    dtype: str
    split: str


@dataclass(frozen=True)
class Share:
    """What one process wrote in this run."""

    variables: int
    bytes: int


@dataclass(frozen=True)
class Conversion:
    """A folder that was written or, in a dry run, would be.

    Attributes:
        path: The folder, with symbolic links resolved.
        description: Its form, in a few words.
        plan: A row for each array in it.
        bytes: The size of those arrays.
        shares: What each process wrote in this run: less than the plan if it resumed, and nothing in a dry run.
        dry_run: Whether writing was left out.
    """

    path: Path
    description: str
    plan: tuple[PlanRow, ...]
    bytes: int
    shares: tuple[Share, ...]
    dry_run: bool
