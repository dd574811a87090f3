"""Where to cut a matrix into bands, so that its source is read in few and long runs."""

from __future__ import annotations

from bisect import bisect_right

from gptmap.tensors.matrix import Matrix

CACHED_BAND_BYTES = 2**22
LONG_ROW_BYTES = 2**12


def band_rows(matrix: Matrix, row_bytes: int, memory_bytes: int) -> list[range]:
    """The rows of each band, from top to bottom.

    Long rows that lie as their source's do go in bands that stay in the cache. Otherwise a band is as tall as the
    memory allows: a transposed band's height is the length of each read, and narrow shards share their reads.
    """
    if matrix.lies_along(0) and row_bytes >= LONG_ROW_BYTES:
        memory_bytes = min(memory_bytes, CACHED_BAND_BYTES)
    tallest, height = max(1, memory_bytes // max(1, row_bytes)), matrix.shape[0]
    ends, bands, top = [*matrix.seams(0), height], [], 0
    while top < height:
        fitting = bisect_right(ends, top + tallest)
        if fitting and ends[fitting - 1] > top:  # whole parts
            bottom = ends[fitting - 1]
        else:  # an even share of the rest of a part
            rest = ends[fitting] - top
            bottom = top + _divide_up(rest, _divide_up(rest, tallest))
        bands.append(range(top, bottom))
        top = bottom
    return bands


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
