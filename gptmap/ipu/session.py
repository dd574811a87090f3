"""Live sessions, through the few members that gptmap uses. popxl is never imported."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, Protocol, Sequence

import numpy as np

from gptmap.errors import GptmapError, os_errors
from gptmap.formats.stored import ArraySpec, MemoryArray
from gptmap.ipu.reader import State
from gptmap.ipu.recognition import recognise, without_fwd
from gptmap.model.logical import Origin
from gptmap.running.executor import Executor
from gptmap.running.steps import Step

WHERE = "The session"


class Dtype(Protocol):
    def as_numpy(self) -> Any: ...


class Variable(Protocol):
    """A popxl variable. It is hashable; its `.name` and `.shape` are not the state's."""

    @property
    def shape_on_host(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> Dtype: ...


class Tree(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


class Session(Protocol):
    """popxl-addons' TaskSession, or gptmap.HostSession."""

    @property
    def state(self) -> Tree: ...

    def write_variables_data(self, tensors: Any) -> None: ...

    def get_named_tensors_data(self) -> Tree: ...


def read_session(session: Session) -> State:
    _check_has(session, "get_named_tensors_data")
    arrays = session.get_named_tensors_data().to_dict()
    variables = without_fwd({name: MemoryArray(name, np.asarray(array)) for name, array in arrays.items()})
    return State(WHERE, variables, recognise(variables, WHERE), Origin(in_memory=True))


def _check_has(session: Session, member: str) -> None:
    if not hasattr(session, member):
        raise GptmapError(f"Expected a PopXL session, but this {type(session).__name__} has no `{member}`.")


class SessionTarget:
    """A session as a destination. Nothing is read from the device to plan for it."""

    def __init__(self, session: Session) -> None:
        _check_has(session, "state")
        state: Mapping[str, Variable] = session.state.to_dict()
        self._session, self._variables = session, without_fwd(state)
        self.specs = without_fwd(
            {
                name: ArraySpec(name, tuple(v.shape_on_host), np.dtype(v.dtype.as_numpy()).name)
                for name, v in state.items()
            }
        )
        self.found = recognise(self.specs, WHERE)

    def mapping(self, steps: Sequence[Step]) -> dict[Any, np.ndarray]:
        arrays = Executor().to_arrays(steps)
        self._fetch_unless_complete(steps)
        return {self._variables[name]: array for name, array in arrays.items()}

    def write(self, steps: Sequence[Step], jobs: int | None) -> None:
        """One call, since each uploads the whole state, but with one variable in memory at a time."""
        executor, written = Executor(jobs), 0

        def items() -> Iterator[tuple[Variable, np.ndarray]]:
            nonlocal written
            for step in steps:
                arrays = executor.to_arrays([step])
                while arrays:
                    name = next(iter(arrays))
                    yield self._variables[name], arrays.pop(name)
                    written += 1

        self._fetch_unless_complete(steps)
        try:
            with os_errors():
                self._session.write_variables_data(_LazyItems(items))
        except GptmapError as error:
            if not written:
                raise
            raise GptmapError(
                f"{error}\nThe session is partly written: {written} variables are new. Load it again before use."
            ) from error

    def _fetch_unless_complete(self, steps: Sequence[Step]) -> None:
        """An attached session uploads every variable, which would revert the trained ones that we leave alone."""
        if sum(len(step.targets) for step in steps) < len(self._variables):
            self._session.get_named_tensors_data()


class _LazyItems:
    def __init__(self, items: Callable[[], Iterator[tuple[Variable, np.ndarray]]]) -> None:
        self.items = items
