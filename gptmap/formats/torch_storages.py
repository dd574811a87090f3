"""The bytes of a torch file's storages, read in any order once their CRC is checked."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
import zipfile
from abc import ABC, abstractmethod
from collections import deque
from contextlib import contextmanager
from typing import IO, BinaryIO, ContextManager, Iterator, NamedTuple, cast

from gptmap.formats.archive import open_archive
from gptmap.formats.checksum import file_crc32
from gptmap.formats.diagnosis import damaged
from gptmap.formats.source_file import SourceFile

INFLATE_BYTES = 2**20
KEPT_SCRATCH_FILES = 4  # a thread works on one weight at a time, which may be fused from three


class Place(NamedTuple):
    stream: BinaryIO
    start: int


class StorageBytes(ABC):
    def __init__(self, file: SourceFile, size: int) -> None:
        self.file, self.size = file, size
        self._lock = threading.Lock()

    @abstractmethod
    def open(self) -> ContextManager[Place]:
        """Where the checked bytes lie. The stream is the caller's alone."""


class PlainBytes(StorageBytes):
    """Bytes that lie in the file as they are. `crc` is None if the file records none."""

    def __init__(self, file: SourceFile, size: int, start: int, crc: int | None = None) -> None:
        super().__init__(file, size)
        self.start, self._unchecked_crc = start, crc

    def check(self) -> None:
        with self._lock:
            if self._unchecked_crc is None:
                return
            if file_crc32(self.file.path, self.start, self.size) != self._unchecked_crc:
                self.file.check_unchanged()
                raise damaged(self.file.path, "bad CRC-32")
            self._unchecked_crc = None

    @contextmanager
    def open(self) -> Iterator[Place]:
        self.check()
        with self.file.open() as stream:
            yield Place(stream, self.start)


class RecentScratch(threading.local):
    """Keeps open the scratch files that this thread used last. The others vanish."""

    def __init__(self) -> None:
        self._files: deque[_Scratch] = deque(maxlen=KEPT_SCRATCH_FILES)

    def keep(self, scratch: _Scratch) -> None:
        if scratch in self._files:
            self._files.remove(scratch)
        self._files.append(scratch)


class _Scratch:
    def __init__(self) -> None:
        self.stream = cast(BinaryIO, tempfile.TemporaryFile())  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self.stream.close)


class DeflatedBytes(StorageBytes):
    """A compressed member can only be read from its start, so it is inflated into a scratch file."""

    def __init__(self, file: SourceFile, member: zipfile.ZipInfo, recent: RecentScratch) -> None:
        super().__init__(file, member.file_size)
        self._member, self._recent = member, recent
        self._inflated: weakref.ref[_Scratch] | None = None

    @contextmanager
    def open(self) -> Iterator[Place]:
        with self._lock:
            scratch = self._inflated() if self._inflated else None
            if scratch is None:
                scratch = _Scratch()
                self._inflate(scratch.stream)
                self._inflated = weakref.ref(scratch)
            self._recent.keep(scratch)
            yield Place(scratch.stream, 0)

    def _inflate(self, scratch: IO[bytes]) -> None:
        for chunk in self._chunks():
            if chunk == bytes(len(chunk)):  # as a hole, so that a small file of many zeros takes no space
                scratch.seek(len(chunk), os.SEEK_CUR)
            else:
                scratch.write(chunk)
        if scratch.tell() != self.size:
            raise damaged(self.file.path, f"{self._member.filename} is shorter than it claims")
        scratch.truncate()

    def _chunks(self) -> Iterator[bytes]:
        """Apart from the writing, so that a full disk is not taken for a damaged archive. zipfile checks the CRC."""
        try:
            with open_archive(self.file.path) as archive, archive.open(self._member) as stream:
                yield from iter(lambda: stream.read(INFLATE_BYTES), b"")
        finally:  # a change explains any other failure
            self.file.check_unchanged()
