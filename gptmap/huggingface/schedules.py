"""A Trainer's learning-rate schedule. The arithmetic is in transformers' order, so the rates have the same bits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from gptmap.formats.pickled_attributes import Instance, read_attributes

ARGUMENTS = "training_args.bin"
KINDS = ("linear", "cosine", "constant", "constant_with_warmup")


@dataclass(frozen=True)
class Schedule:
    kind: str
    warm_up: int
    total: int

    def share_at(self, step: int) -> float:
        """Of the full rate."""
        if step < self.warm_up and self.kind != "constant":
            return step / self.warm_up
        decay_steps = max(1, self.total - self.warm_up)
        if self.kind == "linear":
            return max(0.0, (self.total - step) / decay_steps)
        if self.kind == "cosine":
            progress = (step - self.warm_up) / decay_steps
            return 0.5 * (1.0 + math.cos(math.pi * progress))
        return 1.0


def read_schedule(folder: Path, total: object) -> Schedule | None:
    """The one that the run's arguments name, over `total` steps. None if it is none of the usual ones."""
    arguments = read_attributes(folder / ARGUMENTS)
    kind = _name_of(arguments.get("lr_scheduler_type"))
    if kind not in KINDS or arguments.get("lr_scheduler_kwargs") or not isinstance(total, int):
        return None
    return Schedule(kind, _warm_up(arguments, total), total)


def _name_of(kind: object) -> str:
    """A member of an enumeration is pickled by its value or, on some Pythons, by its name."""
    if isinstance(kind, Instance) and kind.arguments:
        kind = kind.arguments[-1]
    return kind.lower() if isinstance(kind, str) else ""


def _warm_up(arguments: Mapping[object, object], total: int) -> int:
    """transformers 5 takes a share of the run as `warmup_steps`, where 4 had `warmup_ratio`."""
    length = arguments.get("warmup_steps") or arguments.get("warmup_ratio")
    if not isinstance(length, (int, float)):
        return 0
    is_share = length < 1 or not arguments.get("warmup_steps")
    return math.ceil(total * length) if is_share else int(length)
