"""Writing one process's share of a plan's steps."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path
from typing import Callable, Sequence

from gptmap.running.executor import Executor
from gptmap.running.flushing import background_flushes
from gptmap.running.journal import Journal
from gptmap.running.parts import Parts
from gptmap.running.results import Share
from gptmap.running.staging import Staging
from gptmap.running.steps import FolderPlan, Step

Progress = Callable[[int, int], None]
EARLY_FLUSH_BYTES = 2**20  # smaller arrays wait for their file's last flush


class ShareWriter:
    def __init__(
        self, plan: FolderPlan, steps: Sequence[Step], staging: Staging, journal: Journal, progress: Progress | None
    ) -> None:
        self.steps, self._staging, self._journal, self._progress = steps, staging, journal, progress
        self.parts = Parts(plan, staging.folder)
        self.checksums: dict[str, int] = {}
        self._stop_sign = staging.folder / "stop"
        self._written: list[Step] = []
        self._done, self._total, self._lock = 0, sum(step.nbytes for step in steps), threading.Lock()
        self._files = {
            array.name: staging.folder / f"{index}.part"
            for index, container in enumerate(plan.containers)
            for array in container.arrays
        }

    def write(self, executor: Executor) -> Share:
        """Write each step that an earlier run has not finished. The disk takes large ones while the next are made."""
        earlier = self._journal.checksums()

        def work(step: Step) -> None:
            self._staging.check_still_locked()
            if self._stop_sign.exists():
                return
            if self.parts.holds(step, earlier):
                finished = {target.name: earlier[target.name] for target in step.targets}
            else:
                finished = self.parts.write(step, executor.bands(step))
                self._journal.record(finished)
                self._written.append(step)
            if self._staging.sync and step.nbytes >= EARLY_FLUSH_BYTES:
                for file in self._files_of([step]):
                    flush(file)
            self._count(step, finished)

        with background_flushes() as flush:
            executor.run(self.parts.interleaved(self.steps), work)
        return Share(sum(len(step.targets) for step in self._written), sum(step.nbytes for step in self._written))

    def flush(self) -> None:
        """A host can flush only what is in its own cache, so the leader cannot do this for the other ranks."""
        self._staging.flush(self._files_of(self.steps))

    def stop_all(self) -> None:
        """Have every rank skip the steps that it has not begun."""
        with suppress(OSError):  # on a full disk, they will fail by themselves
            self._stop_sign.touch()

    def let_all_run(self) -> None:
        self._stop_sign.unlink(missing_ok=True)

    def _files_of(self, steps: Sequence[Step]) -> set[Path]:
        return {self._files[target.name] for step in steps for target in step.targets}

    def _count(self, step: Step, checksums: dict[str, int]) -> None:
        with self._lock:
            self.checksums.update(checksums)
            self._done += step.nbytes
            if self._progress:
                self._progress(self._done, self._total)
