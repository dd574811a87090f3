"""Running steps on threads. numpy, the casts, the checksums and file I/O all release the GIL."""

from __future__ import annotations

import os
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Callable, Iterator, Sequence

import numpy as np

from gptmap import limits
from gptmap.running.steps import Step
from gptmap.spelling import option
from gptmap.tensors.kernels import prepare_casts

BAND_BYTES = 2**25
ALL_BANDS_BYTES = 2**28
MOST_DEFAULT_JOBS = 16  # each maps up to 32 MB of GPT-J's source, and more than these wait for the disk


class Executor:
    def __init__(self, jobs: int | None = None) -> None:
        if jobs is not None:
            jobs = limits.check_size(option("jobs"), jobs, limits.JOBS)
        self.jobs = jobs or min(_cores(), MOST_DEFAULT_JOBS)
        self._stopping, self._thread = threading.Event(), threading.local()

    def run(self, steps: Sequence[Step], work: Callable[[Step], None]) -> None:
        """Do the work for each step, the largest first. The first failure stops the rest."""
        prepare_casts(sum(step.nbytes for step in steps))
        self._stopping.clear()
        with ThreadPoolExecutor(self.jobs) as pool:
            futures = []
            try:
                futures += [pool.submit(work, step) for step in sorted(steps, key=lambda step: -step.nbytes)]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._stopping.set()
                for future in futures:
                    future.cancel()
                raise

    def bands(self, step: Step) -> Iterator[Sequence[np.ndarray]]:
        """The next rows of each of the step's targets."""
        if not hasattr(self._thread, "memory"):  # kept from step to step, since fresh pages must be zeroed
            self._thread.memory = np.empty(min(BAND_BYTES, ALL_BANDS_BYTES // self.jobs), np.uint8)
        for band in step.matrix.bands(step.dtype, self._thread.memory):
            if self._stopping.is_set():
                raise CancelledError
            yield step.encode(band) if step.encode else [band]

    def to_arrays(self, steps: Sequence[Step]) -> dict[str, np.ndarray]:
        arrays = {target.name: np.empty(target.shape, target.dtype) for step in steps for target in step.targets}

        def fill(step: Step) -> None:
            outputs = [arrays[target.name].reshape(step.matrix.shape[0], -1) for target in step.targets]
            if not step.encode:
                step.matrix.copy_to(outputs[0].reshape(step.matrix.shape), 0, 0)
                return
            top = 0
            for bands in self.bands(step):
                for output, band in zip(outputs, bands):
                    output[top : top + len(band)] = band
                top += len(bands[0])

        self.run(steps, fill)
        return arrays


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
