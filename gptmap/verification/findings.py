"""The failures, notes and figures that the checks of `verify` collect as they run."""

from __future__ import annotations

from dataclasses import dataclass, field

from gptmap.results.peaks import Float16Peak


@dataclass
class Findings:
    """The failures, notes and figures that `verify` has collected so far."""

    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    layer_errors: list[float] = field(default_factory=list)
    first_divergent_layer: int | None = None
    peaks: list[Float16Peak] = field(default_factory=list)
