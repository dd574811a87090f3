"""From a session's variables to the logical model. Padding is dropped unread."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping

from gptmap.errors import GptmapError, warn
from gptmap.formats.stored import Stored
from gptmap.ipu.fitting import fit
from gptmap.ipu.manifest import Manifest
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.shards import join
from gptmap.model.config import ModelConfig
from gptmap.model.logical import Adam, Model, Origin
from gptmap.model.table import Task, Weight
from gptmap.tensors.four_bit import Decoded
from gptmap.tensors.matrix import Full, Leaf, Matrix


@dataclass(frozen=True)
class State:
    """A checkpoint's or a session's variables, by their names without `fwd.`."""

    where: str
    variables: Mapping[str, Stored]
    found: Sharding  # as the variables themselves show it
    origin: Origin
    manifest: Manifest | None = None
    tokenizer: Mapping[str, Path] = field(default_factory=dict)
    training_files: Mapping[str, Path] = field(default_factory=dict)

    def fit(self, config: ModelConfig, with_optimizer: bool) -> tuple[ModelConfig, Sharding]:
        """The model that this state holds, and its sharding."""
        found = self.found if with_optimizer else replace(self.found, moments=None)
        if found.layout.task is Task.CLASSIFICATION:
            config = replace(config.with_new_tokens(), classes=config.classes or found.sizes.classes)
        else:
            config = replace(config, classes=0)
        sharding = fit(found, self.variables, config, self.where)
        if self.manifest:
            return config, self.manifest.confirm(config, sharding)
        if sharding.sizes.vocab > config.sizes.vocab or sharding.sizes.positions > config.sizes.positions:
            warn(
                f"{self.where} has more embedding rows than this config needs. They are dropped as padding, "
                f"leaving {config.sizes.vocab} tokens and {config.sizes.positions} positions."
            )
        return config, sharding


def check_uncorrected_bias(state: State, sharding: Sharding) -> None:
    for weight in filter(sharding.is_uncorrected, sharding.table):
        if state.variables[weight.variable].read().any():
            raise GptmapError(
                f"{weight.variable} has the shape of Graphcore's uncorrected 2D graph and is not zero.\n"
                "That graph adds other heads' biases to partial sums, and no standard GPT-2 computes the same."
            )


def read_model(state: State, config: ModelConfig, sharding: Sharding) -> Model:
    reader, table = _Reader(state.variables, config, sharding), sharding.table
    check_uncorrected_bias(state, sharding)
    for weight in table:
        reader.check_offsets(weight)
    adam = None
    if sharding.moments:
        first, second = ({weight.key: reader.moment(weight, order) for weight in table} for order in (0, 1))
        steps = {weight.key: reader.step(weight) for weight in table}
        adam = Adam(first, second, steps, sharding.moments, state.manifest.groups if state.manifest else ())
    return Model(
        config,
        sharding.layout,
        weights={weight.key: reader.weight(weight) for weight in table},
        names={weight.key: state.variables[sharding.weight_specs(weight)[0].name].name for weight in table},
        adam=adam,
        origin=state.origin,
        tokenizer=state.tokenizer,
        training_files=state.training_files,
    )


@dataclass(frozen=True)
class _Reader:
    variables: Mapping[str, Stored]
    config: ModelConfig
    sharding: Sharding

    def weight(self, weight: Weight) -> Matrix:
        parts = [self.variables[spec.name] for spec in self.sharding.weight_specs(weight)]
        if self.sharding.quantization and weight.param.is_linear:
            return self._joined(Decoded(*parts), weight, self.sharding.quantization.groups_inputs(weight))
        return self._joined(parts[0], weight)

    def moment(self, weight: Weight, order: int) -> Matrix:
        return self._joined(self.variables[self.sharding.optimizer_specs(weight)[order].name], weight)

    def step(self, weight: Weight) -> float:
        return float(Leaf(self.variables[self.sharding.optimizer_specs(weight)[2].name]).read("float32").item())

    def check_offsets(self, weight: Weight) -> None:
        for name in weight.offsets:
            found, expected = self.variables[name].read().ravel().tolist(), self.sharding.offsets(weight)
            if found != expected:
                raise GptmapError(
                    f"{self.variables[name].name} is {found}, but the shards' shapes give {expected}.\n"
                    "The checkpoint mixes saves of different sessions, or was written by a wrong mapping."
                )

    def _joined(self, variable: Stored, weight: Weight, transposed: bool = False) -> Matrix:
        height, width = (1, *self.config.sizes.shape(weight.param.dims))[-2:]
        if self.sharding.is_uncorrected(weight):
            return Full((height, width))
        return join(Leaf(variable), self.sharding.geometry(weight), transposed)[:height, :width]
