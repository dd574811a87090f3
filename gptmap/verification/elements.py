"""Checking that every element of a variable equals the source's element that belongs there."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Collection, Iterator, Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptmap.formats.stored import ALL, LazyArray
from gptmap.graphs.placements import Placement
from gptmap.graphs.variables import Band, CodedVariable, ShardedVariable, band_spans
from gptmap.tensors.kernels import aligned_empty, all_finite, copy_checked, tolerating_non_finite
from gptmap.verification.reference import as_tensor

MERGE_SLACK = 2e-6  # relative plus absolute, before the cast: float32 sums depend on their order
CANCELLATION_SLACK = 1e-14  # what float64 leaves of a sum that should be zero
# Half a step, and what float16 adds in rounding the scale, the quotient and the decoded sum.
CODE_STEPS = 0.55
CODE_OF_VALUE = 2**-10
CODE_ABSOLUTE = 1e-6
LARGEST_CODE = 15


def copy_across(source: Tensor, out: Tensor) -> None:
    """Copy one matrix into another exactly. It is faster than torch when one of them is transposed."""
    with tolerating_non_finite():
        copy_checked(source.numpy(), out.numpy())


def same_bits(actual: Tensor, expected: Tensor) -> np.ndarray:
    """Compare two matrices bit for bit, after casting `expected` to the dtype of `actual`, and return a mask.

    0 and -0 count as different.
    """
    wanted = expected.to(actual.dtype).numpy()
    if not wanted.flags.c_contiguous and wanted.strides[0] < wanted.strides[1]:
        # Comparing across a transpose takes several times as long as transposing first.
        in_wanted_order = torch.from_numpy(aligned_empty(wanted.T.shape, wanted.dtype)).T
        copy_across(actual, in_wanted_order)
        actual = in_wanted_order
    bits = f"i{wanted.itemsize}"
    return np.asarray(actual.numpy().view(bits) == wanted.view(bits))


def near(actual: Tensor, expected: Tensor, is_merged: bool, is_computed: Tensor) -> np.ndarray:
    """Return a mask of the elements of `actual` that are close enough to `expected`.

    Weights that were merged with an adapter get a small tolerance. Other computed weights may differ in their last bit.
    """
    slack = MERGE_SLACK * (1 + expected.abs()) if is_merged else CANCELLATION_SLACK * is_computed
    low, high = ((expected + sign * slack).to(actual.dtype).numpy() for sign in (-1, 1))
    computed = is_computed.numpy()
    infinity = low.dtype.type(np.inf)
    with np.errstate(all="ignore"):
        low = np.where(computed, np.nextafter(low, -infinity), low)
        high = np.where(computed, np.nextafter(high, infinity), high)
        is_between = (low <= actual.numpy()) & (actual.numpy() <= high)
    return np.where(computed | is_merged, is_between, same_bits(actual, expected))


def within_step(decoded: Tensor, expected: Tensor, group: int) -> bool:
    """Whether decoded 4-bit weights are within about half a quantisation step of the source's values."""
    groups = expected.half().float().reshape(-1, group)
    low = groups.amin(dim=1)
    high = groups.amax(dim=1)
    allowed = CODE_STEPS * (high - low) / LARGEST_CODE + CODE_OF_VALUE * torch.maximum(-low, high) + CODE_ABSOLUTE
    errors = (decoded.float().reshape(-1, group) - groups).abs_().amax(dim=1)
    return bool((errors <= allowed).all())


class Tile(NamedTuple):
    """A block of a variable's rows and columns, together with the matching block of its source tensor."""

    source: str
    in_band: tuple[slice, slice]
    in_source: tuple[slice, slice]


@dataclass(frozen=True)
class Slack:
    """Says which weights `verify` compares with a tolerance, because an adapter or a fold has changed them."""

    merged: Collection[str] = ()  # source tensors that an adapter changed
    rewritten: Mapping[str, Tensor] = field(default_factory=dict)  # for a source tensor, its computed elements
    is_computed: bool = False  # the whole variable is


