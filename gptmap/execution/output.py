"""Writing an output folder, so that afterwards it is either complete or absent."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Iterator

from gptmap.errors import GptmapError, os_errors
from gptmap.execution.destination import Destination
from gptmap.execution.executor import Executor
from gptmap.execution.folder_job import FolderJob
from gptmap.execution.ranks import CTRL_C, MpiGroup, ProcessGroup, deferring_signals
from gptmap.execution.steps import FolderPlan
from gptmap.formats.source_file import SourceFile
from gptmap.kinds import Arguments, PathLike
from gptmap.progress import Progress, reporting
from gptmap.results.conversion import Conversion, PlanRow


@dataclass
class Output:
    """The options and the destination for writing an output folder.

    Use it in two steps: list the files to write inside `with output.planning():`, and then pass that list to `write`.
    """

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
        """Return a context for the code that decides what to write.

        Under MPI, an error in it is raised on all ranks.
        """
        with ExitStack() as stack:
            stack.enter_context(deferring_signals(CTRL_C if self.mpi else ()))
            stack.enter_context(os_errors())
            self._group = MpiGroup() if self.mpi else ProcessGroup()
            with self._group.together():
                if not os.fspath(self.out):
                    raise GptmapError("The output path is empty.")
                path = Path(os.path.realpath(os.path.expanduser(self.out)))
                self._destination = Destination(path, self.overwrite, self.why_no_checkpoint)
                self._executor = Executor(self.jobs)
                yield
            self._until_written = stack.pop_all()

    def write(self, plan: FolderPlan) -> Conversion:
        """Write the folder's files. If this raises, any old output is unchanged."""
        group = self._group
        with self._until_written, reporting(self.progress) as progress:
            with group.together():
                # A file that is only copied belongs to the source as much as its weights do.
                copied = [SourceFile(content) for content in plan.documents.values() if isinstance(content, Path)]
                plan = replace(plan, origin=plan.origin.including(*copied))
                job = FolderJob(
                    plan,
                    self._destination,
                    group,
                    request=self.request,
                    resume=self.resume,
                    sync=self.sync,
                    progress=progress,
                )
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
            return Conversion(self._destination.path, plan.description, rows, total, shares, self.dry_run, plan.scripts)
