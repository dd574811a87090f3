"""The form of a session's state, and the variables that follow from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from gptmap.errors import GptmapError
from gptmap.formats.stored import ArraySpec
from gptmap.ipu.quantization import Quantization
from gptmap.model.geometry import Geometry, Mesh, Sizes, divisors
from gptmap.model.table import QKV, Architecture, Layout, Weight

DTYPES = ("float16", "float32")
FWD, OPTIM = "fwd.", "optim."


@dataclass(frozen=True)
class Sharding:
    """Variables are named here without the leading `fwd.`, which `state_name` adds."""

    architecture: Architecture
    layout: Layout
    mesh: Mesh
    dtype: str
    sizes: Sizes  # the session's: its vocabulary and positions may exceed the model's
    quantization: Quantization | None = None
    moments: tuple[str, str] | None = None  # the dtypes of Adam's state, if it is there
    uncorrected_bias: bool = False  # 2D only: the QKV bias is grouped by tp2, as in Graphcore's graph

    @cached_property
    def table(self) -> list[Weight]:
        return self.architecture.weights(self.layout, self.sizes.layers)

    def geometry(self, weight: Weight) -> Geometry:
        return Geometry(weight.param.dims, self.sizes, self.mesh)

    def is_uncorrected(self, weight: Weight) -> bool:
        return self.uncorrected_bias and weight.param.dims == (QKV,)

    def host_shape(self, weight: Weight) -> tuple[int, ...]:
        shape = self.geometry(weight).host_shape
        return (*_leading(self.mesh.tp2), shape[-1]) if self.is_uncorrected(weight) else shape

    def weight_specs(self, weight: Weight) -> tuple[ArraySpec, ...]:
        """One variable, or the three of a quantised weight."""
        shape = self.host_shape(weight)
        if self.quantization and weight.param.is_linear:
            return self.quantization.specs(weight.variable, self.quantization.grouped_shape(weight, shape))
        return (ArraySpec(weight.variable, shape, self.dtype),)

    def offset_specs(self, weight: Weight) -> list[ArraySpec]:
        return [ArraySpec(name, _leading(self.mesh.tp), "int32") for name in weight.offsets]

    def offsets(self, weight: Weight) -> list[int]:
        rows = self.geometry(weight).rows
        return [shard * rows.part for shard in range(rows.shards)]

    def optimizer_specs(self, weight: Weight) -> list[ArraySpec]:
        """Both moments and the step, or nothing."""
        if not self.moments:
            return []
        name, shape = OPTIM + weight.variable, self.host_shape(weight)
        return [
            ArraySpec(f"{name}.first_order", shape, self.moments[0]),
            ArraySpec(f"{name}.second_order", shape, self.moments[1]),
            ArraySpec(f"{name}.step", (), "float32"),
        ]

    def variables(self) -> dict[str, ArraySpec]:
        kinds = (self.weight_specs, self.offset_specs, self.optimizer_specs)
        return {spec.name: spec for weight in self.table for kind in kinds for spec in kind(weight)}

    def state_name(self, name: str) -> str:
        return FWD + name if (self.layout.fwd or self.moments) and not name.startswith(OPTIM) else name

    def bytes_per_ipu(self) -> int:
        shards = ((self.weight_specs(weight), len(self.geometry(weight).replicas)) for weight in self.table)
        return sum(spec.nbytes // replicas for specs, replicas in shards for spec in specs)

    def check(self, heads: int) -> None:
        """Refuse a form that no graph has."""
        title, sizes, (tp, tp2) = self.architecture.title, self.sizes, self.mesh
        if self.dtype not in DTYPES:
            raise GptmapError(f"The dtype is {self.dtype}; sessions hold {' or '.join(DTYPES)}.")
        fitting = fitting_degrees(heads, sizes)
        if tp not in fitting:
            inner = f" and n_inner = {sizes.inner}" if heads % tp == 0 else ""
            raise GptmapError(
                f"{title} with {heads} attention heads{inner} cannot be split {tp} ways.\n"
                f"Degrees that fit: {_listed(fitting)}."
            )
        if tp2 > 1 and not self.layout.two_dimensional:
            raise GptmapError(f"{self.layout.name} has one degree. --tp2 needs the layout gpt2-pretraining-2d.")
        if sizes.hidden % tp2:
            raise GptmapError(
                f"A hidden size of {sizes.hidden} cannot be split {tp2} ways.\n"
                f"Values of --tp2 that fit: {_listed(divisors(sizes.hidden))}."
            )
        if self.quantization:
            self._check_quantization(self.quantization)

    def _check_quantization(self, quantization: Quantization) -> None:
        if not self.architecture.quantizable:
            raise GptmapError(f"No {self.architecture.title} graph takes quantised weights; GPT-J's does.")
        if self.dtype != "float16":
            raise GptmapError("Quantised weights are float16 only. Use --dtype float16.")
        if self.moments:
            raise GptmapError("Quantised weights are for inference, and cannot have optimizer state.")
        linear = (weight for weight in self.table if weight.param.is_linear)
        common = 0
        for weight in linear:
            common = math.gcd(common, quantization.grouped_shape(weight, self.host_shape(weight))[-1])
        fitting = [group for group in divisors(common) if group % 4 == 0]
        if quantization.group not in fitting:
            raise GptmapError(
                f"A group of {quantization.group} does not fit at degree {self.mesh.tp} along dim {quantization.dim}: "
                f"it must be a multiple of 4 that divides every grouped axis.\nGroups that fit: {_listed(fitting)}."
            )


def fitting_degrees(heads: int, sizes: Sizes) -> list[int]:
    return divisors(math.gcd(heads, sizes.inner))


def _leading(shards: int) -> tuple[int, ...]:
    return (shards,) if shards > 1 else ()


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers)) or "none"
