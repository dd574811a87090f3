"""The processes that share a conversion, and the signals that must not part them.

Python runs signal handlers in the main thread only, so another thread is never interrupted and holds nothing back.
"""

from __future__ import annotations

import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import FrameType
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Optional, Sequence, TypeVar, Union

from gptmap.errors import GptmapError, option, os_errors, require

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

Handler = Union[Callable[[int, Optional[FrameType]], object], int, None]

CTRL_C = (signal.SIGINT,)
ENDING = tuple(number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP"))

_usual_handlers: dict[int, Handler] = {}  # of the signals that are held
_waiting: set[int] = set()
_exits_when_done = False

T = TypeVar("T")
POLL_SECONDS = 0.002


def exit_follows(does: bool = True) -> None:
    """Say whether the process ends with its conversion. If so, a later signal must not change the exit status."""
    global _exits_when_done
    _exits_when_done = does


@contextmanager
def deferring_signals(numbers: Iterable[int]) -> Iterator[None]:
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
    """Whether the signal's handler can be put back. One that was set outside Python, shown as None, cannot."""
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


def _nothing() -> None:
    pass


class ProcessGroup:
    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    @contextmanager
    def together(self, stop_others: Callable[[], None] = _nothing) -> Iterator[None]:
        """Every rank runs the block, and waits for all. If it fails or is interrupted on one, it is on each.

        That rank calls `stop_others`, to spare them the rest of their work.
        """
        yield

    def leader_finishes(self, work: Callable[[], None]) -> None:
        """The leader does the work once every rank is here. No Ctrl-C gets through, and a failure is shared."""
        work()

    def share(self, sizes: Sequence[int]) -> list[int]:
        """Return the rank that takes each item: the largest first, to whichever rank has least."""
        loads = [0] * self.size
        owners = [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += sizes[index]
        return owners


class MpiGroup(ProcessGroup):
    """Use it with Ctrl-C held: a rank that left between two meetings would keep the others waiting for ever."""

    def __init__(self) -> None:
        require(option("mpi", True), "mpi4py")
        # Starting MPI waits for every rank, and so for ever if Ctrl-C has ended one that was slower to get here.
        starting = nullcontext() if "mpi4py.MPI" in sys.modules else ctrl_c_allowed(kills=True)
        try:
            with starting:
                from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise GptmapError("mpi4py found no MPI library. Load your cluster's, or pip install mpich.") from error
        self._world: Intracomm = MPI.COMM_WORLD
        self.rank = self._world.Get_rank()
        self.size = self._world.Get_size()

    def gather(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    @contextmanager
    def together(self, stop_others: Callable[[], None] = _nothing) -> Iterator[None]:
        try:
            with ctrl_c_allowed(), os_errors():
                yield
        except BaseException as error:  # of any kind, or the other ranks would wait for ever
            stop_others()
            self._wait_for_all(_nothing)
            self._share_outcome(error)
            raise
        self._wait_for_all(stop_others)
        self._share_outcome(KeyboardInterrupt() if ctrl_c_is_waiting() else None)

    def leader_finishes(self, work: Callable[[], None]) -> None:
        self._world.Barrier()
        try:
            if self.leads:
                with os_errors():
                    work()
        except BaseException as error:
            self._share_outcome(error)
            raise
        self._share_outcome(None)

    def _wait_for_all(self, on_ctrl_c: Callable[[], None]) -> None:
        """MPI's own waiting is deaf to signals, and spins on a core that a writer could use."""
        meeting = self._world.Ibarrier()
        while not meeting.Test():
            if ctrl_c_is_waiting():
                on_ctrl_c()
                on_ctrl_c = _nothing
            time.sleep(POLL_SECONDS)

    def _share_outcome(self, error: BaseException | None) -> None:
        """Raise the same on every rank, unless all have succeeded."""
        if any(self.gather(isinstance(error, KeyboardInterrupt))):
            raise KeyboardInterrupt
        failures = self.gather(_describe(error) if error else None)
        for rank, message in enumerate(failures):
            if message is not None:
                raise GptmapError(message if all(failures) else f"On rank {rank}: {message}")


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, GptmapError) else repr(error)
