"""What a conversion returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gptmap.running.job import Share


@dataclass(frozen=True)
class PlanRow:
    source: str
    target: str
    shape: tuple[int, ...]
    dtype: str
    split: str


@dataclass(frozen=True)
class Conversion:
    path: Path
    description: str
    plan: tuple[PlanRow, ...]
    bytes: int
    shares: tuple[Share, ...]  # what each process wrote in this run; empty for a dry run
    dry_run: bool
