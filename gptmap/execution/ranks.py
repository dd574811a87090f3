"""Coordinating the MPI ranks that share a conversion, and deferring signals so that the ranks stay in step.

Python runs signal handlers only in the main thread, so other threads have nothing to defer.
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
    """Record whether this process exits right after its conversion, as the command line does.

    If so, signals are ignored once the output is complete, so that a finished conversion never reports a failure.
    """
    global _exits_when_done
    _exits_when_done = does


@contextmanager
def deferring_signals(numbers: Iterable[int]) -> Iterator[None]:
    """Defer these signals until the block ends. If the block succeeds, a deferred Ctrl-C is dropped."""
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
    """Return a context that lets Ctrl-C through while signals are otherwise deferred.

    If Ctrl-C was pressed earlier, it takes effect on entry. With `kills`, it ends the process instead of raising, and
    so also interrupts a call into C.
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
    """Whether a Ctrl-C has been deferred, and will raise KeyboardInterrupt."""
    raises = _usual_handlers.get(signal.SIGINT) is signal.default_int_handler
    return raises and signal.SIGINT in _waiting and _in_main_thread()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _can_hold(number: int) -> bool:
    """Whether this signal can be deferred. That needs the main thread, and a handler that Python can restore."""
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
    """The processes that share a conversion. This base class is a single process."""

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
        """Run the block on every rank, and wait for all. An error or a Ctrl-C on one rank is raised on all.

        The rank that fails calls `stop_others`, so that the others can skip the rest of their work.
        """
        yield

    def leader_finishes(self, work: Callable[[], None]) -> None:
        """Wait for all MPI ranks, and then run `work` on rank 0 only. If it fails, every rank raises."""
        work()

    def share(self, sizes: Sequence[int]) -> list[int]:
        """Assign items of these sizes to the ranks as evenly as possible, and return each item's rank."""
        loads = [0] * self.size
        owners = [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += sizes[index]
        return owners


class MpiGroup(ProcessGroup):
    """The processes that mpiexec has started.

    Use it only while Ctrl-C is deferred. A rank that left early would keep the others waiting for ever.
    """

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
        """Wait for all ranks by polling, because MPI's own barrier ignores signals and keeps a core busy."""
        meeting = self._world.Ibarrier()
        while not meeting.Test():
            if ctrl_c_is_waiting():
                on_ctrl_c()
                on_ctrl_c = _nothing
            time.sleep(POLL_SECONDS)

    def _share_outcome(self, error: BaseException | None) -> None:
        """If any rank has failed, raise its error on every rank."""
        if any(self.gather(isinstance(error, KeyboardInterrupt))):
            raise KeyboardInterrupt
        failures = self.gather(_describe(error) if error else None)
        for rank, message in enumerate(failures):
            if message is not None:
                raise GptmapError(message if all(failures) else f"On rank {rank}: {message}")


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, GptmapError) else repr(error)
