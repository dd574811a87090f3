"""Growing a matrix."""

import numpy as np
import pytest

from gptmap.tensors.computed import padded, with_mean_rows
from gptmap.tensors.matrix import from_array

VALUES = np.float32([[1, 2, 3], [3, 4, 8]])


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("columns", [0, 1])
def test_padding_has_the_shape_and_the_value_asked_for(rows, columns):
    matrix = from_array("x", VALUES)
    shape = (2 + rows, 3 + columns)
    widths = [(0, rows), (0, columns)]
    assert np.array_equal(padded(matrix, shape).read("float32"), np.pad(VALUES, widths))
    assert np.array_equal(padded(matrix, shape, -7).read("float32"), np.pad(VALUES, widths, constant_values=-7))


@pytest.mark.parametrize(("height", "added"), [(1, 0), (2, 0), (3, 1), (4, 2)])
def test_mean_rows_are_added_and_no_row_is_taken_away(height, added):
    grown = with_mean_rows(from_array("x", VALUES), height, "float32")
    assert grown.read("float32").tolist() == VALUES.tolist() + [[2, 3, 5.5]] * added
