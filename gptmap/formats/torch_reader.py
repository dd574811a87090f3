"""Reading torch's files without torch. Nothing that a file names is imported, called or run.

A file has a pickle and the bytes of its storages, either in a zip or in torch's older format. Its tensors are views of
those storages.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
from typing import Collection, Iterator, Mapping, NamedTuple

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import ZIP_START, damaged, weights_format
from gptmap.formats.inert_pickle import PickleBytes, Placeholder, placeholder_for
from gptmap.formats.source_file import SourceFile, read_at
from gptmap.formats.stored import ArraySpec, CheckedRange, FileArray, LazyArray, Visit, storage_dtype, widen_bfloat16
from gptmap.formats.torch_pickle import Storage, TensorView, TorchUnpickler
from gptmap.formats.zip import InflatedFile, open_archive

SIGNED_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the name and of the extra field
ENCRYPTED = 0x1
UTF8_NAME = 0x800
OLD_VERSION = 1001
COUNT_BYTES = 8

WINDOW_BYTES = 2**20  # the most that one read takes of a storage whose values must be picked out
TRANSPOSED_BLOCK_ELEMENTS = 2**22


INTEGER_BITS = 256  # twice a random generator's state


class StorageBytes(NamedTuple):
    file: SourceFile
    start: int
    size: int
    checked: CheckedRange | None = None  # if the file records a CRC


class TorchFile(NamedTuple):
    content: object
    storages: Mapping[str, StorageBytes]
    big_endian: bool = False
    names: Collection[str] = ()  # the classes and functions that a zip's pickle names


def open_torch_file(file: SourceFile, window: range | None = None) -> TorchFile:
    """Open a torch file, or a torch zip that takes up this range of a larger file."""
    if window is None and weights_format(file) != "torch":
        raise GptmapError(f"{file.path} is a safetensors file, where a torch file is needed.")
    with file.open() as stream:
        is_zip = window is not None or stream.read(len(ZIP_START)) == ZIP_START
        return _TorchZip(file, stream, window).read() if is_zip else _read_old(file, stream)


def _unpickle(file: SourceFile, pickles: PickleBytes) -> tuple[object, TorchUnpickler]:
    """Read one pickle from a torch file. Return its value, and the unpickler with its list of storages."""
    unpickler = TorchUnpickler(pickles, str(file.path))
    try:
        return unpickler.load(), unpickler
    except GptmapError:
        raise
    except Exception as error:  # a damaged pickle makes the unpickler raise almost anything
        if pickles.tell() > limits.HEADER_BYTES:
            limit = f"gptmap's limit of {limits.HEADER_BYTES:,} bytes"
            raise GptmapError(f"The header of {file.path} is corrupt, or beyond {limit}.") from error
        raise damaged(file.path, error) from error


def _byte_count(storage: Storage) -> int:
    return storage.count * storage_dtype(storage.dtype).itemsize


def _read_old(file: SourceFile, stream: io.RawIOBase) -> TorchFile:
    """Read a file from before torch 1.6: five pickles, then each storage's length and its little-endian data."""
    stream.seek(0)
    pickles = PickleBytes(stream.read(limits.HEADER_BYTES + 1))
    _magic, version, _system = (_unpickle(file, pickles)[0] for _ in range(3))
    if version != OLD_VERSION:
        raise damaged(file.path, "its version is not torch's")
    content, unpickler = _unpickle(file, pickles)
    storages = unpickler.storages
    keys, _ = _unpickle(file, pickles)
    if not isinstance(keys, list) or len(keys) != len(storages) or not all(isinstance(key, str) for key in keys):
        raise damaged(file.path, "its list of storages is wrong")
    if set(keys) != set(storages):
        raise damaged(file.path, "it lists other storages than its tensors use")

    places = {}
    position = pickles.tell()
    for key in keys:
        start = position + COUNT_BYTES
        size = _byte_count(storages[key])
        if start + size > file.size:
            raise damaged(file.path, "it ends within a storage")
        stream.seek(position)
        if int.from_bytes(stream.read(COUNT_BYTES), "little") != storages[key].count:
            raise damaged(file.path, "a storage's size is not the one that its tensors expect")
        places[key] = StorageBytes(file, start, size)
        position = start + size
    return TorchFile(content, places)


