"""A file that changes at any moment is refused, and safetensors headers are held to the library's rules."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save_file

import gptmap
from gptmap import GptmapError
from gptmap.formats.npz import read_npz
from gptmap.formats.safetensors import read_safetensors
from gptmap.formats.source_file import SourceFile

PATH = Path("x.npz")
FORMATS = {
    "safetensors": (lambda path, x: save_file({"x": x}, path), lambda source: read_safetensors(source)["x"]),
    "npz": (lambda path, x: np.savez(path, x=x), read_npz),
    "compressed": (lambda path, x: np.savez_compressed(path, x=x), read_npz),
}


def rewrite(other):
    with open(PATH, "r+b") as file:
        file.write(other.read_bytes())


CHANGES = {
    "replaced": lambda other: other.replace(PATH),
    "rewritten": rewrite,
    "truncated": lambda other: os.truncate(PATH, 300),
    "deleted": lambda other: PATH.unlink(),
}


@pytest.mark.parametrize("moment", ["before the header", "after the header", "between tiles"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("columns", [range(10_000), range(4)])
def test_a_change_is_refused(monkeypatch, file_format, change, moment, columns):
    monkeypatch.setattr("gptmap.formats.stored.TILE_BYTES", 1)
    save, read = FORMATS[file_format]
    other = Path("other.npz")
    save(PATH, np.ones((3, 10_000), np.float32))
    save(other, np.zeros((3, 10_000), np.float32))
    os.utime(PATH, (0, 0))  # the clock may not tick during the test

    def reach(now):
        if now == moment:
            CHANGES[change](other)

    def convert():
        source = SourceFile(PATH)
        reach("before the header")
        array = read(source)
        reach("after the header")
        array.scan(range(3), columns, lambda done, tile: reach("" if done else "between tiles"))

    with pytest.raises(GptmapError, match=r"The source changed while it was read: x\.npz"):
        convert()


def test_no_call_of_unix_alone_is_needed(gptj, convert, monkeypatch):
    expected = convert(convert(gptj, tp=2), gptmap.to_hf) / "model.safetensors"
    for name in ("pread", "preadv", "posix_fadvise", "posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr("mmap.mmap")
    monkeypatch.setattr("ctypes.pythonapi", object())
    monkeypatch.setattr("gptmap.compiled.library.kernel", None)
    monkeypatch.setattr("gptmap.formats.source_file.PYTHON_READ_BYTES", 0)
    monkeypatch.setattr("gptmap.execution.executor.BAND_BYTES", 700)
    found = convert(convert(gptj, tp=2), gptmap.to_hf) / "model.safetensors"
    assert found.read_bytes() == expected.read_bytes()


def write_header(second, data_bytes=12):
    text = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "b": second}).encode()
    PATH.write_bytes(struct.pack("<Q", len(text)) + text + bytes(data_bytes))


def entry(dtype="F16", shape=(2,), span=(8, 12)):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


@pytest.mark.parametrize(
    ("second", "data_bytes"),
    [(entry(), 12), (entry("BOOL", [4]), 12), (entry("I64", [], [8, 16]), 16), (entry("BF16", [0, 3], [8, 8]), 8)],
)
def test_headers_that_the_library_accepts(second, data_bytes):
    write_header(second, data_bytes)
    shapes = {name: array.shape for name, array in read_safetensors(SourceFile(PATH)).items()}
    assert shapes == {name: tuple(tensor["shape"]) for name, tensor in deserialize(PATH.read_bytes())}


@pytest.mark.parametrize(
    ("second", "data_bytes", "cause"),
    [
        (entry(), 11, "describes 12 bytes of data, and it has 11"),
        (entry(), 13, "describes 12 bytes of data, and it has 13"),
        (entry(span=(4, 8)), 8, "overlap or leave a gap"),
        (entry(span=(9, 13)), 13, "overlap or leave a gap"),
        (entry(shape=[3]), 12, "size of b does not fit"),
        (entry("F32"), 12, "size of b does not fit"),
        (entry(span=(12, 8)), 12, "size of b does not fit"),
        (entry(shape=[-1, -2]), 12, "entry of b is malformed"),
        (entry(shape=[2.0]), 12, "entry of b is malformed"),
        (entry(shape=2), 12, "entry of b is malformed"),
        (entry(span=[8]), 12, "entry of b is malformed"),
        (entry("float16"), 12, "entry of b is malformed"),
        (None, 12, "entry of b is malformed"),
    ],
)
def test_headers_that_the_library_refuses(second, data_bytes, cause):
    write_header(second, data_bytes)
    with pytest.raises(SafetensorError):
        deserialize(PATH.read_bytes())
    with pytest.raises(GptmapError, match=cause):
        read_safetensors(SourceFile(PATH))
