"""torch loads what gptmap writes without it."""

import inspect
import io
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from gptmap.formats.stored import ArraySpec
from gptmap.formats.torch_writer import TorchContainer, torch_bytes

from torch_files import assert_same, read

CAN_MAP = "mmap" in inspect.signature(torch.load).parameters
WAYS = [{"weights_only": False}, {"weights_only": True}, *([{"weights_only": True, "mmap": True}] if CAN_MAP else [])]
PLAIN = {"numbers": [0, 255, 65_536, -1, 2**40, 1e-5, True, None], 3: ("é", (), [], {}), "betas": (0.9, 0.999)}


def fill(container, contents):
    path = Path(container.name)
    with open(path, "wb") as file:
        for name, data in contents.items():
            file.seek(container.offsets[name])
            file.write(data)
    return container.seal(path, {name: zlib.crc32(data) for name, data in contents.items()})


@pytest.mark.parametrize("options", WAYS)
def test_torch_loads_a_container(options):
    tensors = {
        "float16": torch.arange(15.0).reshape(3, 5).half(),
        "bfloat16": torch.arange(7.0).bfloat16(),
        "float32": torch.arange(24.0).reshape(2, 3, 4) / 7,
    }
    specs = {name: ArraySpec(name, tuple(tensor.shape), name) for name, tensor in tensors.items()}
    small = {"step": np.array(7, np.float32), "counts": np.arange(6, dtype=">i8").reshape(2, 3).T}
    container = TorchContainer("out.bin", {"model": specs, "tied": specs["float16"], **small, **PLAIN})
    assert list(container.arrays) == list(specs.values())
    assert all(offset % 64 == 0 for offset in container.offsets.values())

    contents = {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in tensors.items()}
    path = fill(container, contents)
    small = {"step": torch.tensor(7.0), "counts": torch.arange(6).reshape(2, 3).T}
    assert_same(read(path).content, {"model": tensors, "tied": tensors["float16"], **small, **PLAIN})
    assert_same(read(path).content, torch.load(str(path), **options))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None

    sealed = path.read_bytes()
    assert container.seal(path, {name: zlib.crc32(data) for name, data in contents.items()}).read_bytes() == sealed


def test_torch_loads_plain_bytes():
    assert torch.load(io.BytesIO(torch_bytes({**PLAIN, "lr": np.float64(0.5)})), weights_only=True) == {
        **PLAIN,
        "lr": 0.5,
    }


def test_the_bytes_are_the_same_everywhere():
    assert zlib.crc32(torch_bytes({**PLAIN, "step": np.array(7, np.float32)})) == 3354789562


def test_other_objects_are_not_written():
    with pytest.raises(TypeError, match="set"):
        torch_bytes({"a": {1}})


def test_a_file_above_4_gb():
    """The large tensor is a hole in the file, and is not read."""
    specs = [ArraySpec("large", (2**15 + 1, 2**15), "float32"), ArraySpec("last", (3,), "float32")]
    container = TorchContainer("out.bin", specs)
    last = torch.arange(3.0)
    fill(container, {"large": b"", "last": last.numpy().tobytes()})
    found = read("out.bin").content
    assert found[0].shape == specs[0].shape
    assert found[1].offset > 2**32
    assert_same(found[1], last)
    if CAN_MAP:
        assert torch.equal(torch.load("out.bin", weights_only=True, mmap=True)[1], last)
    Path("out.bin").unlink()
