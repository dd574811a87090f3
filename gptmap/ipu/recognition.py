"""Recognising a checkpoint's or session's layout, degrees and sizes from its variables, and checking them.

Each property is decided by a majority of the variables, so that an error can name the few that disagree.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import Hashable, Iterable, Mapping, NamedTuple, Sequence, TypeVar

from gptmap import limits
from gptmap.architectures import MODEL_TYPES
from gptmap.errors import GptmapError, option
from gptmap.formats.stored import FLOATS, ArraySpec
from gptmap.ipu.sharding import (
    CODES,
    CODES_PER_WORD,
    CORRECTED,
    FWD,
    MOMENTS,
    OPTIM,
    STOCK,
    SUFFIXES,
    Quantization,
    Sharding,
    check_feasible,
)
from gptmap.layer_names import count_layers, in_first_layer
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.dims import EXTENSIBLE_SIZES, LOGITS, Axis, Dim, Mesh, Sizes, counted
from gptmap.model.table import Layout
from gptmap.report import Report

T = TypeVar("T")
Vote = TypeVar("Vote", bound=Hashable)
QUANTIZED = re.compile(f"({'|'.join(SUFFIXES)})$")


class _VariableShape(NamedTuple):
    """A variable's shape, split into its number of shards and the shape of one shard."""

    dims: tuple[Dim, ...]
    shards: int
    lengths: tuple[int, ...]  # of one shard

    @property
    def axes(self) -> set[Axis | None]:
        return {dim.axis for dim in self.dims}


def without_fwd(state: Mapping[str, T]) -> dict[str, T]:
    """Remove the prefix `fwd.`, which training scripts give to weights, from the variables' names."""
    limits.enforce("The number of variables", len(state), limits.VARIABLES)
    twice = [name for name in state if FWD + name in state]
    if twice:
        raise GptmapError(f"{twice[0]} is there both with and without `fwd.`, so two saves are mixed. Keep one.")
    return {name[len(FWD) :] if name.startswith(FWD) else name: value for name, value in state.items()}


def recognise(
    specs: Mapping[str, ArraySpec], where: str, live_variables: Mapping[str, object] | None = None
) -> Sharding:
    """Infer the layout, degrees, dtype and model sizes from the variables' names and shapes.

    Sizes such as the vocabulary's include any padding.
    """
    own = {name: spec for name, spec in specs.items() if not name.startswith(OPTIM)}
    model_type, layout = recognise_layout(own, where)
    layers = count_layers(own)
    limits.enforce(f"The number of layers in {where}", layers, limits.LAYERS)
    dtype = majority((spec.dtype for spec in own.values() if spec.dtype in FLOATS), "float16")
    form = Sharding(model_type, layout, Mesh.of(1), dtype, {"layers": layers}, moments=_moments(specs))
    variable_shapes = _variable_shapes(form, own)
    mesh = _mesh(variable_shapes, layout)
    form = replace(form, mesh=mesh, sizes={**_sizes(variable_shapes, mesh), "layers": layers})
    form = replace(form, dp=_data_parallel_degree(form, specs))
    return _with_live_graph(_with_graph(_with_quantization(form, own), specs), live_variables or {})


def first_layer_names(model_type: ModelType, layout: Layout) -> frozenset[str]:
    """Return the names of the variables that a one-layer model has in this layout, without optimizer state."""
    return _first_layer_names(model_type, model_type.table.layouts.index(layout))


@lru_cache(maxsize=None)
def _first_layer_names(model_type: ModelType, layout_number: int) -> frozenset[str]:
    layout = model_type.table.layouts[layout_number]
    return frozenset(Sharding(model_type, layout, Mesh.of(1), "float16", {"layers": 1}).variables())


def as_in_first_layer(name: str) -> str:
    """Return a variable's name with its layer number set to 0, and without a 4-bit suffix such as `_compressed`."""
    return QUANTIZED.sub("", in_first_layer(name))


