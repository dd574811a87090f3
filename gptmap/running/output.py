"""Where a result may go, and running a plan to there."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, NamedTuple

from gptmap.errors import GptmapError, os_errors
from gptmap.model.logical import Model, Origin
from gptmap.running.executor import Executor
from gptmap.running.job import FolderJob, Progress
from gptmap.running.results import Conversion, PlanRow
from gptmap.running.steps import FolderPlan
from gptmap.running.team import MpiTeam, Team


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
        team = MpiTeam() if self.mpi else Team()
        with os_errors():
            job, planned = team.together(lambda: self._prepare(make_plan, team))
            if self.dry_run:
                team.together(job.check_space)
            else:
                team.leader_does(planned.model.run_checks)
            shares = () if self.dry_run else tuple(job.run())
        steps = planned.plan.steps
        rows = tuple(PlanRow(s.source, t.name, t.shape, t.dtype, s.split) for s in steps for t in s.targets)
        total = sum(step.nbytes for step in steps)
        return Conversion(job.destination, planned.description, rows, total, shares, self.dry_run)

    def _prepare(self, make_plan: Callable[[], Planned], team: Team) -> tuple[FolderJob, Planned]:
        if not os.fspath(self.path):
            raise GptmapError("The output path is empty.")
        destination, executor = Path(os.path.realpath(os.path.expanduser(self.path))), Executor(self.jobs)
        planned = make_plan()
        origin = planned.model.origin

        def check() -> None:
            _check_apart(destination, origin)
            _check_replaceable(destination, self)

        check()
        return FolderJob(planned.plan, origin, destination, check, team, executor, self.resume, self.progress), planned


def _check_apart(destination: Path, origin: Origin) -> None:
    folder = origin.folder.resolve() if origin.folder else None
    if folder and (destination == folder or folder in destination.parents):
        relation = "is" if destination == folder else "lies inside"
        raise GptmapError(f"The output {destination} {relation} the input. Choose another path.")
    for file in (source.path for source in origin.files):
        # A symbolic link and its target both count: the Hub's cache is made of them.
        for place in (file.resolve(), file.parent.resolve() / file.name):
            if destination == place or destination in place.parents:
                raise GptmapError(f"The output {destination} holds the input {file.name}. Choose another path.")


def _check_replaceable(destination: Path, output: Output) -> None:
    if not os.path.lexists(destination):
        return
    if not destination.is_dir():
        raise GptmapError(f"The output {destination} exists and is a file. Choose another path.")
    if os.path.ismount(destination):
        raise GptmapError(f"The output {destination} is a mount point, which cannot be replaced. Name a folder in it.")
    obstacle = output.why_no_checkpoint(destination)
    if obstacle:
        raise GptmapError(
            f"The output {destination} exists and {obstacle}.\n"
            "Choose another path: --overwrite replaces only a checkpoint or an empty folder."
        )
    if not output.overwrite:
        raise GptmapError(f"The output {destination} exists. Pass --overwrite to replace it.")
