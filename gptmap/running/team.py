"""The processes that share a conversion: one alone, or MPI's ranks."""

from __future__ import annotations

import sys
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, Callable, Sequence, TypeVar

from gptmap.errors import GptmapError, os_errors
from gptmap.extras import require
from gptmap.running import signals
from gptmap.spelling import option

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")
POLL_SECONDS = 0.002


def _nothing() -> None:
    pass


class Team:
    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def together(self, work: Callable[[], T], stop_others: Callable[[], None] = _nothing) -> T:
        """Do the work on every rank, and wait for all. If it fails or is interrupted on one, it is on each.

        That rank calls `stop_others`, to spare them the rest of their work.
        """
        return work()

    def leader_does(self, work: Callable[[], None]) -> None:
        self.together(work if self.leads else _nothing)

    def leader_finishes(self, work: Callable[[], None]) -> None:
        """As `leader_does`, but it starts only once every rank is here, and lets no held Ctrl-C through."""
        work()

    def share(self, sizes: Sequence[int]) -> list[int]:
        """The rank that takes each item: the largest first, to whichever rank has least."""
        loads, owners = [0] * self.size, [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += sizes[index]
        return owners


class MpiTeam(Team):
    """Use it with Ctrl-C held: a rank that left between two meetings would keep the others waiting for ever."""

    def __init__(self) -> None:
        require(option("mpi", True), "mpi4py")
        # Starting MPI waits for every rank, and so for ever if Ctrl-C has ended one that was slower to get here.
        starting = nullcontext() if "mpi4py.MPI" in sys.modules else signals.ctrl_c_allowed(kills=True)
        try:
            with starting:
                from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise GptmapError("mpi4py found no MPI library. Load your cluster's, or pip install mpich.") from error
        self._world: Intracomm = MPI.COMM_WORLD
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()

    def gather(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    def together(self, work: Callable[[], T], stop_others: Callable[[], None] = _nothing) -> T:
        try:
            with signals.ctrl_c_allowed(), os_errors():
                result = work()
        except BaseException as error:  # of any kind, or the other ranks would wait for ever
            stop_others()
            self._wait_for_all(_nothing)
            self._share_outcome(error)
            raise
        self._wait_for_all(stop_others)
        self._share_outcome(KeyboardInterrupt() if signals.ctrl_c_is_waiting() else None)
        return result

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
            if signals.ctrl_c_is_waiting():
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
