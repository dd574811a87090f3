"""What `verify` returns."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Verification:
    """Figures are None where the layout has no head to measure them with."""

    passed: bool
    description: str
    tokens: int
    token_source: str
    tolerance: float
    layer_errors: tuple[float, ...]  # the worst token's relative error in what the layer adds to its input
    first_divergent_layer: int | None
    failures: tuple[str, ...]
    notes: tuple[str, ...]
    logit_error: float | None = None  # the largest difference from the source, rounding included
    top1_agreement: float | None = None
    source_loss: float | None = None
    checkpoint_loss: float | None = None
    padded_loss: float | None = None  # as the pretraining graph computes it
    rounding_logit_error: float | None = None  # what casting and quantising alone do to transformers' own model
    rounding_loss: float | None = None


@dataclass
class Findings:
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
