"""Lazy matrices over files: the right values in every arrangement, from few bytes."""

from pathlib import Path

import numpy as np
import pytest

from gptmap.execution.executor import Executor
from gptmap.execution.steps import Step
from gptmap.formats import stored
from gptmap.formats.npz import read_npz
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, FileArray
from gptmap.tensors.matrix import ArrayMatrix, ConstantMatrix, DeferredMatrix, band_rows, concat, from_array

VALUES = np.random.RandomState(0).standard_normal((192, 12288)).astype(np.float32)


def on_disk(values):
    Path("raw").write_bytes(b"odd" + values.tobytes())
    return ArrayMatrix(FileArray(ArraySpec("x", values.shape, values.dtype.name), SourceFile(Path("raw")), 3))


def in_npz(values):
    np.savez("x.npz", x=values)
    return ArrayMatrix(read_npz(SourceFile(Path("x.npz"))))


def in_bands(matrix):
    step = Step.plain("x", matrix, ArraySpec("x", matrix.shape, "float16"))
    return np.vstack([band.copy() for (band,) in Executor(1).bands(step)])


@pytest.fixture
def reads(monkeypatch):
    """The size of every read of values."""
    sizes = []

    def counting(read):
        def counted(*arguments):
            sizes.append(arguments[-1].nbytes)
            return read(*arguments)

        return counted

    for module, name in ((stored, "read_at"), (stored, "read_runs")):
        monkeypatch.setattr(module, name, counting(getattr(module, name)))
    return sizes


ARRANGEMENTS = {
    "whole": lambda x, join: x,
    "transposed": lambda x, join: x.T,
    "column shards": lambda x, join: join([x[:, n : n + 3072] for n in range(0, 12288, 3072)]),
    "transposed column shards": lambda x, join: join([x[:, n : n + 3072].T for n in range(0, 12288, 3072)]),
    "rows by head": lambda x, join: join([x[n % 8 * 24 + n // 8 * 8 :, :][:8, :] for n in range(24)]).T,
    "columns by head": lambda x, join: join([x[:, n % 3 * 4096 + n // 3 * 128 :][:, :128].T for n in range(96)]),
    "overlapping": lambda x, join: join([x[:, 5:4000], x[:, 9:4004], x[1:, 7:4002]]),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
@pytest.mark.parametrize("make", [on_disk, in_npz])
@pytest.mark.parametrize("engine", ["numpy", "native"], indirect=True)
def test_values(engine, make, name, monkeypatch):
    monkeypatch.setattr("gptmap.execution.executor.BAND_BYTES", 700_000)
    expected = ARRANGEMENTS[name](VALUES, np.vstack).astype(np.float16)
    assert np.array_equal(in_bands(ARRANGEMENTS[name](make(VALUES), concat)), expected)


@pytest.mark.parametrize("name", [name for name in ARRANGEMENTS if name != "overlapping"])
@pytest.mark.parametrize("engine", ["native"], indirect=True)
def test_each_byte_is_read_once(engine, name, reads):
    in_bands(ARRANGEMENTS[name](on_disk(VALUES), concat))
    assert sum(reads) == VALUES.nbytes


@pytest.mark.parametrize("name", ["whole", "transposed", "rows by head", "columns by head"])
def test_a_crc_costs_no_second_read_and_narrow_pieces_share_theirs(name, reads):
    in_bands(ARRANGEMENTS[name](in_npz(VALUES), concat))
    assert sum(reads) == VALUES.nbytes + 128  # and the .npy header
    assert len(reads) < 30


def test_bands_end_where_shards_do():
    shards = concat([from_array("x", np.zeros((8, 100))).T] * 3)

    def heights(matrix, tallest):
        return [len(rows) for rows in band_rows(matrix, 16, 16 * tallest)]

    assert heights(shards, 250) == [200, 100]
    assert heights(shards, 100) == [100] * 3
    assert heights(shards, 99) == [50] * 6
    assert heights(DeferredMatrix(shards.shape, lambda: shards).T[:, 30:250].T, 100) == [70, 100, 50]
    assert heights(ConstantMatrix((2, 8)), 0) == [1, 1]


def test_a_subclass_of_file_array_is_read_through_its_own_block():
    class Negated(FileArray):
        def block(self, rows, columns):
            return -super().block(rows, columns)

    plain = on_disk(VALUES[:3]).stored
    assert np.array_equal(ArrayMatrix(Negated(plain, plain.file, plain.offset)).read("float32"), -VALUES[:3])
