"""The compiled kernel and numpy give the same bytes, and refuse the same values."""

import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from gptmap import GptmapError
from gptmap.compiled import build, library
from gptmap.formats.stored import MemoryArray, array_dtype
from gptmap.tensors import four_bit, kernels
from gptmap.tensors.kernels import add_product

DTYPES = ("float16", "bfloat16", "float32")
EVERY_PATTERN = np.arange(2**16, dtype=np.uint32).astype(np.uint16)
BFLOAT16_VALUES = (EVERY_PATTERN.astype(np.uint32) << 16).view(np.float32)


def widened(values):
    if values.dtype == array_dtype("bfloat16"):
        return BFLOAT16_VALUES[values.view(np.uint16)]
    return values.astype(np.float32)


def expected_cast(values, dtype):
    """For finite results. bfloat16 is found by searching for the nearest, not by the kernels' arithmetic on bits."""
    values = widened(values)
    if dtype != "bfloat16":
        return values.astype(dtype)
    table = BFLOAT16_VALUES[:0x7F81].astype(np.float64)
    sizes = np.abs(values).astype(np.float64)
    below = np.searchsorted(table, sizes, side="right") - 1
    down = sizes - table[below]
    up = table[below + 1] - sizes
    nearest = below + ((up < down) | ((up == down) & (below % 2 == 1)))
    return (nearest + 0x8000 * np.signbit(values)).astype(np.uint16).view(array_dtype(dtype))


def finite_values(dtype):
    values = EVERY_PATTERN.view(array_dtype(dtype))
    return values[np.isfinite(widened(values))]


def copied(source, dtype, transposed=False):
    shape = source.shape[::-1] if transposed else source.shape
    out = kernels.aligned_empty(shape, array_dtype(dtype))
    out = out.T if transposed else out
    return kernels.copy_checked(source, out), out


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_every_value_every_tie_and_their_neighbours(engine, narrow):
    exact = finite_values(narrow)
    assert kernels.cast(exact, "float32").tobytes() == widened(exact).tobytes()
    assert kernels.cast(exact, narrow).tobytes() == exact.tobytes()
    ordered = np.sort(widened(exact)).astype(np.float64)
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(side)) for side in (np.inf, -np.inf)]
    values = np.concatenate([widened(exact), ties, *beside, np.float32([1e-45, -1e-45, 1e-30])])
    assert kernels.cast(values, narrow).tobytes() == expected_cast(values, narrow).tobytes()


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_odd_shapes_strides_and_addresses(engine, source, target):
    values = expected_cast(np.random.RandomState(0).standard_normal((150, 290)).astype(np.float32), source)
    unaligned = np.frombuffer(b"x" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    views = [values, unaligned, values[:128, :256], values[3:20, 5:14], values[:1], values[:, :1], values.T]
    views += [values[::-1], values[::2, ::3], values[:, ::-1], np.broadcast_to(values[0], (70, 290))]
    for view, transposed in itertools.product(views, (False, True)):
        is_finite, out = copied(view, target, transposed)
        assert is_finite
        assert out.tobytes() == expected_cast(view, target).tobytes()


@pytest.mark.parametrize("transposed", [False, True])
def test_nothing_is_written_beside_the_block(engine, transposed):
    canvas = np.zeros((160, 160), np.float16)
    assert kernels.copy_checked(np.ones((67, 131), np.float32), (canvas.T if transposed else canvas)[5:72, 3:134])
    assert canvas.sum(dtype=np.float64) == 67 * 131


@pytest.mark.parametrize(
    ("dtype", "least_refused"), [("float16", 0x477FF000), ("bfloat16", 0x7F7F8000), ("float32", 0x7F800000)]
)
def test_the_range_ends_at_the_same_value_wherever_it_lies(engine, dtype, least_refused):
    cases = {least_refused - 1: True, least_refused: False, 0x7F800000: False, 0x7FFFFFFF: False}
    places = [(0, 0), (63, 127), (64, 128), (69, 138)]
    for (bits, is_accepted), sign, place, transposed in itertools.product(cases.items(), (0, 2**31), places, (0, 1)):
        values = np.zeros((70, 139), np.uint32)
        values[place] = bits | sign
        assert copied(values.view(np.float32), dtype, transposed)[0] == is_accepted


@pytest.mark.parametrize(("source", "infinity"), [("float16", 0x7C00), ("bfloat16", 0x7F80)])
def test_narrow_values_that_are_not_finite(engine, source, infinity):
    for bits, sign, width, target in itertools.product(
        (infinity - 1, infinity, 0x7FFF), (0, 0x8000), (5, 8, 32), (source, "float32")
    ):
        values = np.zeros((2, width), np.uint16)
        values[-1, -1] = bits | sign
        assert copied(values.view(array_dtype(source)), target)[0] == (bits < infinity)


def test_nan_and_infinity_have_the_same_bits_in_every_engine(engine, monkeypatch):
    sources = [EVERY_PATTERN.view(np.float16), EVERY_PATTERN.view(array_dtype("bfloat16")), BFLOAT16_VALUES]
    sources.append(np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32))
    results = [kernels.cast(source, dtype) for source in sources for dtype in DTYPES]
    assert all(np.isnan(widened(result)).all() for result in results[-3:])
    monkeypatch.setattr(library, "kernel", None)
    expected = [kernels.cast(source, dtype) for source in sources for dtype in DTYPES]
    assert [result.tobytes() for result in results] == [result.tobytes() for result in expected]


