"""The form of a session's state, and the variables that follow from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from gptmap.formats.stored import ArraySpec
from gptmap.ipu.quantization import Quantization
from gptmap.model.architecture import Architecture
from gptmap.model.dims import Axis, Mesh, Sizes
from gptmap.model.geometry import Cut, Geometry, leading_axis
from gptmap.model.layout import Layout
from gptmap.model.rows import Constant
from gptmap.model.table import Weight

FWD, OPTIM = "fwd.", "optim."
MOMENTS, STEP = (".first_order", ".second_order"), ".step"
CORRECTED, STOCK = "corrected", "stock"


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
    dp: int = 1
    graph: str | None = None  # None if the layout has one graph, or if shapes do not show which

    @cached_property
    def table(self) -> list[Weight]:
        return self.architecture.table.weights(self.layout, self.sizes["layers"])

    @cached_property
    def constants(self) -> dict[str, Constant]:
        return self.architecture.table.constants(self.layout, self.sizes["layers"])

    def resized(self, **sizes: int) -> Sharding:
        return replace(self, sizes={**self.sizes, **sizes})

    def geometry(self, row: Weight | Constant) -> Geometry:
        return Geometry(row.dims, self.sizes, self.mesh)

    def padded_size(self, size: str) -> int:
        """The least that any variable pads this size to."""
        dims = {dim for weight in self.table for dim in weight.dims if dim.size == size}
        return min((Cut.of(dim, self.sizes, self.mesh).padded for dim in dims), default=0)

    def may_have_entries(self, weight: Weight) -> bool:
        return self.layout.stock_graph is not None and self.layout.stock_graph.has_entries(weight)

    def has_entries(self, weight: Weight) -> bool:
        return self.graph == STOCK and self.may_have_entries(weight)

    def entry_assignment(self) -> list[int]:
        """The row of such a weight that each replica (i, j) adds: j in the stock graph, and i in the corrected one."""
        return [j if self.graph == STOCK else i for i in range(self.mesh.tp) for j in range(self.mesh.tp2)]

    def is_unevenly_shared(self, weight: Weight) -> bool:
        """Whether data-parallel replicas that hold the same shard are not evenly spaced, which popxl cannot map."""
        is_split_by_tp_alone = {dim.axis for dim in weight.dims} == {Axis.TP}
        return is_split_by_tp_alone and self.mesh.tp > 1 and self.mesh.tp2 > 1 and not self.has_entries(weight)

    def moment_copies(self, weight: Weight) -> int:
        return self.dp if self.is_unevenly_shared(weight) else 1

    @property
    def shows_dp(self) -> bool:
        return self.moments is not None and any(map(self.is_unevenly_shared, self.table))

    def host_shape(self, weight: Weight) -> tuple[int, ...]:
        shape = self.geometry(weight).host_shape
        return (*leading_axis(self.mesh.tp2), shape[-1]) if self.has_entries(weight) else shape

    def quantization_of(self, weight: Weight) -> Quantization | None:
        return self.quantization if self.quantization and self.quantization.applies_to(weight) else None

    def weight_specs(self, weight: Weight) -> tuple[ArraySpec, ...]:
        """One variable, the pieces of one, or the three of a quantised weight."""
        shape, quantization, pieces = self.host_shape(weight), self.quantization_of(weight), weight.param.pieces
        if quantization:
            return quantization.specs(weight, shape, self.dtype)
        piece_shape = (*shape[:-1], shape[-1] // len(pieces))
        return tuple(ArraySpec(weight.variable + piece, piece_shape, self.dtype) for piece in pieces)

    def offset_specs(self, weight: Weight) -> list[ArraySpec]:
        return [ArraySpec(name, leading_axis(self.mesh.tp), "int32") for name in weight.offsets]

    def offsets(self, weight: Weight) -> list[int]:
        rows = self.geometry(weight).rows
        return [shard * rows.part for shard in range(rows.shards)]

    def optimizer_specs(self, weight: Weight) -> list[ArraySpec]:
        """Both moments and the step, or nothing."""
        if not self.moments:
            return []
        name, shape = OPTIM + weight.variable, self.host_shape(weight)
        shape = (shape[0] * self.moment_copies(weight), *shape[1:])
        moments = [ArraySpec(name + kind, shape, dtype) for kind, dtype in zip(MOMENTS, self.moments)]
        return [*moments, ArraySpec(name + STEP, (), "float32")]

    def constant_spec(self, name: str) -> ArraySpec:
        return ArraySpec(name, self.geometry(self.constants[name]).host_shape, self.dtype)

    def variables(self) -> dict[str, ArraySpec]:
        specs: list[ArraySpec] = []
        for weight in self.table:
            specs += [*self.weight_specs(weight), *self.offset_specs(weight), *self.optimizer_specs(weight)]
        specs += map(self.constant_spec, self.constants)
        return {spec.name: spec for spec in specs}

    def state_name(self, name: str) -> str:
        has_prefix = self.layout.fwd or self.moments
        return FWD + name if has_prefix and not name.startswith(OPTIM) else name

    def bytes_per_ipu(self) -> int:
        """Of the weights."""
        shares = (
            spec.nbytes // self.geometry(weight).shards for weight in self.table for spec in self.weight_specs(weight)
        )
        return sum(shares)

    def describe(self) -> str:
        mesh = self.mesh
        degree = f"{mesh.tp} x {mesh.tp2}" if self.layout.two_dimensional else str(mesh.tp)
        attention = f" (attention {mesh.attention_tp})" if mesh.attention_tp != mesh.tp else ""
        return f"{self.layout.name} at degree {degree}{attention}"

    def summary(self) -> str:
        parts = [self.describe(), self.dtype]
        if self.graph == STOCK:
            parts.append("for the stock graph")
        if self.quantization:
            parts.append(f"4-bit in groups of {self.quantization.group}")
        if self.moments:
            parts.append("with optimizer state")
        if self.shows_dp and self.dp > 1:
            parts.append(f"for {self.dp} data-parallel replicas")
        return ", ".join(parts)
