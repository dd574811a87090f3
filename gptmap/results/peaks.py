"""The largest activations of a forward pass, which `run` and `verify` compare with float16's limit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence


@dataclass(frozen=True)
class Float16Peak:
    """The largest magnitude of one kind of activation in one layer.

    Attributes:
        place: What the graph computes there, such as "residual" or "query-key product".
        layer: The layer's number, or None outside the layers.
        value: The magnitude. Float16 overflows above 65504.
    """

    place: str
    layer: int | None
    value: float


def describe_largest(peaks: Sequence[Float16Peak]) -> str:
    peak = max(peaks, key=lambda peak: peak.value)
    return f"{peak.value:{',.0f' if peak.value >= 100 else '.3g'}} ({peak.place})"