def recognise_layout(names: Iterable[str], where: str) -> tuple[ModelType, Layout]:
    present = set(map(as_in_first_layer, names))

    def similarity(candidate: tuple[ModelType, Layout]) -> float:
        expected = first_layer_names(*candidate)
        return len(expected & present) / len(expected | present)

    best = max(((entry, layout) for entry in MODEL_TYPES for layout in entry.table.layouts), key=similarity)
    if not similarity(best):
        sample = ", ".join(sorted(present)[:3]) or "nothing"
        titles = ", ".join(entry.title for entry in MODEL_TYPES)
        raise GptmapError(f"{where} holds no variable of a known layout ({titles}), but {sample}.")
    return best


def majority(votes: Iterable[Vote], default: Vote) -> Vote:
    counts = Counter(votes)
    return counts.most_common(1)[0][0] if counts else default


def _variable_shapes(form: Sharding, specs: Mapping[str, ArraySpec]) -> list[_VariableShape]:
    rows = [(name, constant.dims, 1) for name, constant in form.constants.items()]
    for weight in form.table:
        pieces = weight.param.pieces
        if not form.may_have_bias_rows(weight):  # their shape depends on the graph
            rows += [(weight.variable + piece, weight.dims, len(pieces)) for piece in pieces]
    variable_shapes = []
    for name, dims, piece_count in rows:
        shape = specs[name].shape if name in specs else ()
        if len(shape) >= len(dims) and all(shape):
            lengths = (*shape[-len(dims) : -1], shape[-1] * piece_count)
            variable_shapes.append(_VariableShape(dims, shape[0] if len(shape) > len(dims) else 1, lengths))
    return variable_shapes


def _mesh(variable_shapes: Sequence[_VariableShape], layout: Layout) -> Mesh:
    tp2 = majority(
        (shape.shards for shape in variable_shapes if shape.axes == {Axis.TP2} and layout.two_dimensional), 1
    )

    def degree(axis: Axis, default: int) -> int:
        votes = (
            shape.shards // (tp2 if Axis.TP2 in shape.axes else 1) for shape in variable_shapes if axis in shape.axes
        )
        return max(1, majority(votes, default))

    tp = degree(Axis.TP, 1)
    return Mesh(tp, tp2, degree(Axis.ATTENTION, tp))


def _sizes(variable_shapes: Sequence[_VariableShape], mesh: Mesh) -> Sizes:
    votes: dict[str, list[int]] = defaultdict(list)
    for shape in variable_shapes:
        for dim, length in zip(shape.dims, shape.lengths):
            if dim.size:
                size = length * mesh.shards(dim.axis) // dim.block_count
                # A head is padded less than the embedding, so it knows the vocabulary better.
                votes[dim.size] += [size, size] if dim == LOGITS else [size]
    return {name: majority(own_votes, 0) for name, own_votes in votes.items()}


def _moments(specs: Mapping[str, ArraySpec]) -> tuple[str, str] | None:
    if not any(name.startswith(OPTIM) for name in specs):
        return None

    def dtype(kind: str) -> str:
        dtypes = (spec.dtype for name, spec in specs.items() if name.endswith(kind) and spec.dtype in FLOATS)
        return majority(dtypes, "float32")

    return dtype(MOMENTS[0]), dtype(MOMENTS[1])


def moments_that_show_dp(sharding: Sharding) -> list[ArraySpec]:
    """Return the Adam moments that are stored once for each data-parallel replica, and so reveal `dp`."""
    uneven = [w for w in sharding.table if sharding.is_unevenly_shared(w) and not sharding.may_have_bias_rows(w)]
    return [spec for weight in uneven for spec in sharding.optimizer_specs(weight)[: len(MOMENTS)]]


