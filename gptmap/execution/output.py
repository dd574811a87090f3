"""Running a plan into a folder, so that the result is complete or absent."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Callable, Iterator, Mapping

from gptmap.errors import GptmapError, option, os_errors
from gptmap.execution.executor import Executor
from gptmap.execution.ranks import CTRL_C, ENDING, MpiGroup, ProcessGroup, held
from gptmap.execution.staging import Staging
from gptmap.execution.steps import FolderPlan
from gptmap.execution.writer import Fingerprint, Journal, ShareWriter
from gptmap.formats.source_file import SourceFile
from gptmap.kinds import Arguments, PathLike
from gptmap.model.logical import Origin
from gptmap.progress import Progress, reporting
from gptmap.results.conversion import Conversion, PlanRow, Share


@dataclass
class Output:
    """The folder that a function is to write. Plan within `planning`, and then call `write`."""

    out: PathLike
    request: Arguments  # the function's other arguments
    why_no_checkpoint: Callable[[Path], str]  # empty for a folder that may be replaced
    overwrite: bool = False
    dry_run: bool = False
    resume: bool = False
    sync: bool = True
    jobs: int | None = None
    mpi: bool = False
    progress: Progress | bool | None = None

    @contextmanager
    def planning(self) -> Iterator[None]:
        """A failure in this block is shared by all ranks, which would otherwise wait for one another for ever."""
        with ExitStack() as stack:
            stack.enter_context(held(CTRL_C if self.mpi else ()))
            stack.enter_context(os_errors())
            self._group = MpiGroup() if self.mpi else ProcessGroup()
            with self._group.together():
                if not os.fspath(self.out):
                    raise GptmapError("The output path is empty.")
                self.destination = Path(os.path.realpath(os.path.expanduser(self.out)))
                self._executor = Executor(self.jobs)
                yield
            self._until_written = stack.pop_all()

    def write(self, plan: FolderPlan) -> Conversion:
        """Return with the new output in place, or raise with the old one."""
        group = self._group
        with self._until_written, reporting(self.progress) as progress:
            with group.together():
                # A file that is only copied belongs to the source as much as its weights do.
                copied = [SourceFile(content) for content in plan.documents.values() if isinstance(content, Path)]
                job = FolderJob(replace(plan, origin=plan.origin.including(*copied)), self, group, progress)
            with group.together():
                if self.dry_run:
                    job.check_space()
                elif group.leads:
                    for check in plan.checks:
                        check()
            shares = () if self.dry_run else tuple(job.run(self._executor))
            rows = tuple(
                PlanRow(step.source, target.name, target.shape, target.dtype, step.split)
                for step in plan.steps
                for target in step.targets
            )
            total = sum(step.nbytes for step in plan.steps)
            return Conversion(self.destination, plan.description, rows, total, shares, self.dry_run, plan.scripts)

    def check_replaceable(self) -> None:
        destination = self.destination
        if not os.path.lexists(destination):
            return
        if not destination.is_dir():
            raise GptmapError(f"The output {destination} exists and is a file. Choose another path.")
        if os.path.ismount(destination):
            raise GptmapError(
                f"The output {destination} is a mount point, which cannot be replaced. Name a folder in it."
            )
        obstacle, overwrite = self.why_no_checkpoint(destination), option("overwrite", True)
        if obstacle:
            raise GptmapError(
                f"The output {destination} exists and {obstacle}.\n"
                f"Choose another path: {overwrite} replaces only a checkpoint or an empty folder."
            )
        if not self.overwrite:
            raise GptmapError(f"The output {destination} exists. Pass {overwrite} to replace it.")


class FolderJob:
    """One rank's part in writing one plan."""

    def __init__(self, plan: FolderPlan, output: Output, group: ProcessGroup, progress: Progress | None) -> None:
        self._plan, self._output, self._group = plan, output, group
        self._destination, self._origin = output.destination, plan.origin
        self._check_destination()
        self._staging = Staging(self._destination, output.sync, private_mode(self._destination, plan.origin))
        if file := _input_within(self._staging.folder, plan.origin):
            raise GptmapError(
                f"The output is built in {self._staging.folder}, but that holds the input {file.name}.\n"
                "Move it away, or choose another output path."
            )
        self._staging.check_folder()
        self._journal = Journal(self._staging.folder, group.rank)
        self._fingerprint = Fingerprint.of(plan, output.request)
        owners = group.share([step.nbytes for step in plan.steps])
        own_steps = [step for step, owner in zip(plan.steps, owners) if owner == group.rank]
        self._writer = ShareWriter(plan, own_steps, self._staging, self._journal, progress)
        self._keep_on_error = True  # until this run has taken the leftovers over

    def check_space(self) -> None:
        check_free_space(self._destination, self._writer.parts.bytes_needed())

    def run(self, executor: Executor) -> list[Share]:
        """Return what each rank wrote, with the new output in place; or raise, with the old one."""
        group = self._group
        if len(set(group.gather(self._fingerprint.shared))) > 1:
            raise GptmapError("The ranks see different sources or options. They need one shared file system.")
        with self._tidying_up():
            with group.together():
                if group.leads:
                    self._begin()
            with group.together(self._writer.stop_all):
                self._check_folder_is_shared()
                share = self._writer.write(executor, self._plan.probe if group.leads else None)
            checksums = {name: crc for part in group.gather(self._writer.checksums) for name, crc in part.items()}
            if group.size > 1:
                with group.together():
                    self._hand_over(checksums)
            with group.together():
                files = self._seal(checksums) if group.leads else {}
            shares = group.gather(share)
            with held(ENDING):
                group.leader_finishes(partial(self._commit, files))
        return shares

    @contextmanager
    def _tidying_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an interrupt passes, and leaves the finished work to be resumed
            if isinstance(error, OSError) and not error.filename:
                error.filename = str(self._destination)
            if self._staging.is_locked and not (self._keep_on_error and self._journal.begun_with()):
                self._staging.remove()
            raise
        finally:
            self._staging.unlock()

    def _check_destination(self) -> None:
        _check_apart(self._destination, self._origin)
        self._output.check_replaceable()

    def _begin(self) -> None:
        self._staging.lock()
        self._check_destination()  # again, now that no other run can commit
        earlier = self._journal.begun_with() if self._output.resume else None
        resume = option("resume", True)
        if earlier and self._origin.in_memory:
            raise GptmapError(f"{resume} needs a source on disk: a model in memory may have changed unseen.")
        if earlier and earlier != self._fingerprint:
            raise GptmapError(
                "Cannot resume: the source, the options or gptmap's version have changed since the interrupted run.\n"
                f"Repeat that run's command, or leave out {resume} to start afresh."
            )
        if not earlier:
            self._keep_on_error = False
            self._staging.clear()
        self._writer.let_all_run()
        self.check_space()
        self._journal.begin(self._fingerprint)

    def _check_folder_is_shared(self) -> None:
        begun = self._journal.begun_with()
        if not begun or begun.shared != self._fingerprint.shared:
            raise GptmapError(f"{self._destination.parent} is not on a file system that all ranks share.")

    def _hand_over(self, checksums: Mapping[str, int]) -> None:
        """Vouch for this rank's share, which the leader is to commit."""
        self._writer.flush()
        self._origin.check_unchanged()
        # Network file systems cache whole pages, so hosts that fill one file can overwrite each other's edges.
        if any(len(container.arrays) > 1 for container in self._plan.containers):
            for step in self._writer.steps:
                if not self._writer.parts.holds(step, checksums):
                    raise GptmapError(f"The shared file system lost part of {step.targets[0].name}. Run on one host.")

    def _seal(self, checksums: Mapping[str, int]) -> dict[str, Path]:
        self._staging.check_still_locked()
        files = self._writer.parts.seal(checksums)
        self._staging.flush(files.values())
        return files

    def _commit(self, files: Mapping[str, Path]) -> None:
        self._origin.check_unchanged()
        self._staging.arrange(files)
        self._check_destination()
        self._staging.swap()
        self._staging.remove()


