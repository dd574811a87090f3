"""Running a plan into a folder, so that the result is complete or absent."""

from __future__ import annotations

import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from gptmap.errors import GptmapError
from gptmap.model.logical import Origin
from gptmap.running.executor import Executor
from gptmap.running.journal import Journal, fingerprint
from gptmap.running.parts import Parts
from gptmap.running.staging import Staging
from gptmap.running.steps import FolderPlan, Step
from gptmap.running.team import Team

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Share:
    """What one process wrote in this run."""

    variables: int
    bytes: int


@dataclass
class FolderJob:
    plan: FolderPlan
    origin: Origin
    destination: Path
    check_destination: Callable[[], None]
    team: Team
    executor: Executor
    resume: bool = False
    progress: Progress | None = None

    def __post_init__(self) -> None:
        self._staging = Staging(self.destination)
        self._parts = Parts(self.plan, self._staging.folder)
        self._journal = Journal(self._staging.folder, self.team.rank)
        self._stop_sign = self._staging.folder / "stop"
        self._keep_on_error = True  # until this run has taken the leftovers over

    def check_space(self) -> None:
        existing = next(folder for folder in self.destination.parents if folder.exists())
        needed, free = self._parts.bytes_needed(), shutil.disk_usage(existing).free
        if needed > free:
            raise GptmapError(
                f"Not enough free space for {self.destination}: "
                f"it needs {needed / 1e6:,.1f} MB, and the disk has {free / 1e6:,.1f} MB."
            )

    def run(self) -> list[Share]:
        team = self.team
        self._fingerprint = team.together(lambda: fingerprint(self.plan, self.origin))
        if len(set(team.gather(self._fingerprint))) > 1:
            raise GptmapError("The ranks see different sources or options. They need one shared file system.")
        try:
            team.leader_does(self._begin)
            share, checksums = team.together(self._write_share)
            self._checksums = {name: value for part in team.gather(checksums) for name, value in part.items()}
            team.together(self._check_shared_files)
            team.leader_does(self._commit)
        except Exception:  # an interrupt passes, and leaves the finished work for --resume
            if self._staging.is_locked and not (self._keep_on_error and self._journal.begun_with()):
                self._staging.remove()
            raise
        finally:
            self._staging.unlock()
        return team.gather(share)

    def _begin(self) -> None:
        self._staging.lock()
        self.check_destination()  # again, now that no other run can commit
        earlier = self._journal.begun_with() if self.resume else ""
        if earlier and self.origin.in_memory:
            raise GptmapError("--resume needs a source on disk: a model in memory may have changed unseen.")
        if earlier and earlier != self._fingerprint:
            raise GptmapError(
                "Cannot resume: the source or the options have changed since the interrupted run.\n"
                "Repeat that run's command, or leave out --resume to start afresh."
            )
        if not earlier:
            self._keep_on_error = False
            self._staging.clear()
        self._stop_sign.unlink(missing_ok=True)
        self.check_space()
        self._journal.begin(self._fingerprint)

    def _own_steps(self) -> list[Step]:
        owners = self.team.share([step.nbytes for step in self.plan.steps])
        return [step for step, owner in zip(self.plan.steps, owners) if owner == self.team.rank]

    def _write_share(self) -> tuple[Share, dict[str, int]]:
        if self._journal.begun_with() != self._fingerprint:
            raise GptmapError(f"{self.destination.parent} is not on a file system that all ranks share.")
        steps, earlier = self._own_steps(), self._journal.checksums()
        total, done, lock = sum(step.nbytes for step in steps), 0, threading.Lock()
        checksums: dict[str, int] = {}
        written: list[Step] = []

        def work(step: Step) -> None:
            nonlocal done
            if self._stop_sign.exists():
                return
            if self._parts.holds(step, earlier):
                finished = {target.name: earlier[target.name] for target in step.targets}
            else:
                finished = self._parts.write(step, self.executor.bands(step))
                self._journal.record(finished)
                written.append(step)
            with lock:
                checksums.update(finished)
                done += step.nbytes
                if self.progress:
                    self.progress(done, total)

        try:
            self.executor.run(self._parts.interleaved(steps), work)
        except Exception as error:
            if self.team.size > 1:
                self._stop_sign.touch()  # spares the other ranks the rest of their shares
            if isinstance(error, OSError) and not error.filename:
                error.filename = str(self.destination)
            raise
        return Share(sum(len(step.targets) for step in written), sum(step.nbytes for step in written)), checksums

    def _check_shared_files(self) -> None:
        """Network file systems cache whole pages, so hosts that fill one file can overwrite each other's edges."""
        if self.team.size > 1 and any(len(container.arrays) > 1 for container in self.plan.containers):
            for step in self._own_steps():
                if not self._parts.holds(step, self._checksums):
                    raise GptmapError(f"The shared file system lost part of {step.targets[0].name}. Run on one host.")

    def _commit(self) -> None:
        files = self._parts.seal(self._checksums)
        if fingerprint(self.plan, self.origin) != self._fingerprint:
            raise GptmapError("The source changed while it was read. Convert it again once it is complete.")
        self.check_destination()
        self._staging.commit(files)
        self._staging.remove()
