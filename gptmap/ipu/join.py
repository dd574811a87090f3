"""Joining a session's sharded variables into an unsharded model. Padding and computed constants are dropped."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, NamedTuple

from gptmap.errors import GptmapError
from gptmap.formats.stored import ArraySpec
from gptmap.ipu.sharding import STOCK, Sharding
from gptmap.ipu.split import CodedMatrix, join
from gptmap.ipu.state import State
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Sizes, matrix_shape
from gptmap.model.table import Weight
from gptmap.model.unsharded import AdamState, Model
from gptmap.tensors.four_bit import DecodedArray
from gptmap.tensors.matrix import ArrayMatrix, Matrix, concat


def join_model(state: State, config: ModelConfig, sharding: Sharding, keep_bias_rows: bool = False) -> Model:
    """Join the shards of a checkpoint or a session into an unsharded model.

    The stock graph stores several copies of each QKV bias. These are merged into one, unless `keep_bias_rows` is set.
    """
    joiner = Joiner(state, config.sizes, sharding)
    model = Model(config, sharding.layout, {}, origin=state.origin)
    table = model.table
    for weight in table:
        joiner.check_offsets(weight)
    model = replace(
        model,
        weights={weight.key: joiner.weight(weight) for weight in table},
        names={weight.key: state.variables[sharding.weight_specs(weight)[0].name].name for weight in table},
        adam=joiner.adam(table),
        was_float16_state=sharding.dtype == "float16",
        tokenizer_files=state.tokenizer_files,
        training_files=state.training_files,
    )
    stock_graph = model.edits.stock_graph
    if stock_graph is None or sharding.graph != STOCK:
        return model
    if keep_bias_rows:
        return replace(model, has_trained_bias_rows=True)
    return stock_graph.without_bias_rows(model, sharding.mesh)


class Joiner(NamedTuple):
    """Joins the shards of the weights and of Adam's moments, for one checkpoint or session."""

    state: State
    sizes: Sizes | None  # the model's own, if they are known
    sharding: Sharding

    def weight(self, weight: Weight) -> Matrix:
        matrix = self._unpadded(self.padded_weight(weight), weight)
        if self.sharding.quantization_of(weight):
            parts = [self.state.variables[spec.name] for spec in self.sharding.weight_specs(weight)]
            return CodedMatrix(matrix, parts, self.sharding)
        return matrix

    def padded_weight(self, weight: Weight) -> Matrix:
        parts = [self.state.variables[spec.name] for spec in self.sharding.weight_specs(weight)]
        quantization = self.sharding.quantization_of(weight)
        if quantization:
            return join(
                ArrayMatrix(DecodedArray(*parts)), self.sharding.geometry(weight), quantization.groups_inputs(weight)
            )
        return self._joined(concat([ArrayMatrix(part) for part in parts], axis=1), weight)

    def padded_moment(self, weight: Weight, spec: ArraySpec) -> Matrix:
        """Join the shards of Adam's first or second moment for one weight.

        Of data-parallel copies, the first is used.
        """
        return self._joined(ArrayMatrix(self.state.variables[spec.name]), weight)

    def adam(self, table: list[Weight]) -> AdamState | None:
        if not self.sharding.moments:
            return None
        first = {}
        second = {}
        steps = {}
        for weight in table:
            first_spec, second_spec, step_spec = self.sharding.optimizer_specs(weight)
            first[weight.key] = self._unpadded(self.padded_moment(weight, first_spec), weight)
            second[weight.key] = self._unpadded(self.padded_moment(weight, second_spec), weight)
            steps[weight.key] = float(ArrayMatrix(self.state.variables[step_spec.name]).read("float32").item())
        manifest = self.state.manifest
        groups = manifest.groups if manifest else ()
        if manifest and max(steps.values()) != manifest.step:
            groups = [_without_scheduled_rate(group) for group in groups]
        return AdamState(first, second, steps, self.sharding.moments, groups)

    def check_offsets(self, weight: Weight) -> None:
        for name in weight.offsets:
            variable = self.state.variables[name]
            expected = self.sharding.offsets(weight)
            actual = variable.read().ravel().tolist()
            if actual != expected:
                raise GptmapError(
                    f"{variable.name} is {actual}, but the shards' shapes give {expected}.\n"
                    "The checkpoint mixes saves of different sessions, or was written by a wrong mapping."
                )

    def _joined(self, variable: Matrix, weight: Weight) -> Matrix:
        return variable if self.sharding.has_bias_rows(weight) else join(variable, self.sharding.geometry(weight))

    def _unpadded(self, padded: Matrix, weight: Weight) -> Matrix:
        height, width = matrix_shape(weight.dims, self.sizes or self.sharding.sizes)
        return padded if self.sharding.has_bias_rows(weight) else padded[:height, :width]


def _without_scheduled_rate(group: Mapping[str, object]) -> Mapping[str, object]:
    """Remove the learning rate from a parameter group's settings if a schedule controls it."""
    return {key: value for key, value in group.items() if key != "lr" or "initial_lr" not in group}