def _data_parallel_degree(form: Sharding, specs: Mapping[str, ArraySpec]) -> int:
    shapes = (specs[spec.name].shape for spec in moments_that_show_dp(form) if spec.name in specs)
    return max(1, majority((shape[0] // form.mesh.tp for shape in shapes if shape), 1))


def _with_quantization(form: Sharding, specs: Mapping[str, ArraySpec]) -> Sharding:
    words = majority((spec.shape[-1] for name, spec in specs.items() if name.endswith(CODES) and spec.shape), 0)
    if not words:
        return form
    candidates = [replace(form, quantization=Quantization(words * CODES_PER_WORD, dim)) for dim in (-1, 0)]
    return max(candidates, key=lambda candidate: _agreement(candidate, specs))


def _with_graph(form: Sharding, specs: Mapping[str, ArraySpec]) -> Sharding:
    if not form.layout.has_two_graphs:
        return form
    corrected = replace(form, graph=CORRECTED)
    stock = replace(form, graph=STOCK)
    lead = _agreement(stock, specs) - _agreement(corrected, specs)
    if lead == 0:
        return form
    return stock if lead > 0 else corrected


def _with_live_graph(form: Sharding, variables: Mapping[str, object]) -> Sharding:
    """Tell whether a live session has the stock or the corrected graph, by looking at which IPUs share a QKV bias."""
    weight = next(filter(form.may_have_bias_rows, form.table), None)
    if weight is None or form.graph or form.mesh.tp == 1:
        return form
    grouping = getattr(variables.get(weight.variable), "replica_grouping", None)
    assignment = list(getattr(grouping, "assignment", ()))
    for graph in (STOCK, CORRECTED):
        expected = replace(form, graph=graph).bias_row_assignment()
        if assignment[: len(expected)] == expected:
            return replace(form, graph=graph)
    return form


def _agreement(candidate: Sharding, specs: Mapping[str, ArraySpec]) -> int:
    expected = candidate.variables()
    return sum(name in expected and expected[name].shape == spec.shape for name, spec in specs.items())


def check_family(form: Sharding, config: ModelConfig, where: str) -> None:
    if form.model_type.application is not config.model_type.application:
        raise GptmapError(f"{where} is a {form.model_type.title}, and the model is a {config.model_type.title}.")


def fit_to_model(form: Sharding, specs: Mapping[str, ArraySpec], config: ModelConfig, where: str) -> Sharding:
    """Check that a checkpoint or session has exactly the variables of this model, and return their sharding.

    Adam's variables are ignored if `form.moments` is None.
    """
    check_family(form, config, where)
    wanted = config.sizes
    report = Report()
    sizes = {**form.model_type.table.session_sizes, **form.sizes, **wanted}
    sharding = replace(form, model_type=config.model_type, sizes=sizes)
    for name, size in form.sizes.items():
        needed = wanted.get(name)
        if not needed:  # only the session has it
            sharding = sharding.resized(**{name: size})
        elif name not in EXTENSIBLE_SIZES:
            if size not in (0, needed):
                report.causes.append(f"It has {counted(form.sizes, name)}; the model has {needed}.")
        elif size < needed:
            report.causes.append(f"It has room for {counted(form.sizes, name)}; the model has {needed}.")
        elif size > sharding.padded_size(name):
            sharding = sharding.resized(**{name: size})
    if not report.causes:
        check_feasible(sharding)
    compare_variables(sharding, specs, report)
    report.raise_any(f"{where} does not fit this model as {sharding.describe()}.")
    return sharding


def compare_variables(sharding: Sharding, specs: Mapping[str, ArraySpec], report: Report) -> None:
    expected = sharding.variables()
    report.missing += [sharding.state_name(name) for name in expected if name not in specs]
    for name, spec in specs.items():
        if name in expected:
            report.compare(spec.name, str(spec), str(expected[name]))
        elif sharding.moments or not name.startswith(OPTIM):
            report.unknown.append(spec.name)


def resolve_graph(form: Sharding, given: str | None, option_name: str, where: str, recorded: str | None) -> Sharding:
    """Decide whether a two-dimensional checkpoint is for the stock graph or the corrected graph.

    The variables' shapes often show that. Otherwise the user's option is used, and then gptmap.json. The default is
    stock.
    """
    if not form.layout.has_two_graphs:
        return form
    if form.graph and given and form.graph != given:
        raise GptmapError(
            f"{where} has the variables of the {form.graph} graph, which contradicts {option(option_name, given)}."
        )
    return replace(form, graph=form.graph or given or recorded or STOCK)
