"""Getting files and folders onto the disk, so that they survive a power cut."""

from __future__ import annotations

import errno
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator

THREADS = 8  # they only wait, and flushes that overlap share one commit of the file system's journal
NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


@contextmanager
def background_flushes() -> Iterator[Callable[[Path], None]]:
    """Gives a function that starts to flush a file. The block's end waits for all, and raises the first failure."""
    flushes: list[Future[None]] = []
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            yield lambda path: flushes.append(pool.submit(_flush_file, path))
            for flush in flushes:
                flush.result()
        finally:
            for flush in flushes:
                flush.cancel()


def _flush_file(path: Path) -> None:
    with open(path, "r+b", buffering=0) as file:  # Windows flushes only what is open for writing
        _fsync(file.fileno())


def flush_folder(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # any folder on Windows; elsewhere, one that may be written but not listed
        return
    try:
        _fsync(descriptor)
        if sys.platform == "darwin":  # its fsync stops at the drive's cache; this empties that, for earlier files too
            with suppress(ImportError, OSError):
                import fcntl

                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in NOT_OFFERED:
            raise
