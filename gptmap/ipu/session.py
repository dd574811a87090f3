"""Reading and filling live PopXL sessions. Only a few of their methods are used, and popxl is never imported."""

from __future__ import annotations

from typing import Any, Callable, Iterator, List, Mapping, Protocol, Sequence

import numpy as np

from gptmap.errors import GptmapError, command, os_errors
from gptmap.execution.executor import Executor
from gptmap.execution.steps import ReadingCheck, Step
from gptmap.formats.stored import ArraySpec, MemoryArray
from gptmap.ipu.checkpoint import RawState
from gptmap.ipu.recognition import recognise, without_fwd
from gptmap.ipu.sharding import MOMENTS, Sharding
from gptmap.kinds import HasStateDict
from gptmap.model.config import ModelConfig
from gptmap.model.mismatches import ConfigMismatch
from gptmap.model.table import Task
from gptmap.model.unsharded import Origin

WHERE = "The session"
# Takes a model's departures from the stock graph, and returns those from the graph as it has been adapted.
Adaptation = Callable[[ModelConfig, List[ConfigMismatch]], List[ConfigMismatch]]
ADAPTATION = "_gptmap_adaptation"  # the attribute of an application's config, and of a session's IR, that holds one


class VariableDtype(Protocol):
    def as_numpy(self) -> type[np.generic]: ...


class PopxlVariable(Protocol):
    """The part of a popxl variable's interface that gptmap uses: its shape on the host, and its dtype."""

    @property
    def shape_on_host(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> VariableDtype: ...


class NamedTree(Protocol):
    """A tree of named values, such as popxl-addons' NamedTensors."""

    def to_dict(self) -> Mapping[str, Any]: ...


class Session(Protocol):
    """The interface that gptmap needs from a session. Graphcore's `TaskSession` and `HostSession` both implement it."""

    @property
    def state(self) -> NamedTree:
        """The session's variables, under the names that a checkpoint gives them."""

    def write_variables_data(self, tensors: Any) -> None:
        """Copy arrays into their variables.

        Args:
            tensors: Anything whose `items()` gives each variable with its array.
        """

    def get_named_tensors_data(self) -> NamedTree:
        """Fetch every variable from the device.

        Returns:
            A tree like `state`, of arrays.
        """


def check_has(session: object, member: str) -> None:
    if not hasattr(session, member):
        advice = f"\nA torch model goes through {command('to_ipu')} first." if isinstance(session, HasStateDict) else ""
        raise GptmapError(f"Expected a PopXL session, but this {type(session).__name__} has no `{member}`.{advice}")


def read_session(session: Session) -> RawState:
    """Fetch a live session's variables. Refuse a session whose trained weights can no longer be fetched."""
    check_has(session, "get_named_tensors_data")
    arrays = session.get_named_tensors_data().to_dict()
    variables = without_fwd({name: MemoryArray(name, np.asarray(array)) for name, array in arrays.items()})
    if is_left_unfetched(session) and _trains(session, recognise(variables, WHERE)):
        raise GptmapError(
            "The session has trained since its weights were last fetched, and it is no longer attached, so the host "
            "has only the older weights.\nRead it, or call weights_to_host(), before its `with` block ends. "
            "Attaching it again would overwrite the trained weights on the device."
        )
    live_variables = without_fwd(session.state.to_dict()) if hasattr(session, "state") else {}
    origin = Origin(in_memory=True)
    length = known_length(session)
    return RawState(WHERE, variables, origin, live_variables=live_variables, sequence_length=length)


def is_left_unfetched(session: object) -> bool:
    """Whether the session ran and then released the IPUs without copying its weights to the host."""
    is_in_sync = getattr(getattr(session, "_pb_session", None), "areHostWeightsInSync", None)
    return is_in_sync is not None and not getattr(session, "is_attached", True) and not is_in_sync()


def _trains(session: Any, form: Sharding) -> bool:
    """Whether the session trains, judged by its layout and by whether its graph has Adam's variables."""
    if form.moments or form.layout.task is Task.PRETRAINING:
        return True
    graph = getattr(getattr(session, "ir", None), "main_graph", None)
    if graph is None:
        return form.layout.classifies
    return any(variable.name.endswith(MOMENTS) for variable in graph.variables)


def known_length(session: object) -> int | None:
    """Return the session's sequence length, or None if it is unknown. Only a HostSession can know it."""
    return getattr(session, "_sequence_length", None)


def adaptation_of(session: object) -> Adaptation | None:
    return getattr(getattr(session, "ir", None), ADAPTATION, None)


def beyond_adaptation(session: object, config: ModelConfig, mismatches: list[ConfigMismatch]) -> list[ConfigMismatch]:
    """Return the model's settings that the session's graph does not support, allowing for any adaptation of it."""
    adaptation = adaptation_of(session)
    return adaptation(config, mismatches) if adaptation else mismatches


def fetch(session: Session) -> None:
    """Copy the IPUs' weights to the host.

    This must precede a write, because popxl then uploads all weights from the host, and not only the written ones.
    """
    session.get_named_tensors_data()


class SessionSpecs:
    """The names, shapes and dtypes of a session's variables, and the sharding that follows from them."""

    def __init__(self, form: Sharding, specs: Mapping[str, ArraySpec]) -> None:
        self.form = form
        self.specs = specs


class SessionVariables(SessionSpecs):
    """The variables of a live session that is to be filled. Nothing is read from the IPUs before `write` is called."""

    def __init__(self, state: NamedTree) -> None:
        check_has(state, "to_dict")
        named: Mapping[str, PopxlVariable] = state.to_dict()
        self._variables = without_fwd(named)
        specs = without_fwd({name: _spec(name, variable) for name, variable in named.items()})
        super().__init__(recognise(specs, WHERE, self._variables), specs)

    @classmethod
    def of(cls, session: Session) -> SessionVariables:
        check_has(session, "state")
        return cls(session.state)

    def mapping(self, steps: Sequence[Step], probe: ReadingCheck | None) -> dict[PopxlVariable, np.ndarray]:
        return {self._variables[name]: array for name, array in Executor().to_arrays(steps, probe).items()}

    def write(
        self, session: Session, steps: Sequence[Step], probe: ReadingCheck | None, origin: Origin, jobs: int | None
    ) -> None:
        """Write converted weights into the session, holding one variable in memory at a time.

        Every value is checked first, so a bad one leaves the session unchanged. There is only one write call, because
        each call uploads the whole state.
        """
        executor = Executor(jobs)
        written = 0
        Executor(jobs, memory_bytes=max(step.nbytes for step in steps)).check(steps, probe)
        origin.check_unchanged()

        def items() -> Iterator[tuple[PopxlVariable, np.ndarray]]:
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


def _spec(name: str, variable: PopxlVariable) -> ArraySpec:
    return ArraySpec(name, tuple(variable.shape_on_host), np.dtype(variable.dtype.as_numpy()).name)


class _LazyItems:
    def __init__(self, items: Callable[[], Iterator[tuple[PopxlVariable, np.ndarray]]]) -> None:
        self.items = items
