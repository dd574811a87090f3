"""Running a few tokens through the graph before it gets float16 variables, to see whether its values fit."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Collection, Mapping

import numpy as np

from gptmap.architectures import edits_of
from gptmap.errors import GptmapError, command, option
from gptmap.execution.executor import Executor
from gptmap.formats.stored import ArraySpec, LazyArray
from gptmap.ipu.sharding import OPTIM, STOCK, Sharding
from gptmap.ipu.split import variable_steps
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.dims import Mesh
from gptmap.model.logical import Model
from gptmap.tensors.matrix import Matrix

if TYPE_CHECKING:
    from gptmap.graphs.stages import Float16Peak, Graph

PROBE_TOKENS = 16


class _UnwrittenVariable(LazyArray):
    """A variable in float32, read from the source in whichever direction that lies."""

    def __init__(self, spec: ArraySpec, matrix: Matrix) -> None:
        super().__init__(spec.name, spec.shape, "float32")
        self._matrix = matrix.built()
        self.is_column_major = not self._matrix.lies_along(0)

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        window = self._matrix[rows, columns]
        return window.T.read("float32").T if self.is_column_major else window.read("float32")


def build_graph(
    config: ModelConfig, sharding: Sharding, variables: Mapping[str, LazyArray], source_names: Collection[str] = ()
) -> Graph[Any]:
    """Build the application's forward pass over these variables. It is imported only now."""
    from gptmap.graphs.stages import GraphInputs

    weights = {name: array for name, array in variables.items() if not name.startswith(OPTIM)}
    inputs = GraphInputs(weights, frozenset(source_names), sharding.mesh.tp2, sharding.graph == STOCK, sharding.dtype)
    graph: Graph[Any] = config.model_type.application.load_graph()(config, inputs)
    return graph


def probe(model: Model) -> list[Float16Peak]:
    """Return the largest values that seeded tokens give. Those are near a real text's, and need no tokenizer.

    The graph is not cut into shards, so that each matrix is read in one sweep.
    """
    sharding = Sharding(model.config.model_type, model.layout, Mesh.of(1), "float16", model.config.sizes)
    steps = variable_steps(model, sharding, pad_rows="zero")  # the mean would take another pass
    variables = {step.targets[0].name: _UnwrittenVariable(step.targets[0], step.matrix) for step in steps}
    graph = build_graph(model.config, sharding, variables)
    ids = graph.as_input(np.random.RandomState(0).randint(model.config.vocab_size, size=PROBE_TOKENS))
    peaks: list[Float16Peak] = []
    with graph.replicas.on_threads(Executor().jobs):
        graph.run(graph.stages(ids), ids, peaks)
    return peaks


def with_overflow_check(model: Model, sharding: Sharding) -> Model:
    if not sharding.may_overflow or model.was_float16_state:
        return model
    return model.with_check(partial(_check_fits_float16, model))


def _check_fits_float16(model: Model) -> None:
    from gptmap.graphs.stages import describe_overflow

    overflow = describe_overflow(probe(model))
    if overflow:
        raise GptmapError(
            f"{overflow} An IPU would clip such values or give NaN.\n{way_out_of_overflow(model.config.model_type)} "
            f"To go on all the same, pass {option('allow_overflow', True)}."
        )


def way_out_of_overflow(model_type: ModelType) -> str:
    wider = f"Convert with {option('dtype', 'float32')}, and run the session in float32."
    rescaled = f" Or first make a model that computes the same and fits, with {command('rescale')}."
    return wider + (rescaled if edits_of(model_type).rescale else "")
