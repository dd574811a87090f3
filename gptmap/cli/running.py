"""Running an API call as a command: warnings, errors, progress and the exit status."""

from __future__ import annotations

import sys
import warnings
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping

import typer

import gptmap
from gptmap.cli import printing
from gptmap.cli.flags import FlagSpeller
from gptmap.errors import GptmapError, GptmapWarning, os_errors
from gptmap.spelling import spelled_by

BAD_INPUT, INTERRUPTED = 2, 130


def convert(function: str, options: Mapping[str, Any]) -> None:
    with messages():
        speaks = not options["mpi"] or _leads()
    interrupted = "interrupted; nothing was committed. Run again with --resume to continue."
    with messages(speaks, interrupted), _progress_bar(speaks and not options["dry_run"]) as progress:
        result = getattr(gptmap, function)(**options, progress=progress)
    if speaks:
        typer.echo(printing.conversion(result))


def _leads() -> bool:
    from gptmap.running.team import MpiTeam

    return MpiTeam().leads


@contextmanager
def messages(speaks: bool = True, interrupted: str = "interrupted.") -> Iterator[None]:
    def say(label: str, message: object) -> None:
        if speaks:
            print(printing.labelled(label, str(message)), file=sys.stderr)

    with warnings.catch_warnings(), spelled_by(FlagSpeller()):
        warnings.simplefilter("default", GptmapWarning)
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        try:
            with os_errors():
                yield
        except GptmapError as error:
            say("error", error)
            raise typer.Exit(BAD_INPUT) from None
        except KeyboardInterrupt:
            say("error", interrupted)
            raise typer.Exit(INTERRUPTED) from None


@contextmanager
def _progress_bar(wanted: bool) -> Iterator[Callable[[int, int], None] | None]:
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    bar = Progress(BarColumn(), DownloadColumn(), TimeRemainingColumn(), console=Console(stderr=True), transient=True)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that the Hub's own download bars have the terminal first

    try:
        yield advance
    finally:
        bar.stop()
