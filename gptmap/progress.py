"""Progress bars, and the `progress` argument of the public functions."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext, suppress
from typing import Callable, ContextManager, Iterator

Progress = Callable[[int, int], None]  # takes what is done, and the total


def reporting(progress: Progress | bool | None, counts_bytes: bool = True) -> ContextManager[Progress | None]:
    """Turn a public function's `progress` argument into a callback, or None. True starts a progress bar."""
    return progress_bar(counts_bytes) if progress is True else nullcontext(progress or None)


@contextmanager
def progress_bar(counts_bytes: bool = True) -> Iterator[Progress]:
    """Show a progress bar on standard error or in a notebook, and yield the callback that advances it."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    count = progress.DownloadColumn() if counts_bytes else progress.TaskProgressColumn()
    parts = progress.BarColumn(), count, progress.TimeRemainingColumn()
    bar = progress.Progress(*parts, console=console, transient=console.is_terminal, redirect_stdout=False)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that the Hub's own download bars have the terminal first

    try:
        yield advance
    finally:
        with suppress(OSError):  # the terminal has gone, perhaps after the commit
            bar.stop()
