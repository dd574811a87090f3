"""Building an application's forward pass over a state's variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection, Mapping

from gptmap.formats.stored import LazyArray
from gptmap.ipu.sharding import OPTIM, STOCK, Sharding
from gptmap.model.config import ModelConfig

if TYPE_CHECKING:
    from gptmap.graphs.stages import Graph


def build_graph(
    config: ModelConfig, sharding: Sharding, variables: Mapping[str, LazyArray], source_names: Collection[str] = ()
) -> Graph[Any]:
    """Build the application's forward pass over these variables. It is imported only now."""
    from gptmap.graphs.stages import GraphInputs

    weights = {name: array for name, array in variables.items() if not name.startswith(OPTIM)}
    inputs = GraphInputs(
        weights, frozenset(source_names), sharding.mesh.tp2, sharding.graph == STOCK, sharding.dtype, config.vocab_size
    )
    graph: Graph[Any] = config.model_type.application.load_graph()(config, inputs)
    return graph
