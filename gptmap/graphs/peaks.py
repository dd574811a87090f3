"""The largest magnitudes that a forward pass meets."""

from __future__ import annotations

from torch import Tensor


class Peaks:
    """The largest magnitude at each place, since the last `take`."""

    def __init__(self) -> None:
        self._largest: dict[str, float] = {}

    def see(self, place: str, values: Tensor) -> Tensor:
        """Record the values, and return them. NaN has no magnitude, and is left to the other checks."""
        magnitude = float(values.abs().max())
        if magnitude >= self._largest.get(place, 0.0):
            self._largest[place] = magnitude
        return values

    def take(self) -> dict[str, float]:
        largest, self._largest = self._largest, {}
        return largest
