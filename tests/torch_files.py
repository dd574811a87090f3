"""Torch files in every form, from torch itself and from bare pickle instructions."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import torch

from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import LazyArray
from gptmap.formats.torch_reader import read_torch

FORMS = [(is_zip, protocol) for is_zip in (True, False) for protocol in (2, 3, 4, 5)]


def save(content, is_zip=True, protocol=2, name="saved.pt"):
    torch.save(content, name, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    return Path(name)


def read(path):
    return read_torch(SourceFile(Path(path)))


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_STORED, name="zipped.pt"):
    with zipfile.ZipFile(name, "w", method) as archive:
        for member, data in members.items():
            archive.writestr(f"any folder/{member}", data)
    return Path(name)


def from_instructions(*instructions, storage=bytes(16)):
    return zipped({"data.pkl": b"\x80\x02" + b"".join(instructions) + pickle.STOP, "data/0": storage})


def plain(value):
    """The instructions that make this value."""
    return pickle.dumps(value, 2)[2:-1]


def tensor_instructions(offset, shape, strides, count=4, kind="FloatStorage", rest=b""):
    storage = b"(" + plain("storage") + f"ctorch\n{kind}\n".encode() + plain("0") + plain("cpu") + plain(count) + rest
    return (
        b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"tQ" + plain(offset) + plain(shape) + plain(strides) + b"tR"
    )


def values_of(tensor):
    tensor = torch.Tensor.detach(tensor).as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def assert_same(found, wanted):
    """`found` is gptmap's reading of what torch loads as `wanted`."""
    if isinstance(wanted, torch.Tensor):
        assert isinstance(found, LazyArray)
        assert found.shape == tuple(wanted.shape)
        assert f"torch.{found.dtype}" == str(wanted.dtype)
        assert found.read().dtype == values_of(wanted).dtype
        assert found.read().tobytes() == values_of(wanted).tobytes()
    elif isinstance(wanted, dict):
        assert isinstance(found, dict)
        assert_same(list(found.items()), list(wanted.items()))
    elif isinstance(wanted, (list, tuple)):
        assert type(found) is (list if isinstance(wanted, list) else tuple)
        assert len(found) == len(wanted)
        for pair in zip(found, wanted):
            assert_same(*pair)
    else:
        wanted = wanted.item() if isinstance(wanted, np.generic) else wanted
        assert type(found) is type(wanted)
        assert found == wanted


def tensors_in(content):
    if isinstance(content, LazyArray):
        yield content
    elif isinstance(content, (dict, list, tuple)):
        for item in content.values() if isinstance(content, dict) else content:
            yield from tensors_in(item)
