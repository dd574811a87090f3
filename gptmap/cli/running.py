"""Running an API call as a command: warnings, errors, progress and the exit status."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from contextlib import contextmanager
from typing import TYPE_CHECKING, Callable, Iterator

import typer

from gptmap.cli import printing
from gptmap.cli.flags import FlagSpeller
from gptmap.cli.streams import discard, write_line
from gptmap.errors import GptmapError, GptmapWarning, os_errors
from gptmap.running import signals
from gptmap.running.team import MpiTeam
from gptmap.spelling import spelled_by

if TYPE_CHECKING:
    from gptmap.running.results import Conversion
    from gptmap.running.share_writer import Progress

BAD_INPUT, INTERRUPTED = 2, 130


def prepare_process() -> None:
    """What only a process that runs one command, and then exits, may do."""
    signals.exit_follows()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed before the start
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    # Libraries read these as they are imported. tqdm draws the bars of the Hub's client and of transformers.
    os.environ.setdefault("TQDM_LEAVE", "")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TQDM_DISABLE", "1")


def convert(run: Callable[[Progress | None], Conversion], *, mpi: bool, dry_run: bool) -> None:
    """Run a command that writes a folder. `run` calls the API with the progress callback that it is given."""
    with signals.held(signals.CTRL_C if mpi else ()):
        with messages():
            speaks = not mpi or MpiTeam().leads
        interrupted = "interrupted; nothing was committed. Run again with --resume to continue."
        with messages(speaks, interrupted), _progress_bar(speaks and not dry_run) as progress:
            result = run(progress)
    if speaks and dry_run:
        show(printing.conversion(result))
    elif speaks:
        announce(printing.conversion(result))


def show(text: str) -> None:
    """Print what a command was run for. Failing to is an error, unless the reader has had enough and left."""
    failure = write_line(sys.stdout, text)
    if failure and not isinstance(failure, BrokenPipeError):
        _say("error", f"Standard output: {failure.strerror}.")
        raise typer.Exit(BAD_INPUT)


def announce(text: str) -> None:
    """Print news of an output. The exit status speaks of that output, so failing to print does not change it."""
    failure = write_line(sys.stdout, text)
    if failure and not isinstance(failure, BrokenPipeError):
        _say("warning", f"Standard output: {failure.strerror}.")


def _say(label: str, message: object) -> None:
    write_line(sys.stderr, printing.labelled(label, str(message)))


@contextmanager
def messages(speaks: bool = True, interrupted: str = "interrupted.") -> Iterator[None]:
    """Print the block's warnings, and turn its errors into a message and an exit status."""

    def say(label: str, message: object) -> None:
        if speaks:
            _say(label, message)

    def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if issubclass(category, GptmapWarning) or sys.stderr.isatty():
            say("warning", message)

    with warnings.catch_warnings(), _logs_on_a_terminal_only(), spelled_by(FlagSpeller()):
        warnings.simplefilter("default", GptmapWarning)
        warnings.showwarning = show_warning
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
def _logs_on_a_terminal_only() -> Iterator[None]:
    """gptmap logs nothing, so every log line is another library's."""
    before = logging.root.manager.disable
    if not sys.stderr.isatty():
        logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def _progress_bar(wanted: bool) -> Iterator[Progress | None]:
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that the Hub's own download bars have the terminal first

    try:
        yield advance
    finally:
        try:
            bar.stop()
        except OSError:  # the terminal has gone, perhaps after the commit
            discard(sys.stderr)