@dataclass(frozen=True)
class ElementCheck:
    """Compares one variable with the Hugging Face tensors that it was converted from.

    Where the two agree up to rounding, the source's values in memory are replaced with the rounded ones. transformers
    then runs on exactly the checkpoint's weights, so the outputs can be compared strictly.
    """

    place: Placement
    variable: ShardedVariable
    weights: Callable[[str], Tensor]
    feature_blocks: int
    dtype: str
    slack: Slack = Slack()
    copies: int = 1  # how often the variable repeats all its replicas

    def first_fault(self) -> str | None:
        for replica in range(self.variable.replicas):
            for band in self.variable.bands(replica):
                if not all_finite(band.values):
                    return f"{self.variable.name} holds NaN or infinity, in replica {replica}."
                tiles = list(self._tiles(replica, band))
                if isinstance(self.variable, CodedVariable):
                    fault = self._check_codes(self.variable, band, tiles)
                else:
                    fault = self._check_values(band, tiles)
                if fault:
                    return fault
        return None

    def _matrix(self, source: str) -> Tensor:
        return self.place.oriented(self.weights(source))

    def _tiles(self, replica: int, band: Band) -> Iterator[Tile]:
        """Yield the blocks of `band`, which is part of a shard, that come from source tensors and are not padding."""
        variable = self.variable
        i, j = divmod(replica % (variable.replicas // self.copies), 1 if variable.is_vector else self.feature_blocks)
        piece_start = 0
        for piece in self.place.pieces(i, j, variable, self._matrix(self.place.sources[0]).shape[1]):
            source_height, source_width = self._matrix(piece.source).shape
            first = max(piece_start, band.columns.start)
            last = min(piece_start + piece.width, piece_start + source_width - piece.left, band.columns.stop)
            top = piece.top + band.rows.start
            left = piece.left + first - piece_start
            height = min(len(band.values), source_height - top)
            width = last - first
            if height > 0 and width > 0:
                in_band = _rectangle(0, first - band.columns.start, height, width)
                yield Tile(piece.source, in_band, _rectangle(top, left, height, width))
            piece_start += piece.width

    def _check_values(self, band: Band, tiles: list[Tile]) -> str | None:
        held = as_tensor(band.values)
        for tile in tiles:
            values = held[tile.in_band]
            expected = self._matrix(tile.source)[tile.in_source]
            actual = values.to(getattr(torch, self.dtype))
            is_merged = tile.source in self.slack.merged
            is_computed = self._computed(tile)
            if is_merged or is_computed.any():
                agrees = near(actual, expected, is_merged, is_computed)
                taken = values
            else:
                taken = expected.to(actual.dtype)
                agrees = same_bits(actual, taken)
            if not agrees.all():
                return self._describe(tile, actual, expected, agrees)
            if taken is not expected:
                expected.copy_(taken)
        return None

    def _computed(self, tile: Tile) -> Tensor:
        if tile.source in self.slack.rewritten and not self.slack.is_computed:
            return self.place.oriented(self.slack.rewritten[tile.source])[tile.in_source]
        return torch.tensor(self.slack.is_computed)

    def _check_codes(self, variable: CodedVariable, band: Band, tiles: list[Tile]) -> str | None:
        decoded = torch.from_numpy(band.values)
        expected = decoded.to(torch.float32, copy=True)  # padding is its own standard
        for tile in tiles:
            copy_across(self._matrix(tile.source)[tile.in_source], expected[tile.in_band])
        grouped_last = (decoded.T, expected.T) if variable.groups_inputs else (decoded, expected)
        if not within_step(*grouped_last, variable.group):
            return f"{variable.name} is further from {' and '.join(self.place.sources)} than the quantisation step."
        for tile in tiles:
            copy_across(decoded[tile.in_band], self._matrix(tile.source)[tile.in_source])
        return None

    def _describe(self, tile: Tile, actual: Tensor, expected: Tensor, agrees: np.ndarray) -> str:
        row, column = np.argwhere(~agrees)[0].tolist()
        values = f"it holds {actual[row, column]:.8g} for {expected[row, column].to(actual.dtype):.8g}"
        row = row + tile.in_source[0].start
        column = column + tile.in_source[1].start
        if self.place.is_transposed:
            row, column = column, row
        where = f"element {max(row, column)}" if self.variable.is_vector else f"row {row}, column {column}"
        fault = f"{self.variable.name} differs from {tile.source}, first in {where}: {values}."
        if same_bits(actual, expected.half()).all():
            return f"{fault} It has been through float16: verify it in that dtype."
        return fault


def _rectangle(top: int, left: int, height: int, width: int) -> tuple[slice, slice]:
    return slice(top, top + height), slice(left, left + width)


def constant_fault(stored: LazyArray, formula: np.ndarray) -> str | None:
    actual = as_tensor(stored.block(ALL, ALL)).flatten()
    expected = as_tensor(formula)
    agrees = same_bits(actual[None], expected.reshape(1, -1))
    if agrees.all():
        return None
    if not actual.is_floating_point():
        return f"The offsets in {stored.name} are {actual.tolist()}, not {expected.tolist()}."
    first = int(agrees.argmin())
    values = f"{actual[first]:.8g} for {expected.flatten()[first]:.8g}"
    return f"{stored.name} differs from its formula, first in element {first}: it holds {values}."


def blocks_of(stored: LazyArray) -> Iterator[np.ndarray]:
    for rows in band_spans(*stored.flat_shape):
        yield stored.block(rows, ALL)


def finite_fault(stored: LazyArray) -> str | None:
    if all(all_finite(block) for block in blocks_of(stored)):
        return None
    return f"{stored.name} holds NaN or infinity."
