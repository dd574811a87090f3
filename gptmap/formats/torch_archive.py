"""The two framings of a torch file, each a pickle and the bytes of its storages."""

from __future__ import annotations

import io
import struct
import warnings
import zipfile
from dataclasses import dataclass
from typing import Mapping

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.archive import open_archive
from gptmap.formats.checksum import CheckedRange
from gptmap.formats.diagnosis import ZIP_START, damaged, weights_format
from gptmap.formats.inert_pickle import PickleBytes
from gptmap.formats.inflated import InflatedFile
from gptmap.formats.source_file import SourceFile, read_at
from gptmap.formats.stored import storage_dtype
from gptmap.formats.torch_pickle import Storage, TorchUnpickler

LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the name and of the extra field
ENCRYPTED, UTF8_NAME = 0x1, 0x800
OLD_VERSION = 1001
COUNT_BYTES = 8


@dataclass(frozen=True)
class StorageBytes:
    file: SourceFile
    start: int
    size: int
    checked: CheckedRange | None = None  # if the file records a CRC


@dataclass(frozen=True)
class Saved:
    content: object
    storages: Mapping[str, StorageBytes]
    big_endian: bool = False


def open_saved(file: SourceFile) -> Saved:
    if weights_format(file) != "torch":
        raise GptmapError(f"{file.path} is a safetensors file, where a torch file is needed.")
    with file.open() as stream:
        is_zip = stream.read(len(ZIP_START)) == ZIP_START
        return _Zip(file, stream).read() if is_zip else _read_old(file, stream)


def _unpickle(file: SourceFile, pickles: PickleBytes) -> tuple[object, dict[str, Storage]]:
    """The next pickle's value, and the storages that it refers to."""
    unpickler = TorchUnpickler(pickles, str(file.path))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about odd escapes in Python 2's strings
            return unpickler.load(), unpickler.storages
    except GptmapError:
        raise
    except Exception as error:  # a damaged pickle makes the unpickler raise almost anything
        if pickles.tell() > limits.HEADER_BYTES:
            limit = f"gptmap's limit of {limits.HEADER_BYTES:,} bytes"
            raise GptmapError(f"The header of {file.path} is corrupt, or beyond {limit}.") from error
        raise damaged(file.path, error) from error


def _byte_count(storage: Storage) -> int:
    return storage.count * storage_dtype(storage.dtype).itemsize


def _read_old(file: SourceFile, stream: io.RawIOBase) -> Saved:
    """Before torch 1.6: five pickles, then each storage's count of elements and its little-endian data."""
    stream.seek(0)
    pickles = PickleBytes(stream.read(limits.HEADER_BYTES + 1))
    _magic, version, _system = (_unpickle(file, pickles)[0] for _ in range(3))
    if version != OLD_VERSION:
        raise damaged(file.path, "its version is not torch's")
    content, storages = _unpickle(file, pickles)
    keys, _ = _unpickle(file, pickles)
    if not isinstance(keys, list) or len(keys) != len(storages) or not all(isinstance(key, str) for key in keys):
        raise damaged(file.path, "its list of storages is wrong")
    if set(keys) != set(storages):
        raise damaged(file.path, "it lists other storages than its tensors use")

    places, position = {}, pickles.tell()
    for key in keys:
        start, size = position + COUNT_BYTES, _byte_count(storages[key])
        if start + size > file.size:
            raise damaged(file.path, "it ends within a storage")
        stream.seek(position)
        if int.from_bytes(stream.read(COUNT_BYTES), "little") != storages[key].count:
            raise damaged(file.path, "a storage's size is not the one that its tensors expect")
        places[key], position = StorageBytes(file, start, size), start + size
    return Saved(content, places)


class _Zip:
    def __init__(self, file: SourceFile, stream: io.RawIOBase) -> None:
        self._file, self._stream = file, stream
        with open_archive(file.path) as archive:
            listed = archive.infolist()
        limits.enforce(f"The number of tensors in {file.path}", len(listed), limits.VARIABLES)
        self._has_crcs = any(member.CRC for member in listed)  # torch can be told to write zeros
        self._members = {member.filename: self._locate(member) for member in listed}
        if len(self._members) < len(listed):
            raise damaged(file.path, "two of its members have one name")

    def read(self) -> Saved:
        path, folder = self._file.path, self._top_folder()
        if f"{folder}constants.pkl" in self._members:
            raise GptmapError(
                f"{path} is a TorchScript program, and gptmap never runs a checkpoint's code.\n"
                "If you trust it, save its weights: torch.save(torch.jit.load(file).state_dict(), path)."
            )
        order = self._whole(f"{folder}byteorder") if f"{folder}byteorder" in self._members else b"little"
        if order not in (b"little", b"big"):
            raise damaged(path, "its byte order is neither little nor big")
        content, storages = _unpickle(self._file, PickleBytes(self._whole(f"{folder}data.pkl")))
        places = {}
        for key, storage in storages.items():
            member = self._members.get(f"{folder}data/{key}")
            if member is None:
                raise damaged(path, f"it lacks the member data/{key}")
            if member.size < _byte_count(storage):
                raise damaged(path, f"the member data/{key} is shorter than its storage")
            places[key] = member
        return Saved(content, places, big_endian=order == b"big")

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
        start, path = self._data_start(member), self._file.path
        if member.flag_bits & ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise GptmapError(
                f"{path} is corrupt, encrypted, or compressed by another method than deflate.\n"
                "Use the file as torch saved it."
            )
        if start + member.compress_size > self._file.size:
            raise damaged(path, f"it ends within {member.filename}")
        file, size = self._file, member.file_size
        if member.compress_type == zipfile.ZIP_DEFLATED:
            file, start = InflatedFile(file, range(start, start + member.compress_size), size), 0
        elif size != member.compress_size:
            raise damaged(path, f"{member.filename} has two sizes")
        return StorageBytes(file, start, size, CheckedRange(file, start, size, member.CRC) if self._has_crcs else None)

    def _data_start(self, member: zipfile.ZipInfo) -> int:
        """The directory does not tell: torch pads only the local header."""
        if 0 <= member.header_offset <= self._file.size - LOCAL_HEADER.size:
            self._stream.seek(member.header_offset)
            signature, name_bytes, extra_bytes = LOCAL_HEADER.unpack(self._stream.read(LOCAL_HEADER.size))
            name = member.orig_filename.encode("utf-8" if member.flag_bits & UTF8_NAME else "cp437")
            if signature == ZIP_START and self._stream.read(name_bytes) == name:
                return int(self._stream.tell() + extra_bytes)
        raise damaged(self._file.path, f"{member.filename} is not where its directory says")
