"""4-bit groups at their edges: the ends of float16, zeros of both signs, and arrays of any layout."""

import numpy as np
import pytest

from gptmap import GptmapError
from gptmap.compiled import library
from gptmap.formats.stored import ALL, MemoryArray
from gptmap.tensors.four_bit import DecodedArray, encode

ROWS = np.random.RandomState(0).standard_normal((6, 32)).astype(np.float16)


@pytest.fixture(params=["as installed", "numpy"], autouse=True)
def _with_and_without_the_kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(library, "kernel", None)


def decoded(rows, group):
    return DecodedArray(
        *(MemoryArray("x", part.reshape(len(rows), rows.shape[1] // group, -1)) for part in encode("x", group, rows))
    )


def test_a_group_is_refused_if_its_largest_code_would_decode_to_infinity():
    assert decoded(np.float16([[0, 0, 0, 65472]]), 4).block(ALL, ALL).max() == 65472
    with pytest.raises(GptmapError, match="spans 65504"):  # the scale is rounded up, to 4368
        encode("x", 4, np.float16([[0, 0, 0, 65504]]))


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize("group", [4, 64])
@pytest.mark.parametrize("last", [0.0, -0.0])
def test_of_zeros_of_both_signs_the_last_is_the_bias(count, group, last):
    rows = np.full((count, group), -last, np.float16)
    rows[:, -2:] = last, 1
    *_, bias = encode("x", group, rows)
    assert bias.tobytes() == np.full(count, last, np.float16).tobytes()


@pytest.mark.parametrize(
    "rows",
    [np.repeat(ROWS, 2, axis=1)[:, ::2], np.asfortranarray(ROWS), ROWS.astype(np.float32)],
    ids=["strided", "by columns", "float32"],
)
def test_the_codes_do_not_depend_on_how_the_values_are_stored(rows):
    for found, expected in zip(encode("x", 32, rows), encode("x", 32, ROWS)):
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("columns", [slice(0, 1), slice(3, 5), slice(9, 18), slice(8, 16), slice(31, 32)])
def test_a_block_may_start_and_end_inside_groups(columns):
    weight = decoded(ROWS, 8)
    assert np.array_equal(weight.block(slice(1, 4), columns), weight.block(ALL, ALL)[1:4, columns])
