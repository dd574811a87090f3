"""One process's part in writing an output folder, from locking it to giving it its final name."""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Iterator, Mapping

from gptmap.errors import GptmapError, option
from gptmap.execution.destination import Destination, check_free_space, input_within, private_mode
from gptmap.execution.executor import Executor
from gptmap.execution.ranks import ENDING, ProcessGroup, deferring_signals
from gptmap.execution.staging import Staging
from gptmap.execution.steps import FolderPlan
from gptmap.execution.writer import Fingerprint, Journal, ShareWriter
from gptmap.kinds import Arguments
from gptmap.progress import Progress
from gptmap.results.conversion import Share


class FolderJob:
    """One process's share of the work of writing an output folder. Under MPI, each rank has one."""

    def __init__(
        self,
        plan: FolderPlan,
        destination: Destination,
        group: ProcessGroup,
        *,
        request: Arguments,
        resume: bool,
        sync: bool,
        progress: Progress | None,
    ) -> None:
        self._plan = plan
        self._origin = plan.origin
        self._destination = destination
        self._group = group
        self._resume = resume
        destination.check(plan.origin)
        self._staging = Staging(destination.path, sync, private_mode(destination.path, plan.origin))
        if file := input_within(self._staging.folder, plan.origin):
            raise GptmapError(
                f"The output is built in {self._staging.folder}, but that holds the input {file.name}.\n"
                "Move it away, or choose another output path."
            )
        self._staging.check_folder()
        self._journal = Journal(self._staging.folder, group.rank)
        self._fingerprint = Fingerprint.of(plan, request)
        owners = group.share([step.nbytes for step in plan.steps])
        own_steps = [step for step, owner in zip(plan.steps, owners) if owner == group.rank]
        self._writer = ShareWriter(plan, own_steps, self._staging, self._journal, progress)
        self._keep_on_error = True  # until this run has taken the leftovers over

    def check_space(self) -> None:
        check_free_space(self._destination.path, self._writer.parts.bytes_needed())

    def run(self, executor: Executor) -> list[Share]:
        """Write the output and move it into place. Return how much each MPI rank wrote.

        If this raises, the old output is unchanged.
        """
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
            with deferring_signals(ENDING):
                group.leader_finishes(partial(self._commit, files))
        return shares

    @contextmanager
    def _tidying_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an interrupt passes, and leaves the finished work to be resumed
            if isinstance(error, OSError) and not error.filename:
                error.filename = str(self._destination.path)
            if self._staging.is_locked and not (self._keep_on_error and self._journal.begun_with()):
                self._staging.remove()
            raise
        finally:
            self._staging.unlock()

    def _begin(self) -> None:
        self._staging.lock()
        self._destination.check(self._origin)  # again, now that no other run can commit
        earlier = self._journal.begun_with() if self._resume else None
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
            raise GptmapError(f"{self._destination.path.parent} is not on a file system that all ranks share.")

    def _hand_over(self, checksums: Mapping[str, int]) -> None:
        """Flush this MPI rank's files and check them, before the first rank moves the finished folder into place."""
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
        self._destination.check(self._origin)
        self._staging.swap()
        self._staging.remove()
