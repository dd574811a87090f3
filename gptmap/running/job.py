"""Running a plan into a folder, so that the result is complete or absent."""

from __future__ import annotations

import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator

from gptmap.errors import GptmapError
from gptmap.model.logical import Origin
from gptmap.running import signals
from gptmap.running.executor import Executor
from gptmap.running.journal import Fingerprint, Journal
from gptmap.running.results import Share
from gptmap.running.share_writer import Progress, ShareWriter
from gptmap.running.staging import Staging
from gptmap.running.steps import FolderPlan
from gptmap.running.team import Team
from gptmap.spelling import option


@dataclass
class FolderJob:
    """Every rank makes one, and calls `run`."""

    plan: FolderPlan
    origin: Origin
    staging: Staging
    check_destination: Callable[[], None]
    team: Team
    executor: Executor
    resume: bool = False
    progress: Progress | None = None

    def __post_init__(self) -> None:
        self.destination = self.staging.destination
        self._journal = Journal(self.staging.folder, self.team.rank)
        self._fingerprint = Fingerprint.of(self.plan, self.origin)
        owners = self.team.share([step.nbytes for step in self.plan.steps])
        own_steps = [step for step, owner in zip(self.plan.steps, owners) if owner == self.team.rank]
        self._writer = ShareWriter(self.plan, own_steps, self.staging, self._journal, self.progress)
        self._keep_on_error = True  # until this run has taken the leftovers over

    def check_space(self) -> None:
        check_free_space(self.destination, self._writer.parts.bytes_needed())

    def run(self) -> list[Share]:
        """Return what each rank wrote, with the new output in place; or raise, with the old one."""
        if len(set(self.team.gather(self._fingerprint.shared))) > 1:
            raise GptmapError("The ranks see different sources or options. They need one shared file system.")
        with self._tidying_up():
            shares = self._stage()
            with signals.held(signals.ENDING):
                self.team.leader_finishes(self._commit)
        return shares

    def _stage(self) -> list[Share]:
        """Finish every file in the partial folder."""
        team = self.team
        team.leader_does(self._begin)
        share = team.together(self._write_share, self._writer.stop_all)
        checksums_by_rank = team.gather(self._writer.checksums)
        self._checksums = {name: checksum for part in checksums_by_rank for name, checksum in part.items()}
        if team.size > 1:
            team.together(self._hand_over)
        team.leader_does(self._seal)
        return team.gather(share)

    @contextmanager
    def _tidying_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an interrupt passes, and leaves the finished work to be resumed
            if isinstance(error, OSError) and not error.filename:
                error.filename = str(self.destination)
            if self.staging.is_locked and not (self._keep_on_error and self._journal.begun_with()):
                self.staging.remove()
            raise
        finally:
            self.staging.unlock()

    def _begin(self) -> None:
        self.staging.lock()
        self.check_destination()  # again, now that no other run can commit
        earlier = self._journal.begun_with() if self.resume else None
        resume = option("resume", True)
        if earlier and self.origin.in_memory:
            raise GptmapError(f"{resume} needs a source on disk: a model in memory may have changed unseen.")
        if earlier and earlier != self._fingerprint:
            raise GptmapError(
                "Cannot resume: the source, the options or gptmap's version have changed since the interrupted run.\n"
                f"Repeat that run's command, or leave out {resume} to start afresh."
            )
        if not earlier:
            self._keep_on_error = False
            self.staging.clear()
        self._writer.let_all_run()
        self.check_space()
        self._journal.begin(self._fingerprint)

    def _write_share(self) -> Share:
        begun = self._journal.begun_with()
        if not begun or begun.shared != self._fingerprint.shared:
            raise GptmapError(f"{self.destination.parent} is not on a file system that all ranks share.")
        return self._writer.write(self.executor)

    def _hand_over(self) -> None:
        """Vouch for this rank's share, which the leader is to commit."""
        self._writer.flush()
        self.origin.check_unchanged()
        # Network file systems cache whole pages, so hosts that fill one file can overwrite each other's edges.
        if any(len(container.arrays) > 1 for container in self.plan.containers):
            for step in self._writer.steps:
                if not self._writer.parts.holds(step, self._checksums):
                    raise GptmapError(f"The shared file system lost part of {step.targets[0].name}. Run on one host.")

    def _seal(self) -> None:
        self.staging.check_still_locked()
        self._files: dict[str, Path] = self._writer.parts.seal(self._checksums)
        self.staging.flush(self._files.values())

    def _commit(self) -> None:
        self.origin.check_unchanged()
        self.staging.arrange(self._files)
        self.check_destination()
        self.staging.swap()
        self.staging.remove()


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
