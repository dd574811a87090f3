"""Writing one process's share of the output arrays into temporary files, with a progress log for resuming."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import shutil
import threading
from contextlib import ExitStack, suppress
from numbers import Number
from pathlib import Path
from typing import BinaryIO, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
from zlib_ng.zlib_ng import crc32

from gptmap.execution.executor import Executor
from gptmap.execution.staging import Staging, background_flushes
from gptmap.execution.steps import FolderPlan, ReadingCheck, Step
from gptmap.formats.stored import ArraySpec, file_crc32
from gptmap.kinds import Arguments
from gptmap.progress import Progress
from gptmap.results.conversion import Share
from gptmap.version import __version__

ENTRY = re.compile(r"^([0-9a-f]{8}) (\S+)\n", re.MULTILINE)  # a torn last line does not match

FILE_OVERHEAD_BYTES = 4096
WRITE_BYTES = 2**19  # still in the cache after its checksum; whole bands take the kernel twice as long
FALLOCATE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)

EARLY_FLUSH_BYTES = 2**20  # smaller arrays wait for their file's last flush


class Fingerprint(NamedTuple):
    """A digest of a conversion's source files, its options and gptmap's version.

    A resumed run must have the same one.
    """

    shared: str  # the same on every host
    inodes: str  # some network file systems number files anew on each host

    @classmethod
    def of(cls, plan: FolderPlan, request: Arguments) -> Fingerprint:
        """Compute a hash of a conversion's input and options, so that only an identical conversion is resumed."""
        inodes = []
        files = []
        for file in plan.origin.files:
            inode, *size_and_times = file.signature
            inodes.append(inode)
            files.append((str(file.path.resolve()), size_and_times))
        facts = (
            __version__,
            {name: _comparable(value) for name, value in request.items()},
            plan.settings,
            files,
            [(step.source, step.targets) for step in plan.steps],
            [container.name for container in plan.containers],
            [(name, content if isinstance(content, bytes) else None) for name, content in plan.documents.items()],
        )
        return cls(_digest(facts), _digest(inodes))


