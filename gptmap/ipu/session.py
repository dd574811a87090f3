"""Live sessions, through the few members that gptmap uses. popxl is never imported."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Iterator, Mapping, Protocol, Sequence

import numpy as np

from gptmap.errors import GptmapError, os_errors
from gptmap.formats.stored import ArraySpec, MemoryArray
from gptmap.ipu.recognition import recognise, without_fwd
from gptmap.ipu.sharding import CORRECTED, STOCK, Sharding
from gptmap.ipu.state import State
from gptmap.model.logical import Origin
from gptmap.running.executor import Executor
from gptmap.running.steps import Step

WHERE = "The session"


class VariableDtype(Protocol):
    def as_numpy(self) -> type[np.generic]: ...


class Variable(Protocol):
    """A popxl variable. It is hashable; its `.name` and `.shape` are not the state's."""

    @property
    def shape_on_host(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> VariableDtype: ...


class Tree(Protocol):
    """popxl-addons' NamedTensors, or the like tree of arrays."""

    def to_dict(self) -> Mapping[str, Any]: ...


class Session(Protocol):
    """What gptmap needs of a session. popxl-addons' `TaskSession` and `gptmap.HostSession` both have it."""

    @property
    def state(self) -> Tree:
        """The session's variables, under their state names."""

    def write_variables_data(self, tensors: Any) -> None:
        """Copy arrays into their variables.

        Args:
            tensors: Anything whose `items()` gives each variable with its array.
        """

    def get_named_tensors_data(self) -> Tree:
        """Fetch every variable from the device.

        Returns:
            A tree like `state`, of arrays.
        """


def check_has(session: object, member: str) -> None:
    if not hasattr(session, member):
        raise GptmapError(f"Expected a PopXL session, but this {type(session).__name__} has no `{member}`.")


def read_session(session: Session) -> State:
    check_has(session, "get_named_tensors_data")
    arrays = session.get_named_tensors_data().to_dict()
    variables = without_fwd({name: MemoryArray(name, np.asarray(array)) for name, array in arrays.items()})
    named = without_fwd(session.state.to_dict()) if hasattr(session, "state") else {}
    return State(WHERE, variables, _with_shown_graph(recognise(variables, WHERE), named), Origin(in_memory=True))


def _with_shown_graph(found: Sharding, variables: Mapping[str, Variable]) -> Sharding:
    """A live variable says which of its entries each replica gets, and so shows the graph where its shape does not."""
    weight = next(filter(found.may_have_entries, found.table), None)
    if weight is None or found.graph or found.mesh.tp == 1:
        return found
    grouping = getattr(variables.get(weight.variable), "replica_grouping", None)
    assignment = list(getattr(grouping, "assignment", ()))
    for graph in (STOCK, CORRECTED):
        expected = replace(found, graph=graph).entry_assignment()
        if assignment[: len(expected)] == expected:
            return replace(found, graph=graph)
    return found


def fetch(session: Session) -> None:
    """An attached session uploads every variable at each write, those outside its state too.

    Without a fetch first, that would revert all that it has trained and that is not written.
    """
    session.get_named_tensors_data()


class SessionVariables:
    """A session's state as a destination. Nothing is read from the device to plan for it."""

    def __init__(self, state: Tree) -> None:
        check_has(state, "to_dict")
        named: Mapping[str, Variable] = state.to_dict()
        self._variables = without_fwd(named)
        self.specs = without_fwd({name: _spec(name, variable) for name, variable in named.items()})
        self.found = _with_shown_graph(recognise(self.specs, WHERE), self._variables)

    @classmethod
    def of(cls, session: Session) -> SessionVariables:
        check_has(session, "state")
        return cls(session.state)

    def mapping(self, steps: Sequence[Step]) -> dict[Variable, np.ndarray]:
        return {self._variables[name]: array for name, array in Executor().to_arrays(steps).items()}

    def write(self, session: Session, steps: Sequence[Step], origin: Origin, jobs: int | None) -> None:
        """Write in one call, since each uploads the whole state, but with one variable in memory at a time.

        Every value is read once beforehand, so that a bad one leaves the session as it was.
        """
        executor, written = Executor(jobs), 0
        Executor(jobs, memory_bytes=max(step.nbytes for step in steps)).check(steps)
        origin.check_unchanged()

        def items() -> Iterator[tuple[Variable, np.ndarray]]:
            nonlocal written
            for step in steps:
                arrays = executor.to_arrays([step])
                for name in list(arrays):
                    yield self._variables[name], arrays.pop(name)
                    written += 1

        fetch(session)
        try:
            with os_errors():
                session.write_variables_data(_LazyItems(items))
                origin.check_unchanged()
        except GptmapError as error:
            if not written:
                raise
            raise GptmapError(
                f"{error}\nThe session is partly written: {written} variables are new. Load it again before use."
            ) from error


def _spec(name: str, variable: Variable) -> ArraySpec:
    return ArraySpec(name, tuple(variable.shape_on_host), np.dtype(variable.dtype.as_numpy()).name)


class _LazyItems:
    def __init__(self, items: Callable[[], Iterator[tuple[Variable, np.ndarray]]]) -> None:
        self.items = items
