"""Describing how a model is sharded on IPUs, listing its variables, and checking that Graphcore's graphs allow it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce
from typing import Callable, Iterable, NamedTuple, get_args

from gptmap.architectures import APPLICATIONS, MODEL_TYPES
from gptmap.errors import GptmapError, command, option
from gptmap.formats.stored import ArraySpec
from gptmap.kinds import Dtype
from gptmap.model.config import ModelType
from gptmap.model.dims import Axis, Dim, DimSplit, Geometry, Mesh, Sizes, counted, divisors, leading_axis
from gptmap.model.table import Constant, Layout, Role, Weight

CODES = "_compressed"
SUFFIXES = (CODES, "_decompression_scale", "_decompression_bias")
CODES_PER_WORD = 4

FWD = "fwd."
OPTIM = "optim."
MOMENTS = (".first_order", ".second_order")
STEP = ".step"
CORRECTED = "corrected"
STOCK = "stock"


class Quantization(NamedTuple):
    """The settings of 4-bit quantisation: how many weights share one scale, and along which dimension they lie."""

    group: int
    dim: int

    def applies_to(self, weight: Weight) -> bool:
        return weight.role in (Role.MATRIX, Role.HEAD)

    def groups_inputs(self, weight: Weight) -> bool:
        return self.dim == 0 or weight.role is Role.HEAD

    def grouped_shape(self, weight: Weight, host_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which a weight is quantised, which is transposed if its groups run along its inputs."""
        *leading, rows, columns = host_shape
        return (*leading, columns, rows) if self.groups_inputs(weight) else host_shape

    def specs(self, weight: Weight, host_shape: tuple[int, ...], dtype: str) -> tuple[ArraySpec, ...]:
        *others, grouped = self.grouped_shape(weight, host_shape)
        groups = (*others, grouped // self.group)
        codes, scale, bias = (weight.variable + suffix for suffix in SUFFIXES)
        return (
            ArraySpec(codes, (*groups, self.group // CODES_PER_WORD), "uint16"),
            ArraySpec(scale, (*groups, 1), dtype),
            ArraySpec(bias, (*groups, 1), dtype),
        )


@dataclass(frozen=True)
class Sharding:
    """How one model is laid out on IPUs: its layout, degrees, dtype and sizes.

    It gives every variable's name and shape. Names here lack the leading `fwd.`, which `state_name` adds.
    """

    model_type: ModelType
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
        return self.model_type.table.weights(self.layout, self.sizes["layers"])

    @cached_property
    def constants(self) -> dict[str, Constant]:
        return self.model_type.table.constants(self.layout, self.sizes["layers"])

    def resized(self, **sizes: int) -> Sharding:
        return replace(self, sizes={**self.sizes, **sizes})

    def geometry(self, row: Weight | Constant) -> Geometry:
        return self._geometry_of(row.dims)

    @cached_property
    def _geometry_of(self) -> Callable[[tuple[Dim, ...]], Geometry]:
        """A cached function that returns how a weight's rows and columns are divided among the shards."""
        return lru_cache(maxsize=None)(partial(Geometry, sizes=self.sizes, mesh=self.mesh))

    def padded_size(self, size: str) -> int:
        """Return a size such as "vocab" after padding.

        The head and the embedding may differ, and the smaller is used.
        """
        dims = {dim for weight in self.table for dim in weight.dims if dim.size == size}
        return min((DimSplit.of(dim, self.sizes, self.mesh).padded for dim in dims), default=0)

    def may_have_bias_rows(self, weight: Weight) -> bool:
        return weight.param.ipu == self.layout.misgrouped_bias

    def has_bias_rows(self, weight: Weight) -> bool:
        return self.graph == STOCK and self.may_have_bias_rows(weight)

    def bias_row_assignment(self) -> list[int]:
        """Return, for each IPU, which of the stored QKV biases it adds.

        The corrected graph picks by the IPU's index along `tp`. The stock graph wrongly picks by its index along `tp2`.
        """
        return [j if self.graph == STOCK else i for i in range(self.mesh.tp) for j in range(self.mesh.tp2)]

    def is_unevenly_shared(self, weight: Weight) -> bool:
        """Whether popxl stores a separate copy of this weight for each data-parallel replica.

        This happens in two-dimensional layouts, to weights that are split only by `tp`.
        """
        is_split_by_tp_alone = {dim.axis for dim in weight.dims} == {Axis.TP}
        return is_split_by_tp_alone and self.mesh.tp > 1 and self.mesh.tp2 > 1 and not self.has_bias_rows(weight)

    def moment_copies(self, weight: Weight) -> int:
        return self.dp if self.is_unevenly_shared(weight) else 1

    @property
    def shows_dp(self) -> bool:
        return self.moments is not None and any(map(self.is_unevenly_shared, self.table))

    def host_shape(self, weight: Weight) -> tuple[int, ...]:
        shape = self.geometry(weight).host_shape
        return (*leading_axis(self.mesh.tp2), shape[-1]) if self.has_bias_rows(weight) else shape

    def quantization_of(self, weight: Weight) -> Quantization | None:
        return self.quantization if self.quantization and self.quantization.applies_to(weight) else None

    def weight_specs(self, weight: Weight) -> tuple[ArraySpec, ...]:
        """Return the variables that hold one weight. Usually there is one, and a quantised weight has three."""
        shape = self.host_shape(weight)
        quantization = self.quantization_of(weight)
        pieces = weight.param.pieces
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
        """Return the variables that hold Adam's moments and step count for a weight, if there is optimizer state."""
        if not self.moments:
            return []
        name = OPTIM + weight.variable
        shape = self.host_shape(weight)
        shape = (shape[0] * self.moment_copies(weight), *shape[1:])
        moments = [ArraySpec(name + kind, shape, dtype) for kind, dtype in zip(MOMENTS, self.moments)]
        return [*moments, ArraySpec(name + STEP, (), "float32")]

    def constant_spec(self, name: str) -> ArraySpec:
        return ArraySpec(name, self.geometry(self.constants[name]).host_shape, self.dtype)

    def variables(self) -> dict[str, ArraySpec]:
        """Return the name, shape and dtype of every variable that the session has."""
        specs: list[ArraySpec] = []
        for weight in self.table:
            specs += [*self.weight_specs(weight), *self.offset_specs(weight), *self.optimizer_specs(weight)]
        specs += map(self.constant_spec, self.constants)
        return {spec.name: spec for spec in specs}

    def shard_counts(self) -> dict[str, int]:
        """Return the number of shards of each sharded variable."""
        counts = {name: self.geometry(constant).shards for name, constant in self.constants.items()}
        for weight in self.table:
            specs = self.offset_specs(weight)
            if len(self.host_shape(weight)) > len(weight.dims):
                specs += [*self.weight_specs(weight), *self.optimizer_specs(weight)]
            counts.update({spec.name: spec.shape[0] for spec in specs if spec.shape})
        return {name: count for name, count in counts.items() if count > 1}

    def state_name(self, name: str) -> str:
        has_prefix = self.layout.fwd or self.moments
        return FWD + name if has_prefix and not name.startswith(OPTIM) else name

    def bytes_per_ipu(self) -> int:
        """Count the bytes of the weights that one IPU holds."""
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


def check_feasible(sharding: Sharding) -> None:
    """Refuse degrees that do not suit the model's sizes, or that the application lacks, and suggest valid ones."""
    if sharding.dtype not in get_args(Dtype):
        raise GptmapError(f"The dtype is {sharding.dtype}; sessions hold {' or '.join(get_args(Dtype))}.")
    _check_degree(sharding)
    _check_attention_degree(sharding)
    _check_second_degree(sharding)
    if sharding.moments:
        check_trains(sharding.model_type)
    if sharding.quantization:
        _check_quantization(sharding, sharding.quantization)


def check_trains(model_type: ModelType) -> None:
    if not model_type.application.training:
        trained = ", ".join(entry.title for entry in APPLICATIONS if entry.training)
        raise GptmapError(
            f"The {model_type.title} application does not train, so it has no optimizer state. Those of {trained} do."
            f"\nLeave out {option('optimizer')}."
        )


def sharded_sizes(model_type: ModelType, *axes: Axis) -> list[str]:
    """Return the names of the model's sizes, such as "heads", that must be divisible by these degrees."""
    dims = [dim for weight in model_type.table.sample_weights for dim in weight.dims]
    sharded = sorted((dim for dim in dims if dim.axis in axes and not dim.align), key=lambda dim: not dim.units)
    return list(dict.fromkeys(dim.units or str(dim.size) for dim in sharded))


def fitting_degrees(model_type: ModelType, sizes: Sizes, *axes: Axis) -> list[int]:
    """List the valid values of a degree for this model. By default, it is `tp` with `attention_tp` equal to it."""
    names = sharded_sizes(model_type, *(axes or (Axis.TP, Axis.ATTENTION)))
    return divisors(_gcd(sizes[name] for name in names))


def best_attention_degree(model_type: ModelType, sizes: Sizes, tp: int) -> int:
    if not model_type.table.has_axis(Axis.ATTENTION):
        return tp
    return math.gcd(tp, fitting_degrees(model_type, sizes, Axis.ATTENTION)[-1])


def needed_vocab(sharding: Sharding) -> int:
    """Return the least `vocab_size` with which the application can build its graph."""
    dim = sharding.layout.exact_vocab
    return DimSplit.of(dim, sharding.sizes, sharding.mesh).padded if dim else sharding.sizes["vocab"]


def unbuildable_vocab(sharding: Sharding) -> str | None:
    """Return a message if the application cannot build its graph for this vocabulary size, and otherwise None."""
    vocab = sharding.sizes["vocab"]
    needed = needed_vocab(sharding)
    if needed == vocab:
        return None
    return (
        f"The stock {sharding.model_type.title} graph cannot be built for {vocab} tokens at degree "
        f"{sharding.mesh.tp}. Set the application's model.embedding.vocab_size to {needed}."
    )


def _gcd(numbers: Iterable[int]) -> int:
    return reduce(math.gcd, numbers, 0)


def _list_numbers(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers)) or "none"


def _check_degree(sharding: Sharding) -> None:
    model_type = sharding.model_type
    sizes = sharding.sizes
    mesh = sharding.mesh
    axes = (Axis.TP, Axis.ATTENTION) if mesh.attention_tp == mesh.tp else (Axis.TP,)
    fitting = fitting_degrees(model_type, sizes, *axes)
    if mesh.tp in fitting:
        return
    obstacle = next(name for name in sharded_sizes(model_type, *axes) if sizes[name] % mesh.tp)
    lines = [
        f"{model_type.title} with {counted(sizes, obstacle)} cannot be split {mesh.tp} ways.",
        f"Degrees that fit: {_list_numbers(fitting)}.",
    ]
    if mesh.tp in fitting_degrees(model_type, sizes, Axis.TP):
        attention = best_attention_degree(model_type, sizes, mesh.tp)
        lines.append(f"Or split attention fewer ways than the rest, with {option('attention_tp', attention)}.")
    if model_type.application.edits.widen:
        lines.append(f"Or give it more heads, with {command('widen')} and {option('tp', mesh.tp)}.")
    raise GptmapError("\n".join(lines))


def _check_attention_degree(sharding: Sharding) -> None:
    model_type = sharding.model_type
    mesh = sharding.mesh
    fitting = divisors(best_attention_degree(model_type, sharding.sizes, mesh.tp))
    if mesh.attention_tp not in fitting:
        heads = " and ".join(counted(sharding.sizes, name) for name in sharded_sizes(model_type, Axis.ATTENTION))
        raise GptmapError(
            f"{option('attention_tp', mesh.attention_tp)} must divide the degree, {mesh.tp}, and the model's {heads}.\n"
            f"Values that fit: {_list_numbers(fitting)}."
        )


def _check_second_degree(sharding: Sharding) -> None:
    tp2 = sharding.mesh.tp2
    hidden = sharding.sizes["hidden"]
    if tp2 > 1 and not sharding.layout.two_dimensional:
        layouts = (layout for entry in MODEL_TYPES for layout in entry.table.layouts if layout.two_dimensional)
        names = ", ".join(dict.fromkeys(layout.name for layout in layouts))
        raise GptmapError(f"{sharding.layout.name} has one degree. {option('tp2')} needs one of the layouts {names}.")
    pieces = max(len(weight.param.pieces) for weight in sharding.table)
    fitting = [degree for degree in divisors(hidden) if hidden % (degree * pieces) == 0]
    if tp2 not in fitting:
        in_pieces = f", with each shard of the embedding in {pieces} pieces" if pieces > 1 else ""
        raise GptmapError(
            f"A hidden size of {hidden} cannot be split {tp2} ways{in_pieces}.\n"
            f"Values of {option('tp2')} that fit: {_list_numbers(fitting)}."
        )


def _check_quantization(sharding: Sharding, quantization: Quantization) -> None:
    if not sharding.model_type.application.quantizable:
        able = ", ".join(entry.title for entry in APPLICATIONS if entry.quantizable)
        raise GptmapError(f"No {sharding.model_type.title} graph takes quantised weights; that of {able} does.")
    if sharding.moments:
        raise GptmapError("Quantised weights are for inference, and cannot have optimizer state.")
    quantized = filter(quantization.applies_to, sharding.table)
    common = _gcd(quantization.grouped_shape(weight, sharding.host_shape(weight))[-1] for weight in quantized)
    fitting = [group for group in divisors(common) if group % CODES_PER_WORD == 0]
    if quantization.group not in fitting:
        raise GptmapError(
            f"A group of {quantization.group} does not fit at degree {sharding.mesh.tp} along dim {quantization.dim}: "
            f"it must be a multiple of 4 that divides every grouped axis.\nGroups that fit: {_list_numbers(fitting)}."
        )


def mapped_layouts() -> dict[ModelType, Layout]:
    return {entry: layout for entry in MODEL_TYPES for layout in entry.table.layouts if layout.mapped_file}