class _TorchZip:
    def __init__(self, file: SourceFile, stream: io.RawIOBase, window: range | None) -> None:
        self._file = file
        self._stream = stream
        self._window = range(file.size) if window is None else window
        with open_archive(file.path, window) as archive:
            listed = archive.infolist()
        limits.enforce(f"The number of tensors in {file.path}", len(listed), limits.VARIABLES)
        self._has_crcs = any(member.CRC for member in listed)  # torch can be told to write zeros
        self._members = {member.filename: self._locate(member) for member in listed}
        if len(self._members) < len(listed):
            raise damaged(file.path, "two of its members have one name")

    def read(self) -> TorchFile:
        path = self._file.path
        folder = self._top_folder()
        if f"{folder}constants.pkl" in self._members:
            raise GptmapError(
                f"{path} is a TorchScript program, and gptmap never runs a checkpoint's code.\n"
                "If you trust it, save its weights: torch.save(torch.jit.load(file).state_dict(), path)."
            )
        order = self._whole(f"{folder}byteorder") if f"{folder}byteorder" in self._members else b"little"
        if order not in (b"little", b"big"):
            raise damaged(path, "its byte order is neither little nor big")
        content, unpickler = _unpickle(self._file, PickleBytes(self._whole(f"{folder}data.pkl")))
        places = {}
        for key, storage in unpickler.storages.items():
            member = self._members.get(f"{folder}data/{key}")
            if member is None:
                raise damaged(path, f"it lacks the member data/{key}")
            if member.size < _byte_count(storage):
                raise damaged(path, f"the member data/{key} is shorter than its storage")
            places[key] = member
        return TorchFile(content, places, big_endian=order == b"big", names=unpickler.names.keys())

    def _top_folder(self) -> str:
        pickles = [name for name in self._members if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise GptmapError(
                f"{self._file.path} is a zip archive with {len(pickles)} files named data.pkl in its top folders, "
                "so it is neither a torch nor a safetensors file.\nIf it holds a model's files, unpack it."
            )
        return pickles[0][: -len("data.pkl")]

    def _whole(self, name: str) -> bytes:
        member = self._members[name]
        limits.enforce(f"The header size of {self._file.path} in bytes", member.size, limits.HEADER_BYTES)
        if member.checked:
            member.checked.check()
        content = bytearray(member.size)
        with member.file.open() as stream:
            if not read_at(stream, member.start, memoryview(content)):
                raise damaged(self._file.path, f"it ends within {name}")
        return bytes(content)

    def _locate(self, member: zipfile.ZipInfo) -> StorageBytes:
        start = self._data_start(member)
        path = self._file.path
        if member.flag_bits & ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise GptmapError(
                f"{path} is corrupt, encrypted, or compressed by another method than deflate.\n"
                "Use the file as torch saved it."
            )
        if start + member.compress_size > self._window.stop:
            raise damaged(path, f"it ends within {member.filename}")
        file = self._file
        size = member.file_size
        if member.compress_type == zipfile.ZIP_DEFLATED:
            file = InflatedFile(file, range(start, start + member.compress_size), size)
            start = 0
        elif size != member.compress_size:
            raise damaged(path, f"{member.filename} has two sizes")
        return StorageBytes(file, start, size, CheckedRange(file, start, size, member.CRC) if self._has_crcs else None)

    def _data_start(self, member: zipfile.ZipInfo) -> int:
        """Return the offset of a zip member's data. It must be read from the local header, which torch pads."""
        if 0 <= member.header_offset <= len(self._window) - SIGNED_LOCAL_HEADER.size:
            self._stream.seek(self._window.start + member.header_offset)
            signature, name_bytes, extra_bytes = SIGNED_LOCAL_HEADER.unpack(self._stream.read(SIGNED_LOCAL_HEADER.size))
            name = member.orig_filename.encode("utf-8" if member.flag_bits & UTF8_NAME else "cp437")
            if signature == ZIP_START and self._stream.read(name_bytes) == name:
                return int(self._stream.tell() + extra_bytes)
        raise damaged(self._file.path, f"{member.filename} is not where its directory says")


class _StridedAxis(NamedTuple):
    size: int
    stride: int  # in bytes


def lazy_tensor(name: str, view: TensorView, saved: TorchFile) -> LazyArray:
    """Return a lazy array for a pickled tensor, after checking that the file has all of the tensor's data."""
    spec = ArraySpec(name, view.shape, view.dtype)
    storage = saved.storages[view.storage.key]
    item_bytes, stored_item_bytes = (storage_dtype(dtype).itemsize for dtype in (view.dtype, view.storage.dtype))
    axes = [_StridedAxis(size, stride * item_bytes) for size, stride in zip(view.shape, view.strides)]
    begin = view.storage.start * stored_item_bytes + view.offset * item_bytes
    end = min(storage.size, (view.storage.start + view.storage.count) * stored_item_bytes)
    is_empty = 0 in view.shape
    if not is_empty and begin + _reach(axes) + item_bytes > end:
        raise damaged(storage.file.path, f"the tensor {name} leaves its storage")

    start = storage.start + begin
    if not (is_empty or saved.big_endian or view.negated or view.conjugated):
        if _is_contiguous(axes, item_bytes):
            return FileArray(spec, storage.file, start, storage.checked)
        if len(axes) == 2 and _is_contiguous(axes[::-1], item_bytes):
            as_stored = ArraySpec(name, view.shape[::-1], view.dtype)
            return _TransposedView(spec, FileArray(as_stored, storage.file, start, storage.checked))
    return _StridedView(spec, view, storage, start, axes, saved.big_endian)


def _reach(axes: list[_StridedAxis]) -> int:
    """Return the distance in bytes from the first element of a strided view to its last."""
    return sum((axis.size - 1) * axis.stride for axis in axes)


def _is_contiguous(axes: list[_StridedAxis], item_bytes: int) -> bool:
    expected = item_bytes
    for axis in reversed(axes):
        if axis.size > 1 and axis.stride != expected:
            return False
        expected *= axis.size
    return True


class _TransposedView(LazyArray):
    is_column_major = True

    def __init__(self, spec: ArraySpec, stored: LazyArray) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._stored = stored

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._stored.block(columns, rows).T

    def scan(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        """Read a transposed matrix in blocks of many rows, because small blocks would need many short reads."""
        times = max(1, TRANSPOSED_BLOCK_ELEMENTS // (least_rows * max(1, len(columns))))
        super().scan(rows, columns, visit, least_rows * times)


class _StridedView(LazyArray):
    """A tensor with arbitrary strides. It is read through a small window, so memory use stays low."""

    def __init__(
        self,
        spec: ArraySpec,
        view: TensorView,
        storage: StorageBytes,
        start: int,
        axes: list[_StridedAxis],
        big_endian: bool,
    ) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._view = view
        self._storage = storage
        self._start = start
        self._row_axes = [axis for axis in axes[:-1] if axis.size != 1] or [_StridedAxis(1, 0)]
        self._column_stride = axes[-1].stride if axes else 0
        self._file_dtype = storage_dtype(spec.dtype).newbyteorder(">" if big_endian else "<")

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        wanted_rows, wanted_columns = (range(size)[part] for size, part in zip(self.flat_shape, (rows, columns)))
        values = np.empty((len(wanted_rows), len(wanted_columns)), storage_dtype(self.dtype))
        if values.size:
            self._fill(values, wanted_rows.start, wanted_columns.start)
        if self.dtype == "bfloat16":
            values = widen_bfloat16(values)
        if self._view.conjugated and values.dtype.kind == "c":
            values = values.conj()
        return -values if self._view.negated and self.dtype != "bool" else values

    def _fill(self, values: np.ndarray, top: int, left: int) -> None:
        height, width = values.shape
        if self._storage.checked:
            self._storage.checked.require()
        with self._storage.file.open() as stream:
            for offset, row_axes in _boxes(self._row_axes, top, top + height):
                count = math.prod(axis.size for axis in row_axes)
                axes = [axis for axis in row_axes if axis.size != 1] + [_StridedAxis(width, self._column_stride)]
                box = values[:count].reshape([axis.size for axis in axes])
                values = values[count:]
                self._gather(stream, box, self._start + offset + left * self._column_stride, axes)

    def _gather(self, stream: io.RawIOBase, out: np.ndarray, begin: int, axes: list[_StridedAxis]) -> None:
        """Copy part of a non-contiguous tensor from the file.

        A part that spans too many bytes is read in two halves.
        """
        span = _reach(axes) + out.itemsize
        if span <= WINDOW_BYTES:
            window = np.empty(span, np.uint8).data
            if not read_at(stream, begin, window):
                raise damaged(self._storage.file.path, f"it ends within {self.name}")
            strides = [axis.stride if axis.size > 1 else 0 for axis in axes]
            out[...] = np.ndarray(out.shape, self._file_dtype, window, strides=strides)
            return
        index = max(range(len(axes)), key=lambda index: _reach([axes[index]]))
        size, stride = axes[index]
        for start, part in zip((0, size // 2), np.split(out, [size // 2], index)):
            part_axes = [_StridedAxis(length, axis.stride) for length, axis in zip(part.shape, axes)]
            self._gather(stream, part, begin + start * stride, part_axes)


def _boxes(axes: list[_StridedAxis], start: int, stop: int) -> Iterator[tuple[int, list[_StridedAxis]]]:
    """Split some rows of a non-contiguous tensor into rectangular blocks, and yield each with its storage offset."""
    outer, *inner = axes
    rows_inside = math.prod(axis.size for axis in inner)
    while start < stop:
        index, within = divmod(start, rows_inside)
        whole = 0 if within else (stop - start) // rows_inside
        if whole:
            yield index * outer.stride, [_StridedAxis(whole, outer.stride), *inner]
            start += whole * rows_inside
        else:
            count = min(stop - start, rows_inside - within)
            for offset, box in _boxes(inner, within, within + count):
                yield index * outer.stride + offset, box
            start += count


class TorchContents(NamedTuple):
    """The contents of a torch file.

    `content` is a tree of dicts, lists and tuples. Its leaves are numbers, strings, None, placeholders and lazy
    tensors. `placeholders` lists the class names of the objects that were not built.
    """

    content: object
    placeholders: tuple[str, ...]


def read_torch(file: SourceFile, window: range | None = None) -> TorchContents:
    """Read the structure of a torch file. A tensor's values are read and checked only when they are needed."""
    try:
        saved = open_torch_file(file, window)
        tree = _TreeBuilder(saved, str(file.path))
        content = tree.unfold(saved.content, ())
    finally:  # a change explains any other failure
        file.check_unchanged()
    return TorchContents(content, tuple(sorted(tree.placeholders)))


class _TreeBuilder:
    """Turns unpickled values, which may be shared or contain themselves, into a plain tree of limited size."""

    def __init__(self, saved: TorchFile, where: str) -> None:
        self.placeholders: set[str] = set()
        self._saved = saved
        self._where = where
        self._ancestors: set[int] = set()
        self._values = self._tensors = self._name_characters = 0

    def unfold(self, value: object, path: tuple[object, ...]) -> object:
        self._count(value)
        if isinstance(value, TensorView):
            return self._tensor(value, path)
        if not isinstance(value, (dict, list, tuple)) or id(value) in self._ancestors:
            return self._leaf(value)
        self._ancestors.add(id(value))
        limits.enforce(f"The depth of nesting in {self._where}", len(self._ancestors), limits.NESTING)
        unfolded: object
        if isinstance(value, dict):
            items = {self._key(key): self.unfold(item, (*path, key)) for key, item in value.items()}
            unfolded = type(value)(items)  # a Counter stays one
        else:
            unfolded = type(value)([self.unfold(item, (*path, index)) for index, item in enumerate(value)])
        self._ancestors.remove(id(value))
        return unfolded

    def _count(self, value: object) -> None:
        self._values += 1 + (len(value) // limits.CHARACTERS_PER_VALUE if isinstance(value, str) else 0)
        if self._values > limits.PICKLE_VALUES:
            limits.enforce(f"The number of values in {self._where}", self._values, limits.PICKLE_VALUES)

    def _key(self, key: object) -> object:
        return self._leaf(key) if isinstance(key, Placeholder) else self.unfold(key, ())

    def _leaf(self, value: object) -> object:
        is_integer = isinstance(value, int) and value.bit_length() <= INTEGER_BITS
        if value is None or is_integer or isinstance(value, (str, float)):
            return value
        name = placeholder_for(value).name
        self.placeholders.add(name)
        return Placeholder(name)

    def _tensor(self, view: TensorView, path: tuple[object, ...]) -> object:
        name = ".".join(key.name if isinstance(key, Placeholder) else str(key) for key in path)
        self._tensors += 1
        self._name_characters += len(name)
        limits.enforce(f"The number of tensors in {self._where}", self._tensors, limits.VARIABLES)
        limits.enforce(f"The length of all names in {self._where}", self._name_characters, limits.HEADER_BYTES)
        return lazy_tensor(name, view, self._saved)
