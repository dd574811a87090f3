"""Building an output in a hidden folder beside its destination, and committing it by renaming that folder."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterable, Iterator, Mapping

from gptmap.errors import GptmapError, GptmapWarning, warn

CLAIM = re.compile(r"(?P<token>[0-9a-f]{16})\.(?P<process>[0-9]{1,9})\.(?P<host>.*)\.claim")
LOCK = re.compile(r"[0-9a-f]{16}\.lock")
ATTEMPTS = 5
LONGEST_PAUSE_MS = 50

THREADS = 8  # they only wait, and flushes that overlap share one commit of the file system's journal
NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)

SCRATCH_FILE = re.compile(r"fingerprint|stop|journal\.[0-9]+|(document-)?[0-9]+\.(part|sealed)")
RUN_FOLDER = re.compile(r"(files|new|old)\.[0-9a-f]{16}")
# What file systems leave of open files that were deleted, and what Finder leaves. Neither deleted nor an obstacle.
SYSTEM_FILE = re.compile(r"\.nfs[0-9a-fA-F.]+|\.fuse_hidden[0-9a-f]+|\.DS_Store|\._.*")

AT_FDCWD = -100
RENAME_EXCHANGE = 2
LONGEST_NAME = 200


class Claim:
    """A marker file that keeps two runs from writing the same output, even on a file system without locks.

    A run creates its marker and then looks for others, so of two runs at least one sees the other. Where file locks
    work, each run also holds a lock that ends when it dies, so any host can tell whether it is alive. Without them,
    only its own host can tell, from its process id.
    """

    def __init__(self, folder: Path, mode: int = 0o777) -> None:
        self.token = secrets.token_hex(8)
        self._mode = mode
        self._folder = folder
        self._host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
        self._path = folder / f"{self.token}.{os.getpid()}.{self._host}.claim"
        self.lock_path = folder / f"{self.token}.lock"
        self._locks = ExitStack()
        self._has_lock = False

    @property
    def is_held(self) -> bool:
        """Whether this run's marker file still exists. Another run removes it if it believes that this run has died."""
        return self._path.exists()

    def acquire(self) -> Path | None:
        """Create this run's marker file.

        If another run is writing the same output, return that run's marker instead.
        """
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
            self._locks.close()  # first, since NFS keeps the entry of an open file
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
    """Lock an existing file with `flock`. Return False if another process holds the lock, or if locks do not work."""
    try:
        with ExitStack() as stack:
            fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            locks.push(stack.pop_all())
    except OSError:
        return False
    return True


def _is_locked(path: Path) -> bool:
    with ExitStack() as locks:
        return not _lock(path, locks)


def _may_be_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


@contextmanager
def background_flushes() -> Iterator[Callable[[Path], None]]:
    """Provide a function that starts flushing a file to the disk. When the block ends, wait for all the flushes."""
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
    with open(path, "rb", buffering=0) as file:
        _fsync(file.fileno())


