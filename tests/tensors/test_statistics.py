"""The reductions agree with numpy's on whole arrays."""

import math
from pathlib import Path

import numpy as np
import pytest

from gptmap import GptmapError
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, FileArray, MemoryArray
from gptmap.tensors import statistics
from gptmap.tensors.matrix import ConstantMatrix, from_array
from gptmap.tensors.statistics import compare, summarise


def row(*values):
    return from_array("x", np.float32([values]))


@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_norms_in_every_orientation(monkeypatch, flips, dtype):
    sizes = {"TILE_ELEMENTS": 300, "ALIGNED_BLOCK_BYTES": 4000, "CROSSED_BLOCK_BYTES": 4000, "CROSSED_BLOCK_WIDTH": 40}
    for name, size in {**sizes, "DOT_ELEMENTS": 64}.items():
        monkeypatch.setattr(statistics, name, size)
    arrays = np.random.RandomState(0).standard_normal((2, 70, 90)).astype(np.float32)
    arrays[1, 30:] = arrays[0, 30:]
    matrices = [from_array("x", x.T.copy()).T if flip else from_array("x", x) for x, flip in zip(arrays, flips)]
    first, second = arrays.astype(dtype).astype(np.float64)
    expected = (first**2).sum(), ((first - second) ** 2).sum()
    precision = 1e-6 if dtype == "float16" else 1e-12  # halves are summed in float32
    assert compare(*matrices, dtype) == (*(pytest.approx(norm, rel=precision) for norm in expected), False)


@pytest.mark.parametrize(("dtype", "half_step"), [("float16", 2**-11), ("bfloat16", 2**-8), ("float32", 2**-24)])
def test_both_sides_are_cast_first(engine, dtype, half_step):
    assert compare(row(1 + half_step), row(1), dtype) == (1, 0, True)
    assert compare(row(1), row(1 + half_step * 1.01), dtype) == (1, (2 * half_step) ** 2, False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_zeros_and_values_that_are_not_finite(engine, dtype):
    assert compare(row(0.0, 2), row(-0.0, 2), dtype) == (4, 0, True)
    assert compare(row(1, 2), row(np.inf, 2), dtype) == (5, np.inf, False)
    with_nan = compare(row(1, 2), row(np.nan, 2), dtype)
    assert math.isnan(with_nan.squared_norm_of_difference)
    assert not with_nan.equal
    both = compare(row(np.nan, 0.0), row(np.nan, -0.0), dtype)
    assert math.isnan(both.squared_norm_of_first)
    assert both.equal
    assert not compare(row(np.nan, 1), row(np.nan, 2), dtype).equal


def test_the_extremes_of_float16_neither_vanish_nor_overflow(engine):
    assert compare(row(2.0**-24), row(0), "float16") == (2.0**-48, 2.0**-48, False)
    largest = compare(ConstantMatrix((512, 256), 65504), ConstantMatrix((512, 256), -65504), "float16")
    assert largest.squared_norm_of_difference == pytest.approx(2**17 * 131008.0**2, rel=1e-5)


def test_overflow_shows_and_is_refused_again_afterwards():
    assert compare(row(1e6), row(1), "float16") == (np.inf, np.inf, False)
    assert compare(row(2.0**100), row(2.0**100), "float32") == (2.0**200, 0, True)
    with pytest.raises(GptmapError, match=r'beyond the range of float16\.\nUse dtype="float32"'):
        row(1e6).read("float16")


def test_shapes_must_agree():
    with pytest.raises(ValueError, match="shapes"):
        compare(ConstantMatrix((1, 2)), ConstantMatrix((2, 1)), "float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_summaries_of_a_file(monkeypatch, dtype):
    monkeypatch.setattr("gptmap.formats.stored.TILE_BYTES", 1)
    values = np.float32([[0, -0.0, 3, -0.5], [np.nan, -np.nan, -np.inf, 5], [1, -7, 2, 0], [9, np.inf, 9, 9]])
    data = values.view(np.uint16)[:, 1::2] if dtype == "bfloat16" else values.astype(dtype)
    Path("raw").write_bytes(data.tobytes())
    array = FileArray(ArraySpec("x", (2, 2, 4), dtype), SourceFile(Path("raw")))
    assert summarise(array, slice(0, 1)) == (0, 0, 3, 1, 2)
    assert summarise(array, slice(1, 3)) == (2, 1, 7, 2, 1)
    assert summarise(array, slice(None)) == (2, 2, 9, 3, 3)
    assert summarise(array, slice(2, 2)) == (0, 0, 0, 0, 0)


def test_summaries_of_integers_and_scalars():
    assert summarise(MemoryArray("x", np.int32([0, -9, 4]))) == (0, 0, 9, 1, 1)
    assert summarise(MemoryArray("x", np.array(np.float32(100)))) == (0, 0, 100, 0, 0)