@pytest.mark.parametrize("engine", ["native", "portable"], indirect=True)
def test_the_kernel_does_the_work_when_it_is_there(engine, monkeypatch):
    monkeypatch.setattr(kernels, "cast_into", None)
    assert copied(np.ones((70, 139), np.float32), "float16", transposed=True)[1].min() == 1


def quantised_in_halves(groups):
    low = groups.min(axis=1, keepdims=True)
    scale = (groups.max(axis=1, keepdims=True) - low) / np.float16(15)
    codes = np.minimum(np.round((groups - low) / np.where(scale > 0, scale, np.float16(np.inf))), 15).astype(np.uint16)
    return codes[:, ::4] << 12 | codes[:, 1::4] << 8 | codes[:, 2::4] << 4 | codes[:, 3::4], scale, low


@pytest.mark.parametrize("group", [4, 8, 12, 24, 64])
def test_four_bits_are_those_of_float16_arithmetic(engine, group):
    random = np.random.RandomState(group)
    sizes = np.repeat(2.0 ** np.arange(-26, 13), 20)[:, None]
    groups = (random.standard_normal((len(sizes), group)) * sizes).astype(np.float16) + np.float16(0)
    groups[::7] = groups[::7, :1]
    for found, expected in zip(four_bit.encode("w", group, groups), quantised_in_halves(groups)):
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("width", [1, 8, 31, 64])
def test_rows_of_halves_add_up_exactly(engine, width):
    halves = np.random.RandomState(width).choice(finite_values("float16"), (1000, width + 1))
    for matrix in (halves[:, 1:], halves[:, 1:].copy()):
        assert kernels.sum_of_rows(matrix).tolist() == [math.fsum(column) for column in matrix.T.tolist()]


def test_the_last_zero_of_a_group_is_its_bias(engine):
    groups = np.float16([[0, 1, -0.0, 2] * 2, [-0.0, 0, 1, 2] * 2, [0, -0.0] * 4, [-0.0, 0] * 4])
    _, scale, bias = four_bit.encode("w", 8, groups)
    assert bias.view(np.uint16).ravel().tolist() == [0x8000, 0, 0x8000, 0]
    assert scale.view(np.uint16)[2:].ravel().tolist() == [0, 0]


def test_a_group_whose_span_overflows_is_refused(engine):
    assert four_bit.encode("w", 8, np.float16([[-32000, 32000] * 4]))[1] == np.float16(64000 / 15)
    with pytest.raises(GptmapError, match="A group of w spans 66"):
        four_bit.encode("w", 8, np.float16([[-33024, 33024] * 4]))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_decoding_is_in_the_dtype_of_the_scales(dtype):
    codes = np.uint16([[[0x0F73]]])
    scale = np.full((1, 1, 1), 0.3, dtype)
    bias = np.full((1, 1, 1), -1.7, dtype)
    decoded = four_bit.DecodedArray(*(MemoryArray("w", part) for part in (codes, scale, bias)))
    assert decoded.dtype == dtype
    assert decoded.read().tobytes() == (np.array([0, 15, 7, 3], dtype) * scale[0] + bias[0]).tobytes()


@pytest.mark.parametrize("value", ["", "1"])
def test_the_switch_forces_numpy(value):
    code = "import gptmap.compiled.library as library; print(library.kernel is not None)"
    output = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "GPTMAP_NO_KERNEL": value})
    assert output.strip() == str(not value and (build.FOLDER / build.library_name()).exists()).encode()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_or_broken_compiler_is_no_error(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CC", compiler)
    assert build.compile_kernel(tmp_path) is None
    assert library.load(tmp_path / build.library_name()) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("outputs", "inputs", "tokens"), [(1, 1, 32), (8, 300, 32), (9, 128, 32), (5, 40, 7)])
def test_a_product_is_added_to_the_sums(engine, outputs, inputs, tokens, order):
    """Small whole numbers are exact in any order of summing."""
    draw = np.random.RandomState(0).randint
    weights = np.array(draw(-9, 9, (outputs + 2, inputs + 3)), np.float32, order=order)[1:-1, 2:-1]
    x = draw(-9, 9, (inputs, tokens)).astype(np.float32)
    sums = draw(-9, 9, (outputs + 1, tokens)).astype(np.float32)
    expected = sums.astype(int)
    expected[:-1] += weights.astype(int) @ x.astype(int)
    add_product(weights, x, sums[:-1])
    np.testing.assert_array_equal(sums, expected)
