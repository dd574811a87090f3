"""Converting weights on several threads. Casts, checksums and file I/O all release the GIL."""

from __future__ import annotations

import os
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from typing import Callable, Iterator, Sequence

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError, option
from gptmap.execution.steps import ReadingCheck, Step
from gptmap.formats.stored import ArraySpec, PostponedChecks, postponed_checks, storage_dtype
from gptmap.model.unsharded import Model
from gptmap.tensors.kernels import aligned_empty
from gptmap.tensors.matrix import band_rows

BAND_BYTES = 48 * 2**20
ALL_BANDS_BYTES = 2**27  # with their tiles and the interpreter, 16 threads then stay within 256 MB
ENCODED_BYTES = 2**21
TAIL_FACTOR = 4  # a large transposed step takes longer for each byte than the others
MOST_DEFAULT_JOBS = 16  # more than these wait for the disk


class Executor:
    """Converts weights on a pool of threads, within a limit on memory."""

    def __init__(self, jobs: int | None = None, memory_bytes: int = ALL_BANDS_BYTES) -> None:
        """Use `jobs` threads, whose buffers together take at most `memory_bytes`."""
        if jobs is not None:
            jobs = limits.check_size(option("jobs"), jobs, limits.JOBS)
        self.jobs = jobs or min(_cores(), MOST_DEFAULT_JOBS)
        self._band_bytes = min(BAND_BYTES, memory_bytes // self.jobs)
        self._stopping = threading.Event()
        self._thread = threading.local()

    def run(self, steps: Sequence[Step], work: Callable[[Step], None], probe: ReadingCheck | None = None) -> None:
        """Call `work` for each weight that is to be written, on several threads, and stop at the first failure.

        The largest weights usually go first. If a probe is running, the weights go in the order in which it reads them,
        so that they are read from the disk only once.
        """
        self._stopping.clear()
        waiting = sorted(steps, key=lambda step: -step.nbytes)
        futures: list[Future[None]] = []
        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                if probe:
                    with closing(probe(pool, self.jobs)) as stages, _steps_fail_first(futures):
                        for sources in stages:
                            _raise_any_failure(futures)
                            due = {*sources, *self._urgent_sources(waiting)}
                            futures += [pool.submit(work, step) for step in waiting if step.source in due]
                            waiting = [step for step in waiting if step.source not in due]
                futures += [pool.submit(work, step) for step in waiting]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._stopping.set()
                for future in futures:
                    future.cancel()
                raise

    def _urgent_sources(self, waiting: Sequence[Step]) -> list[str]:
        """Return the name of the largest unwritten weight, if it is so large that it should be started early.

        Otherwise one thread would still be writing it after all the others have finished.
        """
        rest = sum(step.nbytes for step in waiting)
        return [step.source for step in waiting[:1] if TAIL_FACTOR * (self.jobs - 1) * step.nbytes > rest]

    def bands(self, step: Step) -> Iterator[Sequence[np.ndarray]]:
        """Read and convert a weight a few rows at a time. Each item is a list with those rows of every output array.

        The source's CRCs are checked before the last rows are yielded.
        """
        height, width = step.matrix.shape
        row_bytes = width * np.dtype(step.band_dtype).itemsize
        memory = self._memory(row_bytes)
        checks = PostponedChecks()
        with checks.collecting():
            matrix = step.matrix.built()
            row_ranges = band_rows(matrix, row_bytes, memory.nbytes)
        for rows in row_ranges:
            if self._stopping.is_set():
                raise CancelledError
            band = np.ndarray((len(rows), width), step.band_dtype, memory.data)
            with checks.collecting():
                matrix.copy_to(band, rows.start, 0)
            if rows.stop == height:
                checks.finish()
            # What is encoded takes new memory, so that goes a few rows at a time.
            count = len(band) if step.is_direct else max(1, ENCODED_BYTES // row_bytes)
            for top in range(0, len(band), count):
                with checks.collecting():
                    arrays = step.finish(band[top : top + count])
                yield arrays

    def check(self, steps: Sequence[Step], probe: ReadingCheck | None = None) -> None:
        """Compute all the output arrays and discard them, to find any bad value before something is written."""

        def read(step: Step) -> None:
            for _ in self.bands(step):
                pass

        self.run(steps, read, probe)

    def check_values(self, model: Model, probe: ReadingCheck | None = None) -> None:
        """Read all of a model's weights, and refuse one that is not finite."""
        steps = [
            Step.plain(model.names.get(key, key), matrix, ArraySpec(key, matrix.shape, "float32"))
            for key, matrix in model.weights.items()
        ]
        self.check(steps, probe)

    def _memory(self, least_bytes: int) -> np.ndarray:
        """Return this thread's buffer. It is reused for every weight, because allocating memory is slow."""
        size = max(least_bytes, self._band_bytes)
        if len(getattr(self._thread, "memory", ())) < size:
            self._thread.memory = aligned_empty((size,), np.dtype(np.uint8))
        memory: np.ndarray = self._thread.memory
        return memory

    def to_arrays(self, steps: Sequence[Step], probe: ReadingCheck | None = None) -> dict[str, np.ndarray]:
        """Compute the output arrays in memory, and return them by name. bfloat16 is returned as uint16 bits."""
        targets = (target for step in steps for target in step.targets)
        arrays = {target.name: aligned_empty(target.shape, storage_dtype(target.dtype)) for target in targets}

        def fill(step: Step) -> None:
            outputs = [arrays[target.name].reshape(step.matrix.shape[0], -1) for target in step.targets]
            if step.is_direct:
                with postponed_checks():
                    step.matrix.copy_to(outputs[0], 0, 0)
                return
            top = 0
            for bands in self.bands(step):
                for output, band in zip(outputs, bands):
                    output[top : top + len(band)] = band
                top += len(bands[0])

        self.run(steps, fill, probe)
        return arrays


@contextmanager
def _steps_fail_first(futures: Sequence[Future[None]]) -> Iterator[None]:
    """Return a context that prefers a weight's error to the probe's error.

    A NaN weight also makes the probe fail, but its own error names the cause.
    """
    try:
        yield
    except GptmapError:
        for future in futures:
            future.result()
        raise


def _raise_any_failure(futures: Sequence[Future[None]]) -> None:
    for future in futures:
        if future.done():
            future.result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
