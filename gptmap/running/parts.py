"""A plan's files while they are staged: filling them, checking them, sealing them."""

from __future__ import annotations

import ctypes
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Iterable, Mapping, Sequence

import numpy as np
from zlib_ng.zlib_ng import crc32

from gptmap.formats.checksum import file_crc32
from gptmap.formats.stored import ArraySpec
from gptmap.running.steps import FolderPlan, Step

FILE_OVERHEAD_BYTES = 4096
WRITE_BYTES = 2**18  # still in the cache after its checksum; whole bands take the kernel twice as long
FALLOCATE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Parts:
    def __init__(self, plan: FolderPlan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._paths = [folder / f"{index}.part" for index in range(len(plan.containers))]
        self._places = {
            name: (path, offset)
            for path, container in zip(self._paths, plan.containers)
            for name, offset in container.offsets.items()
        }

    def bytes_needed(self) -> int:
        """The disk space that is still to be taken."""
        containers, documents = self._plan.containers, self._plan.documents.values()
        total = sum(container.end for container in containers)
        total += sum(len(content) if isinstance(content, bytes) else content.stat().st_size for content in documents)
        taken = sum(_bytes_taken(path.stat()) for path in self._paths if path.exists())
        return total + FILE_OVERHEAD_BYTES * (len(containers) + len(documents)) - taken

    def interleaved(self, steps: Sequence[Step]) -> list[Step]:
        """An order in which threads mostly write to different files: the kernel lets one at a time into each."""
        return sorted(steps, key=lambda step: self._places[step.targets[0].name][1])

    def write(self, step: Step, bands: Iterable[Sequence[np.ndarray]]) -> dict[str, int]:
        """Put the step's arrays in their places, and return their checksums."""
        checksums = [0] * len(step.targets)
        with ExitStack() as stack:
            files = [stack.enter_context(self._open(target)) for target in step.targets]
            for arrays in bands:
                for index, (file, array) in enumerate(zip(files, arrays)):
                    checksums[index] = _write_checksummed(file, array, checksums[index])
        return {target.name: checksum for target, checksum in zip(step.targets, checksums)}

    def _open(self, target: ArraySpec) -> BinaryIO:
        path, offset = self._places[target.name]
        file = open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o666))  # noqa: SIM115
        _reserve(file, offset, target.nbytes)
        file.seek(offset)
        return file

    def holds(self, step: Step, checksums: Mapping[str, int]) -> bool:
        """Whether the step's bytes are on disk. A journal's word is not enough after a power cut."""
        for target in step.targets:
            path, offset = self._places[target.name]
            if target.name not in checksums or not path.exists():
                return False
            if file_crc32(path, offset, target.nbytes) != checksums[target.name]:
                return False
        return True

    def seal(self, checksums: Mapping[str, int]) -> dict[str, Path]:
        """Finish every file, and say what each is to be called."""
        files = {entry.name: entry.seal(path, checksums) for path, entry in zip(self._paths, self._plan.containers)}
        for index, (name, content) in enumerate(self._plan.documents.items()):
            files[name] = self._folder / f"document-{index}.part"
            if isinstance(content, bytes):
                files[name].write_bytes(content)
            else:
                shutil.copyfile(content, files[name])
        return files


def _bytes_taken(status: os.stat_result) -> int:
    return status.st_blocks * 512 if hasattr(status, "st_blocks") else status.st_size  # Windows leaves no holes


def _reserve(file: BinaryIO, offset: int, size: int) -> None:
    """Make writing cheaper on Linux. A failure does not matter, since the writes report a full disk.

    Not os.posix_fallocate: where the call is missing, as on older NFS, glibc reads and writes every block instead.
    """
    if hasattr(ctypes.pythonapi, "fallocate64"):
        FALLOCATE(("fallocate64", ctypes.pythonapi))(file.fileno(), 0, offset, size)


def _write_checksummed(file: BinaryIO, array: np.ndarray, checksum: int) -> int:
    """Write the array, and return the checksum continued over its bytes."""
    data = array.data.cast("B")
    room = WRITE_BYTES - file.tell() % WRITE_BYTES  # aligned pieces get large pages of the file cache
    while data:
        piece, data, room = data[:room], data[room:], WRITE_BYTES
        checksum = crc32(piece, checksum)
        file.write(piece)
    return checksum
