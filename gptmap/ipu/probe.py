"""The probe: a short forward pass that checks whether a model works with a session's dtype and norm epsilon."""

from __future__ import annotations

import math
import threading
from concurrent.futures import Executor as Pool
from typing import TYPE_CHECKING, Any, Collection, Generator, Sequence

import numpy as np

from gptmap.errors import GptmapError, command, option, warn
from gptmap.execution.executor import Executor
from gptmap.ipu.app_config import AppSettings, NearEpsilon
from gptmap.ipu.graph import UnwrittenVariable, build_graph
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.split import variable_steps
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.dims import Mesh
from gptmap.model.table import Role
from gptmap.model.unsharded import Model

if TYPE_CHECKING:
    from gptmap.graphs.stages import Graph
    from gptmap.results.peaks import Float16Peak

PROBE_TOKENS = 32
MARGIN = 1.5  # a real text has been seen to give values this much larger than the probe's
LARGEST_EPSILON_SHIFT = 0.1  # of a logit


class Probe:
    """A forward pass on a few random tokens, which looks for activations that overflow float16.

    It runs one layer at a time, so that a conversion can write each layer without reading it from the disk again.

    Attributes:
        peaks: The largest activation of each kind in each layer, once the probe has run.
    """

    def __init__(self, model: Model, checks_float16: bool = False, epsilon: NearEpsilon | None = None) -> None:
        """Prepare the probe.

        If the preset's layer-norm epsilon differs from the model's, pass it as `epsilon`. The probe then runs with
        both, and compares the outputs.
        """
        self._model = model
        self._checks_float16 = checks_float16
        self._epsilon = epsilon
        self.peaks: list[Float16Peak] = []

    @classmethod
    def before_writing(
        cls, model: Model, dtype: str, settings: AppSettings | None, allow_overflow: bool
    ) -> Probe | None:
        """Return the probe to run before a model is written, or None if there is nothing to check.

        A conversion to float16 is checked for overflow, unless the input is a float16 checkpoint or the user allows
        overflow. A preset with a slightly different layer-norm epsilon is checked too.
        """
        checks_float16 = dtype == "float16" and not (allow_overflow or model.was_float16_state)
        epsilon = settings.near_epsilon(model.config) if settings else None
        return cls(model, checks_float16, epsilon) if checks_float16 or epsilon else None

    def run(self) -> None:
        """Run the probe by itself, and not as part of a conversion."""
        Executor().check([], self)

    def __call__(self, pool: Pool, threads: int) -> Generator[Collection[str], None, None]:
        """Run the probe one layer at a time. Before each layer, yield the names of the weights to convert next."""
        from threadpoolctl import threadpool_limits

        own = _ProbePass(self._model, self._model.config, pool, threads)
        other = self._epsilon and _ProbePass(self._model, self._epsilon.config, pool, threads)
        with threadpool_limits(1, "blas"):
            for sources in own.last_reads():
                yield sources
                peaks = own.advance()
                self.peaks += peaks
                if self._checks_float16:
                    _check_fits_float16(peaks, self._model.config.model_type)
                if other:
                    other.advance()
        if self._epsilon and other:
            _check_epsilon(self._epsilon, shift=float(np.abs(own.output - other.output).max()))


class _ProbePass:
    """One forward pass for the probe. It runs at degree 1, so that each matrix is read from start to end."""

    def __init__(self, model: Model, config: ModelConfig, pool: Pool, threads: int) -> None:
        sizes = {**config.sizes, "sequence_length": PROBE_TOKENS}
        sharding = Sharding(config.model_type, model.layout, Mesh.of(1), "float16", sizes)
        steps = variable_steps(model, sharding, pad_rows="zero")  # the mean would take another pass
        self._sources = {step.targets[0].name: step.source for step in steps}
        memory = threading.local()
        variables = {step.targets[0].name: UnwrittenVariable(step.targets[0], step.matrix, memory) for step in steps}
        score = config.model_type.table.hf_name(Role.SCORE)
        self._graph: Graph[Any] = build_graph(config, sharding, variables, [score] if score else ())
        self._graph.replicas.use_threads(pool, threads)
        self.output = self._graph.as_input(_frequent_tokens(config.vocab_size, self._graph.positions))
        self._stages = list(self._graph.stages(self.output))
        has_head = model.layout.predicts_tokens or model.matrix_of(Role.SCORE) is not None
        if self._graph.head and not has_head:
            self._stages.pop()  # the graph would run the tied head, which this session does not
        self._waiting = iter(self._stages)

    def last_reads(self) -> list[set[str]]:
        """Return, for the embedding, each layer and the head, the names of the weights that are last used there."""
        last_stage = {}
        for number, stage in enumerate(self._stages):
            for place in stage.places:
                last_stage[self._sources[self._graph.state_names[place.variable]]] = number
        reads: list[set[str]] = [set() for _ in self._stages]
        for source, number in last_stage.items():
            reads[number].add(source)
        return reads

    def advance(self) -> list[Float16Peak]:
        """Run the next part of the forward pass, such as a layer, and return its largest activations."""
        peaks: list[Float16Peak] = []
        self.output = self._graph.run([next(self._waiting)], self.output, peaks)
        return peaks


def _frequent_tokens(vocab: int, positions: int | None) -> np.ndarray:
    """Draw the probe's token ids, favouring low ones. Those are frequent tokens, which give the largest activations."""
    count = min(PROBE_TOKENS, positions or PROBE_TOKENS)
    ranks = np.exp(np.random.RandomState(0).uniform(0, math.log(vocab + 1), count))
    return np.asarray(ranks - 1, int)


def _check_fits_float16(peaks: Sequence[Float16Peak], model_type: ModelType) -> None:
    if overflow := overflow_advice(peaks, model_type, MARGIN):
        raise GptmapError(f"{overflow} To go on all the same, pass {option('allow_overflow', True)}.")


def overflow_advice(peaks: Sequence[Float16Peak], model_type: ModelType, margin: float = 1) -> str | None:
    """Say which activations overflow float16 and what the user can do, or return None if all of them fit."""
    from gptmap.graphs.stages import describe_overflow, is_coarse

    overflow = describe_overflow(peaks, margin)
    if overflow is None:
        return None
    advice = f"{overflow}\nConvert with {option('dtype', 'float32')}, and run the session in float32."
    if model_type.application.edits.rescale or (any(map(is_coarse, peaks)) and not model_type.head_is_tied):
        advice += f" Or first make a model that computes the same and fits, with {command('rescale')}."
    return advice


def _check_epsilon(epsilon: NearEpsilon, shift: float) -> None:
    advice = f"Set it to the model's, {epsilon.own}."
    if not shift <= LARGEST_EPSILON_SHIFT:
        raise GptmapError(f"{epsilon.statement}, which moves the model's outputs by {shift:.2g}.\n{advice}")
    warn(f"{epsilon.statement}, which moves the outputs slightly. {advice}")


def with_epsilon_check(model: Model, settings: AppSettings | None) -> Model:
    """Return the model with a pending check that the preset's layer-norm epsilon barely changes its outputs."""
    epsilon = settings.near_epsilon(model.config) if settings else None
    return model.with_check(Probe(model, epsilon=epsilon).run) if epsilon else model