def flush_folder(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # the folder may be written but not listed
        return
    try:
        _fsync(descriptor)
        if sys.platform == "darwin":  # its fsync stops at the drive's cache; this empties that, for earlier files too
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in NOT_OFFERED:
            raise


@dataclass
class Leftovers:
    files: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # each "new" before its "old"
    foreign: list[Path] = field(default_factory=list)


def sort_leftovers(folder: Path) -> Leftovers:
    """Sort the contents of a staging folder into gptmap's files, gptmap's folders, and everything else."""
    leftovers = Leftovers()
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except FileNotFoundError:
        return leftovers
    for entry in entries:
        path = folder / entry.name
        is_file = entry.is_file(follow_symlinks=False)
        if is_file and _is_own_file(entry.name):
            leftovers.files.append(path)
        elif entry.is_dir(follow_symlinks=False) and RUN_FOLDER.fullmatch(entry.name):
            leftovers.folders.append(path)
        elif not (is_file and _is_harmless(entry.name)) and os.path.lexists(path):
            leftovers.foreign.append(path)
    return leftovers


def _is_own_file(name: str) -> bool:
    return bool(SCRATCH_FILE.fullmatch(name) or LOCK.fullmatch(name))


def _is_harmless(name: str) -> bool:
    return bool(CLAIM.fullmatch(name) or SYSTEM_FILE.fullmatch(name))


class Staging:
    """The hidden folder in which an output is built. Call `lock`, fill `folder`, then call `commit` and `remove`.

    Files get their real names only at the commit, so that leftovers never look like a checkpoint. This folder and the
    final one get the permissions `mode`, less the umask.
    """

    def __init__(self, destination: Path, sync: bool = True, mode: int = 0o777) -> None:
        name = os.fsencode(destination.name)
        stem = destination.name if len(name) <= LONGEST_NAME else hashlib.sha256(name).hexdigest()
        self.destination = destination
        self.sync = sync
        self._mode = mode
        self.folder = destination.with_name(f".{stem}.gptmap-partial")
        self._claim = Claim(self.folder, mode)
        # Named after the run, so that what an earlier one could not delete is not in the way.
        self._new, self._old = (self.folder / f"{age}.{self._claim.token}" for age in ("new", "old"))
        self.is_locked = False
        self._made_parents: list[Path] = []  # the innermost first

    def check_folder(self) -> None:
        """Refuse to use the hidden staging folder if something that gptmap did not make is at its path."""
        if self.folder.is_symlink():
            obstacle = "is a symbolic link"
        elif self.folder.is_file():
            obstacle = "is a file"
        elif foreign := self._leftovers().foreign:
            obstacle = f"holds {foreign[0].name}, which is not gptmap's"
        else:
            return
        raise GptmapError(
            f"The output is built in {self.folder}, but that {obstacle}.\nMove it away, or choose another output path."
        )

    def lock(self) -> None:
        """Claim the destination for this run, and clean up after any run that was killed."""
        self.check_folder()
        self._made_parents = [folder for folder in self.destination.parents if not folder.exists()]
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        self._flush_folders(folder.parent for folder in self._made_parents)
        try:
            self.is_locked = True
            rival = self._claim.acquire()
            if rival:
                raise GptmapError(
                    f"Another gptmap run is writing {self.destination}. Wait for it, or choose another path.\n"
                    f"If you are sure that it has ended, delete {rival}."
                )
            self._restore()
            self._delete_folders()
            self._narrow()
        except BaseException:
            self.unlock()
            raise

    def _narrow(self) -> None:
        """Tighten the staging folder's permissions, in case an earlier run created it with more open ones."""
        mode = stat.S_IMODE(self.folder.stat().st_mode)
        if mode & 0o777 & ~self._mode:
            with suppress(OSError):  # some file systems have no permissions to change
                self.folder.chmod(mode & (self._mode | 0o7000))

    def new_scratch_folder(self) -> Path:
        """Make a folder inside the staging folder, into which other libraries can write the output's files."""
        folder = self.folder / f"files.{self._claim.token}"
        folder.mkdir()
        return folder

    def check_still_locked(self) -> None:
        """Refuse to go on if another run has taken over the staging folder.

        That can happen on a network file system whose locks are not shared between hosts.
        """
        if self.is_locked and not self._claim.is_held:
            raise GptmapError(f"Another gptmap run has taken {self.folder} over, or it was deleted.")

    def unlock(self) -> None:
        if self.is_locked:
            self.is_locked = False
            with suppress(OSError):  # the folder may hold work to resume, or the next run may have moved in already
                self._claim.withdraw()
                self.folder.rmdir()
                for parent in self._made_parents:  # they are empty only if nothing was committed
                    parent.rmdir()

    def clear(self) -> None:
        """Delete the temporary files in the staging folder, including those of an earlier run."""
        for path in self._leftovers().files:
            if path != self._claim.lock_path:
                path.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete the staging folder, including the old output that was replaced. A failure only gives a warning."""
        try:
            if self._claim.is_held and not self._displaced_output():
                failure = self._delete_folders()
                self.clear()
                if failure:
                    raise failure
        except OSError as error:
            _warn_only(f"{error.filename or self.folder} could not be deleted: {error.strerror}. Delete {self.folder}.")
        finally:
            self.unlock()

    def commit(self, files: Mapping[str, Path]) -> None:
        """Move the temporary files to their final names in the destination, all at once."""
        self.flush(files.values())
        self.arrange(files)
        self.swap()

    def flush(self, paths: Iterable[Path]) -> None:
        """Flush files to the disk. For a folder, flush the files in it."""
        if self.sync:
            with background_flushes() as flush:
                for path in paths:
                    files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
                    for file in files:
                        flush(file)

    def arrange(self, files: Mapping[str, Path]) -> None:
        """Move the temporary files to their final names, inside a folder that is still hidden."""
        self.check_still_locked()
        self._new.mkdir(self._mode)
        for inner in set(map(os.path.dirname, files)):
            (self._new / inner).mkdir(parents=True, exist_ok=True)
        for name, staged in files.items():
            staged.rename(self._new / name)
        self._flush_folders(Path(folder) for folder, _, _ in os.walk(self._new, topdown=False))

    def swap(self) -> None:
        """Move the finished folder to the destination. If this raises, the old destination is still there."""
        try:
            if not self.destination.exists():
                self._new.rename(self.destination)
            elif not _exchange(self._new, self.destination):
                self.destination.rename(self._old)
                self._new.rename(self.destination)
        except BaseException:
            has_moved = not self._new.exists() and self.destination.exists()  # NFS can rename, and report a failure
            if not has_moved:
                self._restore()
                raise
        try:
            self._flush_folders([self.destination.parent])
        except OSError as error:
            _warn_only(f"{self.destination} is in place, but a power cut may undo that: {error.strerror}.")

    def _flush_folders(self, folders: Iterable[Path]) -> None:
        if self.sync:
            for folder in folders:
                flush_folder(folder)

    def _leftovers(self) -> Leftovers:
        return sort_leftovers(self.folder)

    def _delete_folders(self) -> OSError | None:
        """Delete the folders that runs have left in the staging folder. Return an error instead of raising it."""
        failure = None
        for folder in self._leftovers().folders:
            try:
                shutil.rmtree(folder)
            except OSError as error:
                shutil.rmtree(folder, ignore_errors=True)
                if folder.exists():
                    failure = OSError(error.errno, error.strerror, str(folder))
        return failure

    def _displaced_output(self) -> Path | None:
        """Return the previous output, if a run was killed while replacing it and left it in the staging folder."""
        if not self.destination.exists():
            for folder in self._leftovers().folders:
                age, _, token = folder.name.partition(".")
                if age == "old" and folder.with_name(f"new.{token}").exists():
                    return folder
        return None

    def _restore(self) -> None:
        displaced = self._displaced_output()
        if displaced:
            try:
                displaced.rename(self.destination)
            except OSError as error:
                raise GptmapError(
                    f"The old output is in {displaced}, and cannot be moved back: {error.strerror}.\n"
                    f"Rename it to {self.destination}."
                ) from error


def _warn_only(message: str) -> None:
    """Give a warning that no filter can turn into an exception.

    The output is already in place, and an exception would wrongly suggest that nothing was written.
    """
    try:
        warn(message)
    except GptmapWarning as warning:
        warnings.showwarning(warning, GptmapWarning, __file__, 0)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Return False if the system cannot do that, as on NFS."""
    try:
        renameat2 = ctypes.CDLL(None).renameat2
    except AttributeError:  # only Linux has it
        return False
    return bool(renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0)
