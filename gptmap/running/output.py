"""Where a result may go, and running a plan to there."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, NamedTuple

from gptmap.errors import GptmapError, os_errors
from gptmap.formats.source_file import SourceFile
from gptmap.model.logical import Model, Origin
from gptmap.running import signals
from gptmap.running.executor import Executor
from gptmap.running.job import FolderJob
from gptmap.running.results import Conversion, PlanRow
from gptmap.running.share_writer import Progress
from gptmap.running.staging import Staging
from gptmap.running.steps import FolderPlan
from gptmap.running.team import MpiTeam, Team
from gptmap.spelling import option


class Planned(NamedTuple):
    model: Model
    plan: FolderPlan
    description: str


@dataclass(frozen=True)
class Output:
    path: str | os.PathLike[str]
    why_no_checkpoint: Callable[[Path], str]  # empty for a folder that may be replaced
    overwrite: bool = False
    dry_run: bool = False
    resume: bool = False
    sync: bool = True
    jobs: int | None = None
    mpi: bool = False
    progress: Progress | None = None

    def write(self, make_plan: Callable[[], Planned]) -> Conversion:
        """Return with the new output in place, or raise with the old one."""
        with signals.held(signals.CTRL_C if self.mpi else ()), os_errors():
            team = MpiTeam() if self.mpi else Team()
            job, planned = team.together(lambda: self._prepare(make_plan, team))
            conversion = self._conversion(job, planned)
            if self.dry_run:
                team.together(job.check_space)
                return conversion
            team.leader_does(planned.model.run_checks)
            return replace(conversion, shares=tuple(job.run()))

    def _prepare(self, make_plan: Callable[[], Planned], team: Team) -> tuple[FolderJob, Planned]:
        if not os.fspath(self.path):
            raise GptmapError("The output path is empty.")
        destination, executor = Path(os.path.realpath(os.path.expanduser(self.path))), Executor(self.jobs)
        planned = make_plan()
        origin = _with_copied_files(planned.model.origin, planned.plan)

        def check() -> None:
            _check_apart(destination, origin)
            self._check_replaceable(destination)

        check()
        staging = Staging(destination, self.sync, private_mode(destination, origin))
        if held := _input_within(staging.folder, origin):
            raise GptmapError(
                f"The output is built in {staging.folder}, but that holds the input {held.name}.\n"
                "Move it away, or choose another output path."
            )
        staging.check_folder()
        return FolderJob(planned.plan, origin, staging, check, team, executor, self.resume, self.progress), planned

    def _check_replaceable(self, destination: Path) -> None:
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

    def _conversion(self, job: FolderJob, planned: Planned) -> Conversion:
        steps = planned.plan.steps
        rows = tuple(
            PlanRow(step.source, target.name, target.shape, target.dtype, step.split)
            for step in steps
            for target in step.targets
        )
        total = sum(step.nbytes for step in steps)
        return Conversion(job.destination, planned.description, rows, total, (), self.dry_run)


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
    return parent.st_gid if parent.st_mode & stat.S_ISGID or not hasattr(os, "getegid") else os.getegid()


def _with_copied_files(origin: Origin, plan: FolderPlan) -> Origin:
    """A file that is only copied belongs to the source as much as its weights do."""
    copied = [SourceFile(content) for content in plan.documents.values() if isinstance(content, Path)]
    return replace(origin, files=(*origin.files, *copied))


def _check_apart(destination: Path, origin: Origin) -> None:
    folder = origin.folder.resolve() if origin.folder else None
    if folder and (destination == folder or folder in destination.parents):
        relation = "is" if destination == folder else "lies inside"
        raise GptmapError(f"The output {destination} {relation} the input. Choose another path.")
    if held := _input_within(destination, origin):
        raise GptmapError(f"The output {destination} holds the input {held.name}. Choose another path.")


def _input_within(folder: Path, origin: Origin) -> Path | None:
    if not folder.exists():
        return None
    for file in (source.path for source in origin.files):
        # A symbolic link and its target both count: the Hub's cache is made of them.
        for place in (file.resolve(), file.parent.resolve() / file.name):
            if folder == place or folder in place.parents:
                return file
    return None
