"""Keeping two runs out of one folder, on file systems with locks and without.

A run puts a claim into the folder and then looks for others, so of two runs at least one sees its rival. What is left
is to tell a living rival from a killed one. Where there are locks, each run holds one beside its claim, and the kernel
frees it when the run dies, on any host. Without them only the rival's own host can tell, by its process id.
"""

from __future__ import annotations

import os
import re
import secrets
import socket
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

CLAIM = re.compile(r"(?P<token>[0-9a-f]{16})\.(?P<process>[0-9]{1,9})\.(?P<host>.*)\.claim")
LOCK = re.compile(r"[0-9a-f]{16}\.lock")
ATTEMPTS, LONGEST_PAUSE_MS = 5, 50


class Claim:
    def __init__(self, folder: Path, mode: int = 0o777) -> None:
        self.token, self._mode = secrets.token_hex(8), mode
        self._folder, self._host = folder, re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
        self._path = folder / f"{self.token}.{os.getpid()}.{self._host}.claim"
        self.lock_path = folder / f"{self.token}.lock"
        self._locks, self._has_lock = ExitStack(), False

    @property
    def stands(self) -> bool:
        """False also once somebody has taken this run for dead, and removed its claim."""
        return self._path.exists()

    def stake(self) -> Path | None:
        """Claim the folder, or return the file of the run that has it."""
        for _ in range(ATTEMPTS - 1):
            with suppress(FileNotFoundError):  # a run that finished took the folder with it
                if self._try() is None:
                    return None
            time.sleep(secrets.randbelow(LONGEST_PAUSE_MS) / 1000)  # runs that start together have both stepped back
        return self._try()

    def withdraw(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
        finally:
            self._locks.close()  # first, since NFS keeps the entry of an open file and Windows refuses to remove it
        self.lock_path.unlink(missing_ok=True)

    def _try(self) -> Path | None:
        self._folder.mkdir(self._mode, exist_ok=True)
        self.lock_path.touch()
        self._has_lock = _lock(self.lock_path, self._locks)
        if not self._has_lock:
            self.lock_path.unlink(missing_ok=True)
        self._path.touch()
        others = [path for path in self._folder.iterdir() if path != self._path]
        for path in others:
            if self._is_living_rival(path):
                self.withdraw()
                return path
        for path in others:
            if CLAIM.fullmatch(path.name):
                path.unlink(missing_ok=True)
        return None

    def _is_living_rival(self, path: Path) -> bool:
        rival = CLAIM.fullmatch(path.name)
        if not rival:
            return False
        its_lock = self._folder / f"{rival['token']}.lock"
        if self._has_lock and its_lock.exists():
            return _is_locked(its_lock)
        return rival["host"] != self._host or _may_be_running(int(rival["process"]))


def _lock(path: Path, locks: ExitStack) -> bool:
    """Take the kernel's lock on a file that exists. False if it is taken, or if there are no such locks.

    Without them filelock may settle for a marker file, which most of its versions give up on because the file exists.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(soft file lock|SoftFileLock)")
        import filelock

        lock = filelock.FileLock(str(path))
        try:
            lock.acquire(timeout=0)
        except (OSError, NotImplementedError):  # its versions differ in which means "taken" and which "no locks here"
            return False
    if isinstance(lock, filelock.SoftFileLock):
        lock.release()
        return False
    locks.callback(lock.release)
    return True


def _is_locked(path: Path) -> bool:
    with ExitStack() as locks:
        return not _lock(path, locks)


def _may_be_running(process: int) -> bool:
    if os.name != "posix":  # on Windows, signal 0 is Ctrl-C
        return True
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
