"""Building a folder beside its destination, and committing it by renaming."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Mapping

from gptmap.errors import GptmapError

AT_FDCWD, RENAME_EXCHANGE = -100, 2
LONGEST_NAME = 200


class Staging:
    """The hidden folder in which one destination is built.

    Files get their real names only at the commit, so that leftovers never look like a checkpoint.
    """

    def __init__(self, destination: Path) -> None:
        name = os.fsencode(destination.name)
        stem = destination.name if len(name) <= LONGEST_NAME else hashlib.sha256(name).hexdigest()
        self.destination = destination
        self.folder = destination.with_name(f".{stem}.gptmap-partial")
        self._lock_path, self._new, self._old = (self.folder / part for part in ("lock", "new", "old"))
        self._lock: int | None = None

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    def lock(self) -> None:
        """Claim the destination. The kernel frees the lock of a killed process."""
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        # The second test catches a run that finished, and removed the file, between our open and our lock.
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), self._lock_path.stat()):
                self._lock = descriptor
        if self._lock is None:
            os.close(descriptor)
            raise GptmapError(f"Another gptmap run is writing {self.destination}. Wait for it, or choose another path.")
        self._restore()
        for leftover in (self._new, self._old):
            shutil.rmtree(leftover, ignore_errors=True)

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def clear(self) -> None:
        self._restore()
        for entry in self.folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry != self._lock_path:
                entry.unlink()

    def remove(self) -> None:
        self.clear()
        self._lock_path.unlink()
        self.unlock()  # NFS keeps an open file's entry
        with suppress(OSError):  # the next run may have moved in already
            self.folder.rmdir()

    def commit(self, files: Mapping[str, Path]) -> None:
        """Move the staged files to these names in the destination, all at once."""
        for name, staged in files.items():
            (self._new / name).parent.mkdir(parents=True, exist_ok=True)
            staged.rename(self._new / name)
        if not self.destination.exists():
            self._new.rename(self.destination)
        elif not _exchange(self._new, self.destination):
            self.destination.rename(self._old)
            self._new.rename(self.destination)

    def _restore(self) -> None:
        """Put back an output whose replacement stopped between the two renames."""
        if self._old.exists() and not self.destination.exists():
            self._old.rename(self.destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically; False where the system or the file system (NFS, for one) cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(second))
