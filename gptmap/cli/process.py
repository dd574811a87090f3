"""Running a public function as a command, with its warnings, errors, progress bar and exit status."""

from __future__ import annotations

import atexit
import gc
import json
import logging
import os
import shlex
import sys
import traceback
import warnings
from contextlib import contextmanager, suppress
from typing import Any, Iterator, NamedTuple, NoReturn, TextIO

import gptmap
from gptmap.errors import GptmapError, GptmapWarning, NotFiniteError, Speller, os_errors, spelled_by
from gptmap.execution.ranks import CTRL_C, MpiGroup, deferring_signals, exit_follows
from gptmap.kinds import Arguments
from gptmap.progress import Progress, progress_bar
from gptmap.results.result import as_json
from gptmap.results.text import labelled

CHECK_FAILED = SCRIPT_FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


def write_line(stream: TextIO, text: str) -> OSError | None:
    """Write a line to a stream, and return any error instead of raising it.

    After an error, later output to that stream is discarded.
    """
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except OSError as error:
        discard(stream)
        return error
    return None


def discard(stream: TextIO) -> None:
    """Redirect a failed stream to /dev/null, so that Python's final flush cannot fail and change the exit status."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class FlagSpeller(Speller):
    """Writes options in messages as flags, such as `--pad-rows mean` for `pad_rows="mean"`."""

    def option(self, name: str, value: object) -> str:
        flag = name.replace("_", "-")
        if value is False:
            return f"--no-{flag}"
        if value is None or value is True:
            return f"--{flag}"
        return f"--{flag} {shlex.quote(str(value))}"

    def command(self, name: str) -> str:
        return f"gptmap {name.replace('_', '-')}"


def prepare_process() -> None:
    """Tune the interpreter and the environment for a process that runs one command and then exits."""
    exit_follows()
    # Collecting garbage while torch and transformers are imported, and again at exit, takes over a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed before the start
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    # Libraries read these as they are imported. By default, numpy's idle BLAS threads spin for 2**28 cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # tqdm draws the bars of the Hub's client and of transformers.
    os.environ.setdefault("TQDM_LEAVE", "")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TQDM_DISABLE", "1")


class ErrorStyle(NamedTuple):
    """How a command reports an error: whether it prints, whether it adds JSON, and which exit status it uses."""

    prints: bool = True  # of several MPI ranks, only one does
    as_json: bool = False
    interrupted: str = "interrupted."
    status_if_not_finite: int = BAD_INPUT

    def refuse(self, message: object) -> None:
        if self.prints:
            _say("error", message)
        if self.prints and self.as_json:
            show_json_error(message)


def show_json_error(message: object) -> None:
    write_line(sys.stdout, json.dumps({"error": str(message)}, indent=2))


def convert(function: str, options: Arguments) -> None:
    """Run a public function that writes a folder."""
    mpi = options["mpi"]
    dry_run = options["dry_run"]
    with deferring_signals(CTRL_C if mpi else ()):
        with messages(ErrorStyle(as_json=options["json"])):
            prints = not mpi or MpiGroup().leads
        style = ErrorStyle(
            prints, options["json"], "interrupted; nothing was committed. Run again with --resume to continue."
        )
        with messages(style), _progress_bar(prints and not dry_run) as progress:
            result = _call(function, {**options, "progress": progress})
    if prints:
        text = as_json(result) if options["json"] else str(result)
        (show if dry_run else announce)(text)


def examine(function: str, options: Arguments, shows_progress: bool = False) -> NoReturn:
    """Call a public function that writes no files, print its result, and exit with 1 if the model failed a check."""
    style = ErrorStyle(as_json=options["json"], status_if_not_finite=CHECK_FAILED)
    with messages(style), _progress_bar(shows_progress, counts_bytes=False) as progress:
        result = _call(function, {**options, "progress": progress})
    show(as_json(result) if options["json"] else str(result))
    raise SystemExit(max(map(_status_of, getattr(result, "checkpoints", [result]))))


def _status_of(result: Any) -> int:
    if hasattr(result, "error"):  # a checkpoint of a run that has no result
        return CHECK_FAILED if result.not_finite else BAD_INPUT
    faults = getattr(result, "faults", ())
    return 0 if result and not faults else CHECK_FAILED


def run_script(options: Arguments) -> None:
    """Run the `launch` command. The script's own logs, warnings and tracebacks are shown as Python would show them."""
    exit_follows(False)  # training goes on after a mapped folder is written, and must still obey signals
    usual_display = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *details: Any, **others: Any) -> None:
        if issubclass(category, GptmapWarning):
            _say("warning", message)
        else:
            usual_display(message, category, *details, **others)

    with warnings.catch_warnings(), spelled_by(FlagSpeller()), _as_exit_status(ErrorStyle()):
        warnings.showwarning = show_warning
        try:
            result = _call("launch", options)
        except GptmapError:
            raise
        except Exception:
            write_line(sys.stderr, traceback.format_exc().rstrip())
            raise SystemExit(SCRIPT_FAILED) from None
    if result.dry_run:
        show(str(result))


