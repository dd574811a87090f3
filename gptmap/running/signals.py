"""Holding back the signals that end a run, over the stretches that must not be cut short.

Python runs handlers in the main thread only. So nothing here applies to another thread, which is never interrupted.
"""

from __future__ import annotations

import signal
import threading
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Callable, Iterable, Iterator, Optional, Union

Handler = Union[Callable[[int, Optional[FrameType]], object], int, None]

CTRL_C = (signal.SIGINT,)
ENDING = tuple(number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP"))

_usual_handlers: dict[int, Handler] = {}  # of the signals that are held
_waiting: set[int] = set()
_exits_when_done = False


def exit_follows() -> None:
    """Say that the process ends with its conversion: once that is done, no signal may change the exit status."""
    global _exits_when_done
    _exits_when_done = True


@contextmanager
def held(numbers: Iterable[int]) -> Iterator[None]:
    """Keep these signals for the end of the block. If it ends well, a KeyboardInterrupt is too late, and is dropped."""
    taken = [number for number in numbers if _can_hold(number)]
    try:
        for number in taken:
            _usual_handlers[number] = signal.getsignal(number)
            signal.signal(number, _keep)
        yield
    except BaseException:
        _release(taken)
        raise
    if _exits_when_done:
        _usual_handlers.update(dict.fromkeys(taken, signal.SIG_IGN))
    with suppress(KeyboardInterrupt):
        _release(taken)


@contextmanager
def ctrl_c_allowed(kills: bool = False) -> Iterator[None]:
    """Let a held Ctrl-C through within the block, beginning with one that has been waiting.

    With `kills` it ends the process instead of raising, which works in a call that never returns to Python too.
    """
    if not (_in_main_thread() and signal.SIGINT in _usual_handlers):
        yield
        return
    usual = _usual_handlers[signal.SIGINT]
    try:
        _deliver(signal.SIGINT, signal.SIG_DFL if kills and usual is signal.default_int_handler else usual)
        yield
    finally:
        signal.signal(signal.SIGINT, _keep)


def ctrl_c_is_waiting() -> bool:
    """Whether a KeyboardInterrupt is held back. A program's own handler may have other plans."""
    raises = _usual_handlers.get(signal.SIGINT) is signal.default_int_handler
    return raises and signal.SIGINT in _waiting and _in_main_thread()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _can_hold(number: int) -> bool:
    """None stands for a handler that was set outside Python, which could not be put back."""
    return _in_main_thread() and signal.getsignal(number) not in (None, signal.SIG_IGN, _keep)


def _keep(number: int, frame: FrameType | None) -> None:
    _waiting.add(number)


def _release(numbers: Iterable[int]) -> None:
    with ExitStack() as stack:  # goes on to the other signals if a handler raises
        for number in numbers:
            if number in _usual_handlers:
                stack.callback(_deliver, number, _usual_handlers.pop(number))


def _deliver(number: int, handler: Handler) -> None:
    signal.signal(number, handler)
    if number in _waiting:
        _waiting.remove(number)
        signal.raise_signal(number)