def _comparable(argument: object) -> object:
    """Return an argument in a form that is the same in every process. A live object is reduced to its class name."""
    if isinstance(argument, (str, os.PathLike)):
        path = os.path.expanduser(argument)
        return os.path.realpath(path) if os.path.exists(path) else path
    if isinstance(argument, (list, tuple)):
        return [_comparable(item) for item in argument]
    return argument if argument is None or isinstance(argument, Number) else type(argument).__name__


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Journal:
    """A record of the arrays that are finished, with their checksums, from which a run can resume.

    Each rank has its own file, because NFS cannot append atomically.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        self._own = folder / f"journal.{rank}"
        self._lock = threading.Lock()
        self._fingerprint = folder / "fingerprint"

    def begin(self, fingerprint: Fingerprint) -> None:
        self._fingerprint.write_text(" ".join(fingerprint))

    def begun_with(self) -> Fingerprint | None:
        text = self._fingerprint.read_text("ascii", errors="replace") if self._fingerprint.exists() else ""
        shared, _, inodes = text.partition(" ")
        return Fingerprint(shared, inodes) if text else None

    def record(self, checksums: Mapping[str, int]) -> None:
        with self._lock, open(self._own, "a", encoding="utf-8") as file:
            file.writelines(f"{checksum:08x} {name}\n" for name, checksum in checksums.items())

    def checksums(self) -> dict[str, int]:
        texts = (path.read_text("utf-8", errors="replace") for path in self._folder.glob("journal.*"))
        return {name: int(checksum, 16) for text in texts for checksum, name in ENTRY.findall(text)}


class StagedFiles:
    """The output's files while they are written in the staging folder."""

    def __init__(self, plan: FolderPlan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._paths = [folder / f"{index}.part" for index in range(len(plan.containers))]
        self._places = {
            name: (path, offset)
            for path, container in zip(self._paths, plan.containers)
            for name, offset in container.offsets.items()
        }

    def bytes_needed(self) -> int:
        """Return how much more disk space the output needs."""
        containers = self._plan.containers
        documents = self._plan.documents.values()
        total = sum(container.end for container in containers)
        total += sum(len(content) if isinstance(content, bytes) else content.stat().st_size for content in documents)
        taken = sum(path.stat().st_blocks * 512 for path in self._paths if path.exists())
        return total + FILE_OVERHEAD_BYTES * (len(containers) + len(documents)) - taken

    def files_of(self, steps: Sequence[Step]) -> set[Path]:
        return {self._places[target.name][0] for step in steps for target in step.targets}

    def interleaved(self, steps: Sequence[Step]) -> list[Step]:
        """Order the weights so that threads mostly write to different files, which is faster on Linux."""
        return sorted(steps, key=lambda step: self._places[step.targets[0].name][1])

    def write(self, step: Step, bands: Iterable[Sequence[np.ndarray]]) -> dict[str, int]:
        """Write one weight's arrays at their offsets in the output files, and return their checksums."""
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
        """Whether a weight is completely on the disk, judged by reading it back and checking its CRC.

        The run's progress log is not enough, because a power cut can lose data that it lists as written.
        """
        for target in step.targets:
            path, offset = self._places[target.name]
            if target.name not in checksums or not path.exists():
                return False
            if file_crc32(path, offset, target.nbytes) != checksums[target.name]:
                return False
        return True

    def seal(self, checksums: Mapping[str, int]) -> dict[str, Path]:
        """Finish the output by writing each file's headers, and the small files such as configs.

        Return a dict from each file's final name to its temporary path.
        """
        files = {entry.name: entry.seal(path, checksums) for path, entry in zip(self._paths, self._plan.containers)}
        for index, (name, content) in enumerate(self._plan.documents.items()):
            files[name] = self._folder / f"document-{index}.part"
            if isinstance(content, bytes):
                files[name].write_bytes(content)
            else:
                shutil.copyfile(content, files[name])
        return files


def _reserve(file: BinaryIO, offset: int, size: int) -> None:
    """Preallocate space in a file, which makes writing faster on Linux. A failure is ignored.

    os.posix_fallocate is avoided. On a file system that cannot preallocate, such as older NFS, it reads and writes
    every block.
    """
    if size > WRITE_BYTES and hasattr(ctypes.pythonapi, "fallocate64"):
        FALLOCATE(("fallocate64", ctypes.pythonapi))(file.fileno(), 0, offset, size)


def _write_checksummed(file: BinaryIO, array: np.ndarray, checksum: int) -> int:
    """Write an array to the file. Update the CRC-32 `checksum` with its bytes, and return the result."""
    data = array.data.cast("B")
    room = WRITE_BYTES - file.tell() % WRITE_BYTES  # aligned pieces get large pages of the file cache
    while data:
        piece = data[:room]
        data = data[room:]
        room = WRITE_BYTES
        checksum = crc32(piece, checksum)
        file.write(piece)
    return checksum


class ShareWriter:
    """Writes one process's share of the output arrays, and logs each finished one so that a run can be resumed."""

    def __init__(
        self, plan: FolderPlan, steps: Sequence[Step], staging: Staging, journal: Journal, progress: Progress | None
    ) -> None:
        self.steps = steps
        self._staging = staging
        self._journal = journal
        self._progress = progress
        self.parts = StagedFiles(plan, staging.folder)
        self.checksums: dict[str, int] = {}
        self._stop_sign = staging.folder / "stop"
        self._written: list[Step] = []
        self._done = 0
        self._total = sum(step.nbytes for step in steps)
        self._lock = threading.Lock()

    def write(self, executor: Executor, probe: ReadingCheck | None) -> Share:
        """Write each array that an earlier run has not finished. Large arrays are flushed in the background."""
        earlier = self._journal.checksums()

        def work(step: Step) -> None:
            self._staging.check_still_locked()
            if self._stop_sign.exists():
                return
            if self.parts.holds(step, earlier):
                finished = {target.name: earlier[target.name] for target in step.targets}
            else:
                finished = self.parts.write(step, executor.bands(step))
                self._journal.record(finished)
                self._written.append(step)
            if self._staging.sync and step.nbytes >= EARLY_FLUSH_BYTES:
                for file in self.parts.files_of([step]):
                    flush(file)
            self._count(step, finished)

        with background_flushes() as flush:
            executor.run(self.parts.interleaved(self.steps), work, probe)
        return Share(sum(len(step.targets) for step in self._written), sum(step.nbytes for step in self._written))

    def flush(self) -> None:
        """Flush this rank's files to the disk.

        Each rank must do that itself, since a host flushes only its own cache.
        """
        self._staging.flush(self.parts.files_of(self.steps))

    def stop_all(self) -> None:
        """Tell every MPI rank to skip the weights that it has not yet begun to write."""
        with suppress(OSError):  # on a full disk, they will fail by themselves
            self._stop_sign.touch()

    def let_all_run(self) -> None:
        self._stop_sign.unlink(missing_ok=True)

    def _count(self, step: Step, checksums: dict[str, int]) -> None:
        with self._lock:
            self.checksums.update(checksums)
            self._done += step.nbytes
            if self._progress:
                self._progress(self._done, self._total)