def _call(function: str, options: Arguments) -> Any:
    """Look up a public function by its name, and call it with a command's options."""
    arguments = {name: value for name, value in options.items() if name != "json" and value not in (None, ())}
    if "no_sync" in arguments:
        arguments["sync"] = not arguments.pop("no_sync")
    return getattr(gptmap, function)(**arguments)


def show(text: str) -> None:
    """Print a command's result. If that fails, exit with an error, unless the reader has only closed the pipe."""
    failure = write_line(sys.stdout, text)
    if failure and not isinstance(failure, BrokenPipeError):
        _say("error", f"Standard output: {failure.strerror}.")
        raise SystemExit(BAD_INPUT)


def announce(text: str) -> None:
    """Print that an output was written. If printing fails, only warn, since the output is there all the same."""
    failure = write_line(sys.stdout, text)
    if failure and not isinstance(failure, BrokenPipeError):
        _say("warning", f"Standard output: {failure.strerror}.")


def _say(label: str, message: object) -> None:
    write_line(sys.stderr, labelled(label, str(message)))


@contextmanager
def messages(style: ErrorStyle = ErrorStyle()) -> Iterator[None]:
    """Return a context manager that prints warnings, and turns an error into a message and an exit status."""

    def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if style.prints and (issubclass(category, GptmapWarning) or sys.stderr.isatty()):
            _say("warning", message)

    with warnings.catch_warnings(), _logs_on_a_terminal_only(), spelled_by(FlagSpeller()):
        warnings.simplefilter("default", GptmapWarning)
        warnings.showwarning = show_warning
        with _as_exit_status(style), os_errors():
            yield


@contextmanager
def _as_exit_status(style: ErrorStyle) -> Iterator[None]:
    """Turn a GptmapError or Ctrl-C into a message and an exit status."""
    try:
        yield
    except GptmapError as error:
        style.refuse(error)
        raise SystemExit(style.status_if_not_finite if isinstance(error, NotFiniteError) else BAD_INPUT) from None
    except KeyboardInterrupt:
        style.refuse(style.interrupted)
        raise SystemExit(INTERRUPTED) from None


@contextmanager
def reporting_bugs() -> Iterator[None]:
    """End with status 2 after an unexpected exception. Python's own status 1 would mean that a check failed."""
    try:
        yield
    except Exception as error:
        write_line(sys.stderr, traceback.format_exc())
        style = ErrorStyle(as_json="--json" in sys.argv)
        style.refuse(f"gptmap did not expect this {type(error).__name__}. Please report it, with the lines above.")
        raise SystemExit(BAD_INPUT) from None


@contextmanager
def _logs_on_a_terminal_only() -> Iterator[None]:
    """Hide other libraries' log messages unless standard error is a terminal. gptmap itself logs nothing."""
    before = logging.root.manager.disable
    if not sys.stderr.isatty():
        logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def _progress_bar(wanted: bool, counts_bytes: bool = True) -> Iterator[Progress | None]:
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    try:
        with progress_bar(counts_bytes) as advance:
            yield advance
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # the terminal has gone
            discard(sys.stderr)
