"""The processes that share a conversion: one alone, or MPI's ranks."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

from gptmap.errors import GptmapError, os_errors
from gptmap.extras import require

T = TypeVar("T")


class Team:
    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def together(self, work: Callable[[], T]) -> T:
        """Do the work on every rank, and wait for all. If it fails on one, it fails on each."""
        return work()

    def leader_does(self, work: Callable[[], None]) -> None:
        self.together(work if self.leads else lambda: None)

    def share(self, sizes: Sequence[int]) -> list[int]:
        """The rank that takes each item: the largest first, to whichever rank has least."""
        loads, owners = [0] * self.size, [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += sizes[index]
        return owners


class MpiTeam(Team):
    def __init__(self) -> None:
        require("--mpi", "mpi4py")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise GptmapError("mpi4py found no MPI library. Load your cluster's, or pip install mpich.") from error
        self._world: Any = MPI.COMM_WORLD
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()

    def gather(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    def together(self, work: Callable[[], T]) -> T:
        try:
            with os_errors():
                result = work()
        except Exception as error:  # of any kind, or the other ranks would wait for ever
            self._raise_first(str(error) if isinstance(error, GptmapError) else repr(error))
            raise
        self._raise_first(None)
        return result

    def _raise_first(self, failure: str | None) -> None:
        failures = self.gather(failure)
        for rank, message in enumerate(failures):
            if message is not None:
                raise GptmapError(message if all(failures) else f"On rank {rank}: {message}")
