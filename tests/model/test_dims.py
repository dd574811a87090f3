"""Which part of a weight each replica holds, against examples worked by hand."""

import numpy as np
import pytest

from gptmap.ipu.split import join, split
from gptmap.model.dims import HEADS, HIDDEN, LOGITS, QKV, TOKENS, Geometry, Mesh, divisors
from gptmap.tensors.matrix import from_array

SIZES = {"hidden": 6, "vocab": 33}


@pytest.mark.parametrize(
    ("dims", "mesh", "shape", "description"),
    [
        ((HIDDEN, QKV), Mesh.of(1), (6, 18), "whole"),
        ((HIDDEN, QKV), Mesh.of(2), (2, 6, 9), "Q, K, V each / 2"),
        ((HEADS, HIDDEN), Mesh.of(3, 2), (6, 2, 3), "rows / 3, columns / 2"),
        ((HIDDEN,), Mesh.of(3, 2), (2, 3), "columns / 2"),
        ((TOKENS, HIDDEN), Mesh.of(2), (2, 32, 6), "rows / 2"),
        ((HIDDEN, LOGITS), Mesh.of(2), (2, 6, 17), "columns / 2"),
    ],
)
def test_shapes(dims, mesh, shape, description):
    geometry = Geometry(dims, SIZES, mesh)
    assert geometry.host_shape == shape
    assert geometry.describe() == description


def test_a_vector_is_one_row():
    assert Geometry((QKV,), SIZES, Mesh.of(2)).rows.padded == 1


def test_the_index_along_tp_varies_slowest():
    assert Geometry((HEADS, HIDDEN), SIZES, Mesh.of(2, 2)).replicas == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert Geometry((HIDDEN, QKV), SIZES, Mesh.of(2, 2)).replicas == [(0, 0), (1, 0), (0, 1), (1, 1)]


@pytest.mark.parametrize("transposed", [False, True])
def test_each_shard_has_a_part_of_every_block(transposed):
    values = np.arange(6 * 18, dtype=np.float32).reshape(6, 18)
    geometry = Geometry((HIDDEN, QKV), SIZES, Mesh.of(3, 2))
    tp2, rows, blocks, tp, columns = range(5)
    shards = values.reshape(2, 3, 3, 3, 2).transpose(tp, tp2, rows, blocks, columns).reshape(6, 3, 6)
    variable = split(from_array("x", values), geometry, transposed)
    assert np.array_equal(variable.read("float32"), np.vstack([shard.T if transposed else shard for shard in shards]))
    assert np.array_equal(join(variable, geometry, transposed).read("float32"), values)


def test_divisors():
    for number in range(1, 50):
        assert divisors(number) == [n for n in range(1, number + 1) if number % n == 0]
