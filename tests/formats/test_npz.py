"""Every form in which numpy saves an array is read in blocks, checked, and in bounded memory."""

import io
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from gptmap import GptmapError
from gptmap.execution.executor import Executor
from gptmap.execution.steps import Step
from gptmap.formats import zip as inflated
from gptmap.formats.npz import read_npz
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec
from gptmap.tensors.matrix import ArrayMatrix
from gptmap.tensors.statistics import compare, summarise

PATH = Path("x.npz")


def opened():
    return read_npz(SourceFile(PATH))


def write_zeros(shape, compression, fortran_order=False):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f2", "fortran_order": fortran_order, "shape": shape})
    with zipfile.ZipFile(PATH, "w", compression, compresslevel=1) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(2 * int(np.prod(shape))))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("shape", [(), (77,), (50, 33), (3, 41, 29), (2, 5, 7, 4)])
def test_blocks_in_any_order(monkeypatch, save, order, dtype, shape):
    monkeypatch.setattr(inflated, "INPUT_BYTES", 100)
    monkeypatch.setattr(inflated, "OUTPUT_BYTES", 500)
    random = np.random.RandomState(0)
    values = np.array(random.randint(-3, 3, shape), dtype, order=order)
    save(PATH, x=values)
    array = opened()
    flat = values.reshape(array.flat_shape)
    assert np.array_equal(ArrayMatrix(array).T.read("float16"), flat.T)
    for _ in range(15):
        rows, columns = (slice(*sorted(random.randint(0, size + 1, 2))) for size in flat.shape)
        assert np.array_equal(array.block(rows, columns), flat[rows, columns])


@pytest.mark.parametrize("fortran_order", [False, True])
def test_only_the_rows_that_are_asked_for_are_kept(monkeypatch, fortran_order):
    write_zeros((2**20, 32), zipfile.ZIP_DEFLATED, fortran_order)
    monkeypatch.setattr("tempfile.tempdir", "no-such-folder")
    tracemalloc.start()
    rows = ArrayMatrix(opened())[:100, :].read("float16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.tolist() == [[0] * 32] * 100
    assert peak < 2**24  # a quarter of the array


def test_a_longer_compressed_axis_is_refused_unread():
    write_zeros((2**20 + 1, 1), zipfile.ZIP_DEFLATED)
    with pytest.raises(GptmapError, match=r"longest axis of the compressed array in x\.npz is 1,048,577"):
        opened()
    write_zeros((2**20 + 1, 1), zipfile.ZIP_STORED)
    assert opened().shape == (2**20 + 1, 1)


@pytest.mark.parametrize("compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_other_compressions_are_refused_unopened(monkeypatch, compression):
    write_zeros((4, 4), compression)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(GptmapError, match="a method that numpy never uses"):
        opened()


def step_of(array):
    return Step.plain("x", ArrayMatrix(array)[10:20, 5:9], ArraySpec("x", (10, 4), "float16"))


READERS = {
    "block": lambda array: array.block(slice(10, 20), slice(5, 9)),
    "read": lambda array: step_of(array).matrix.read("float16"),
    "the only band": lambda array: next(Executor().bands(step_of(array))),
    "to_arrays": lambda array: Executor().to_arrays([step_of(array)]),
    "summarise": lambda array: summarise(array, slice(10, 20)),
    "compare": lambda array: compare(step_of(array).matrix, step_of(array).matrix, "float16"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(("row", "value"), [(0, 2), (15, 2), (15, np.nan), (99, 2)])
def test_damage_is_found_wherever_it_lies(reader, compression, row, value):
    values = np.ones((100, 50), np.float16)
    content = io.BytesIO()
    values[row, 6] = 1234
    np.save(content, values)
    with zipfile.ZipFile(PATH, "w", compression, compresslevel=0) as archive:
        archive.writestr("x.npy", content.getvalue())
    READERS[reader](opened())
    PATH.write_bytes(PATH.read_bytes().replace(np.float16([1, 1234]).tobytes(), np.float16([1, value]).tobytes()))
    array = opened()
    for _ in range(2):
        with pytest.raises(GptmapError, match="bad CRC-32"):
            READERS[reader](array)
