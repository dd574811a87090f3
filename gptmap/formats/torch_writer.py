"""Writing torch's zip format without torch."""

from __future__ import annotations

import io
import math
import pickle
import struct
from pathlib import Path
from typing import BinaryIO, Iterable, Mapping

import numpy as np
from zlib_ng.zlib_ng import crc32

from gptmap.formats.stored import ArraySpec, Container
from gptmap.formats.torch_pickle import STORAGE_DTYPES
from gptmap.formats.zip import MemberFrame, directory

STORAGE_TYPES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}
ALIGNMENT = 64  # torch's, on which its mmap=True relies
PROTOCOL = 2  # the only one that weights_only=True reads


class TorchContainer(Container):
    """Describes an output file in the format of `torch.save`, whose large tensors are written later.

    `saved` is what the file will hold: a tree of dicts, lists, tuples, numbers, strings and None. An ArraySpec in it
    stands for a large tensor. A numpy array stands for a small one, which `seal` writes.
    """

    def __init__(self, name: str, saved: object) -> None:
        pickler = _Pickler()
        contents: dict[str, bytes | ArraySpec] = {"data.pkl": pickler.dumps(saved), "byteorder": b"little"}
        contents.update((f"data/{key}", storage) for key, storage in enumerate(pickler.storages))
        contents["version"] = b"3\n"
        super().__init__(name, [storage for storage in pickler.storages if isinstance(storage, ArraySpec)])

        self._members: list[tuple[MemberFrame, bytes | ArraySpec]] = []
        self.end = 0
        for member, content in contents.items():
            size = content.nbytes if isinstance(content, ArraySpec) else len(content)
            frame = MemberFrame(f"archive/{member}", size, self.end, ALIGNMENT)
            if isinstance(content, ArraySpec):
                self.offsets[content.name] = frame.start
            self._members.append((frame, content))
            self.end = frame.end

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        with open(path, "r+b") as file:
            self.write_around_arrays(file, checksums)
        return path

    def write_around_arrays(self, file: BinaryIO, checksums: Mapping[str, int]) -> None:
        entries = []
        for frame, content in self._members:
            checksum = checksums[content.name] if isinstance(content, ArraySpec) else crc32(content)
            file.seek(frame.offset)
            file.write(frame.local_header(checksum))
            if isinstance(content, bytes):
                file.write(content)
            entries.append(frame.directory_entry(checksum))
        file.seek(self.end)
        file.write(directory(entries, self.end))


def torch_bytes(saved: object) -> bytes:
    """Return the bytes of a torch file for a tree of plain values and numpy arrays."""
    file = io.BytesIO()
    TorchContainer("", saved).write_around_arrays(file, {})
    return file.getvalue()


class _Pickler:
    """A minimal pickler for torch files.

    The standard one would have to import torch, and its output depends on which objects are shared.
    """

    def __init__(self) -> None:
        self.storages: list[bytes | ArraySpec] = []
        self._keys: dict[str, int] = {}  # an array that occurs twice is stored once

    def dumps(self, saved: object) -> bytes:
        return pickle.PROTO + bytes([PROTOCOL]) + self._value(saved) + pickle.STOP

    def _value(self, value: object) -> bytes:
        if isinstance(value, ArraySpec):
            if value.name not in self._keys:
                self._keys[value.name] = self._store(value)
            return self._tensor(self._keys[value.name], value.dtype, value.shape)
        if isinstance(value, np.ndarray):
            data = value.astype(value.dtype.newbyteorder("<")).tobytes()
            return self._tensor(self._store(data), value.dtype.name, value.shape)
        if isinstance(value, Mapping):
            keys_and_values = (part for item in value.items() for part in item)
            return pickle.EMPTY_DICT + self._marked(keys_and_values) + pickle.SETITEMS
        if isinstance(value, list):
            return pickle.EMPTY_LIST + self._marked(value) + pickle.APPENDS
        if isinstance(value, tuple):
            return self._marked(value) + pickle.TUPLE
        return _scalar(value.item() if isinstance(value, np.generic) else value)

    def _marked(self, values: Iterable[object]) -> bytes:
        return pickle.MARK + b"".join(map(self._value, values))

    def _store(self, storage: bytes | ArraySpec) -> int:
        self.storages.append(storage)
        return len(self.storages) - 1

    def _tensor(self, key: int, dtype: str, shape: tuple[int, ...]) -> bytes:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        identity = _scalar("storage"), _global(STORAGE_TYPES[dtype]), *map(_scalar, (str(key), "cpu", math.prod(shape)))
        storage = _tuple(*identity) + pickle.BINPERSID
        offset = _scalar(0)
        requires_grad = _scalar(False)
        hooks = _call("collections.OrderedDict")
        view = offset, self._value(tuple(shape)), self._value(strides)
        return _call("torch._utils._rebuild_tensor_v2", storage, *view, requires_grad, hooks)


def _scalar(value: object) -> bytes:
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<L", len(text)) + text
    if value is None or type(value) in (bool, int, float):
        return pickle.dumps(value, PROTOCOL)[2:-1]  # without the instructions that open and end a pickle
    raise TypeError(f"A torch file cannot hold a {type(value).__name__}.")


def _global(dotted: str) -> bytes:
    module, _, name = dotted.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*pickled: bytes) -> bytes:
    return pickle.MARK + b"".join(pickled) + pickle.TUPLE


def _call(dotted: str, *arguments: bytes) -> bytes:
    return _global(dotted) + _tuple(*arguments) + pickle.REDUCE
