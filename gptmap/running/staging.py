"""Building a folder beside its destination, and committing it by renaming."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import stat
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Mapping

from gptmap.errors import GptmapError, GptmapWarning, warn
from gptmap.running.claim import Claim
from gptmap.running.flushing import background_flushes, flush_folder
from gptmap.running.leftovers import Leftovers, sort_leftovers

AT_FDCWD, RENAME_EXCHANGE = -100, 2
LONGEST_NAME = 200


class Staging:
    """The hidden folder in which one destination is built: `lock`, fill `folder`, `commit`, and `remove`.

    Files get their real names only at the commit, so that leftovers never look like a checkpoint.
    Both folders are made with `mode`, less the umask.
    """

    def __init__(self, destination: Path, sync: bool = True, mode: int = 0o777) -> None:
        name = os.fsencode(destination.name)
        stem = destination.name if len(name) <= LONGEST_NAME else hashlib.sha256(name).hexdigest()
        self.destination, self.sync, self._mode = destination, sync, mode
        self.folder = destination.with_name(f".{stem}.gptmap-partial")
        self._claim = Claim(self.folder, mode)
        # Named after the run, so that what an earlier one could not delete is not in the way.
        self._new, self._old = (self.folder / f"{age}.{self._claim.token}" for age in ("new", "old"))
        self.is_locked = False

    def check_folder(self) -> None:
        """Refuse a partial folder that gptmap did not make."""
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
        """Claim the destination."""
        self.check_folder()
        missing = [folder for folder in self.destination.parents if not folder.exists()]
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        self._flush_folders(folder.parent for folder in missing)
        try:
            self.is_locked = True
            rival = self._claim.stake()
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
        """An earlier run may have left the folder more open than this run's files may be."""
        mode = stat.S_IMODE(self.folder.stat().st_mode)
        if mode & 0o777 & ~self._mode:
            with suppress(OSError):  # some file systems have no permissions to change
                self.folder.chmod(mode & (self._mode | 0o7000))

    def new_scratch_folder(self) -> Path:
        """For a caller that has other programs write its files."""
        folder = self.folder / f"files.{self._claim.token}"
        folder.mkdir()
        return folder

    def check_still_locked(self) -> None:
        """Locks that hold on one host only, as some mounts have them, let another host take a run for dead."""
        if self.is_locked and not self._claim.stands:
            raise GptmapError(f"Another gptmap run has taken {self.folder} over, or it was deleted.")

    def unlock(self) -> None:
        if self.is_locked:
            self.is_locked = False
            with suppress(OSError):  # the folder may hold work to resume, or the next run may have moved in already
                self._claim.withdraw()
                self.folder.rmdir()

    def clear(self) -> None:
        """Delete the scratch files, of this run or an earlier one."""
        for path in self._leftovers().files:
            if path != self._claim.lock_path:
                path.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete the partial folder, and the replaced output in it. The outcome is decided, so a failure only warns."""
        try:
            if self._claim.stands and not self._displaced_output():
                failure = self._delete_folders()
                self.clear()
                if failure:
                    raise failure
        except OSError as error:
            _warn_only(f"{error.filename or self.folder} could not be deleted: {error.strerror}. Delete {self.folder}.")
        finally:
            self.unlock()

    def commit(self, files: Mapping[str, Path]) -> None:
        """Move the staged files to these names in the destination, all at once."""
        self.flush(files.values())
        self.arrange(files)
        self.swap()

    def flush(self, paths: Iterable[Path]) -> None:
        """Flush these files, and the files in these folders."""
        if self.sync:
            with background_flushes() as flush:
                for path in paths:
                    files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
                    for file in files:
                        flush(file)

    def arrange(self, files: Mapping[str, Path]) -> None:
        """Give the files their names, in a folder that is still hidden."""
        self.check_still_locked()
        self._new.mkdir(self._mode)
        for name, staged in files.items():
            (self._new / name).parent.mkdir(parents=True, exist_ok=True)
            staged.rename(self._new / name)
        self._flush_folders(Path(folder) for folder, _, _ in os.walk(self._new, topdown=False))

    def swap(self) -> None:
        """Put the arranged folder in the destination's place. If this raises, the old one is still there."""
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
        """Delete as much as can be, and return a failure if there is one."""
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
        """An output whose replacement stopped between the two renames. Later, it may be half deleted."""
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
    """An exception would say that the old output is in place, so a filter may not make this warning one."""
    try:
        warn(message)
    except GptmapWarning as warning:
        warnings.showwarning(warning, GptmapWarning, __file__, 0)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically; False where the system or the file system (NFS, for one) cannot."""
    try:
        renameat2 = ctypes.CDLL(None).renameat2
    except (AttributeError, OSError, TypeError):  # only Linux has it, and Windows has no library without a name
        return False
    return bool(renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0)
