"""The results of one check for every checkpoint of a training run."""

from __future__ import annotations

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Sequence

from gptmap.errors import GptmapError, NotFiniteError, os_errors
from gptmap.formats.run_listing import Saved
from gptmap.progress import Progress
from gptmap.results.series import FailedCheckpoint, Series

PARTS = 1000  # into which the progress of one checkpoint is divided


def for_each_checkpoint(
    folder: Path, run: Sequence[Saved], examine: Callable[[Path, Progress], Any], progress: Progress | None
) -> Series:
    """Examine one checkpoint after another. One that fails does not stop the others."""
    results = []
    report = progress or (lambda done, total: None)
    for number, saved in enumerate(run):

        def report_part(done: int, total: int, number: int = number) -> None:
            report(number * PARTS + done * PARTS // max(1, total), len(run) * PARTS)

        report_part(0, 1)
        try:
            with os_errors():
                results.append(replace(examine(saved.path, report_part), step=saved.step, path=saved.path))
        except GptmapError as error:
            results.append(FailedCheckpoint(saved.step, saved.path, str(error), isinstance(error, NotFiniteError)))
        gc.collect()  # a graph refers to itself, and would keep its weights until the next collection
    report(len(run) * PARTS, len(run) * PARTS)
    measured = [result for result in results if getattr(result, "loss", None) is not None and not result.overflow]
    best = min(measured, key=lambda result: result.loss, default=None)
    return Series(folder, tuple(results), best.step if best else None)