def check_free_space(destination: Path, needed: int) -> None:
    existing = next(folder for folder in destination.parents if folder.exists())
    try:
        disk = shutil.disk_usage(existing)
    except OSError:
        return
    if disk.total and needed > disk.free:  # a mount that does not know its size gives zeros
        raise GptmapError(
            f"Not enough free space for {destination}: "
            f"it needs {needed / 1e6:,.1f} MB, and the disk has {disk.free / 1e6:,.1f} MB."
        )


def private_mode(destination: Path, origin: Origin) -> int:
    """The widest permissions that open the output's folder to nobody who cannot enter its inputs' or the old one.

    Files are not asked, since `save_pretrained` makes its own private whatever their folder is.
    """
    files = [file.path for file in origin.files]
    folders = {destination, *(file.parent for file in files), *(file.resolve().parent for file in files)}
    mode, group = 0o777, _group_of_new(destination)
    for folder in filter(Path.is_dir, folders | {origin.folder or destination}):
        status = folder.stat()
        # Members of another group were strangers to that folder.
        group_bits = 0o070 if status.st_gid == group else (status.st_mode & 0o007) << 3
        mode &= 0o700 | (status.st_mode & (group_bits | 0o007))
    return mode


def _group_of_new(path: Path) -> int:
    parent = next(folder for folder in path.parents if folder.exists()).stat()
    return parent.st_gid if parent.st_mode & stat.S_ISGID else os.getegid()


def _check_apart(destination: Path, origin: Origin) -> None:
    folder = origin.folder.resolve() if origin.folder else None
    if folder and (destination == folder or folder in destination.parents):
        relation = "is" if destination == folder else "lies inside"
        raise GptmapError(f"The output {destination} {relation} the input. Choose another path.")
    if file := _input_within(destination, origin):
        raise GptmapError(f"The output {destination} holds the input {file.name}. Choose another path.")


def _input_within(folder: Path, origin: Origin) -> Path | None:
    if not folder.exists():
        return None
    for file in (source.path for source in origin.files):
        # A symbolic link and its target both count: the Hub's cache is made of them.
        for place in (file.resolve(), file.parent.resolve() / file.name):
            if folder == place or folder in place.parents:
                return file
    return None
