"""Telling a state's form from its names and shapes.

Each property is put to a vote among the variables, so that the strict check blames the odd ones out.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Hashable, Iterable, Mapping, NamedTuple, Sequence, TypeVar

from gptmap import limits
from gptmap.architectures import ARCHITECTURES
from gptmap.errors import GptmapError
from gptmap.formats.stored import FLOATS, ArraySpec
from gptmap.ipu.quantization import CODES, CODES_PER_WORD, SUFFIXES, Quantization
from gptmap.ipu.sharding import CORRECTED, FWD, MOMENTS, OPTIM, STOCK, Sharding
from gptmap.model.architecture import Architecture
from gptmap.model.dims import LOGITS, Axis, Dim, Mesh, Sizes
from gptmap.model.layout import Layout
from gptmap.report import count_layers, in_first_layer

T = TypeVar("T")
Vote = TypeVar("Vote", bound=Hashable)
QUANTIZED = re.compile(f"({'|'.join(SUFFIXES)})$")


class _Witness(NamedTuple):
    """What one variable's shape says."""

    dims: tuple[Dim, ...]
    shards: int
    lengths: tuple[int, ...]  # of one shard

    @property
    def axes(self) -> set[Axis | None]:
        return {dim.axis for dim in self.dims}


def without_fwd(state: Mapping[str, T]) -> dict[str, T]:
    limits.enforce("The number of variables", len(state), limits.VARIABLES)
    twice = [name for name in state if FWD + name in state]
    if twice:
        raise GptmapError(f"{twice[0]} is there both with and without `fwd.`, so two saves are mixed. Keep one.")
    return {name[len(FWD) :] if name.startswith(FWD) else name: value for name, value in state.items()}


def recognise(specs: Mapping[str, ArraySpec], where: str) -> Sharding:
    """The vocabulary and the positions come out with their padding."""
    own = {name: spec for name, spec in specs.items() if not name.startswith(OPTIM)}
    architecture, layout = recognise_layout(own, where)
    layers = count_layers(own)
    limits.enforce(f"The number of layers in {where}", layers, limits.LAYERS)
    dtype = majority((spec.dtype for spec in own.values() if spec.dtype in FLOATS), "float16")
    found = Sharding(architecture, layout, Mesh.of(1), dtype, {"layers": layers}, moments=_moments(specs))
    witnesses = _witnesses(found, own)
    mesh = _mesh(witnesses, layout)
    found = replace(found, mesh=mesh, sizes={**_sizes(witnesses, mesh), "layers": layers})
    found = replace(found, dp=_data_parallel_degree(found, specs))
    return _with_graph(_with_quantization(found, own), specs)


def first_layer_names(architecture: Architecture, layout: Layout) -> set[str]:
    """The variables of a model of one layer, without optimizer state."""
    return set(Sharding(architecture, layout, Mesh.of(1), "float16", {"layers": 1}).variables())


def as_in_first_layer(name: str) -> str:
    """The name among `first_layer_names` that a variable stands for."""
    return QUANTIZED.sub("", in_first_layer(name))


def recognise_layout(names: Iterable[str], where: str) -> tuple[Architecture, Layout]:
    found = set(map(as_in_first_layer, names))

    def similarity(candidate: tuple[Architecture, Layout]) -> float:
        expected = first_layer_names(*candidate)
        return len(expected & found) / len(expected | found)

    best = max(((entry, layout) for entry in ARCHITECTURES for layout in entry.table.layouts), key=similarity)
    if not similarity(best):
        sample = ", ".join(sorted(found)[:3]) or "nothing"
        titles = ", ".join(entry.title for entry in ARCHITECTURES)
        raise GptmapError(f"{where} holds no variable of a known layout ({titles}), but {sample}.")
    return best


def majority(votes: Iterable[Vote], default: Vote) -> Vote:
    counts = Counter(votes)
    return counts.most_common(1)[0][0] if counts else default


def _witnesses(found: Sharding, specs: Mapping[str, ArraySpec]) -> list[_Witness]:
    rows = [(name, constant.dims, 1) for name, constant in found.constants.items()]
    for weight in found.table:
        pieces = weight.param.pieces
        if not found.may_have_entries(weight):  # their shape depends on the graph
            rows += [(weight.variable + piece, weight.dims, len(pieces)) for piece in pieces]
    witnesses = []
    for name, dims, piece_count in rows:
        shape = specs[name].shape if name in specs else ()
        if len(shape) >= len(dims) and all(shape):
            lengths = (*shape[-len(dims) : -1], shape[-1] * piece_count)
            witnesses.append(_Witness(dims, shape[0] if len(shape) > len(dims) else 1, lengths))
    return witnesses


def _mesh(witnesses: Sequence[_Witness], layout: Layout) -> Mesh:
    tp2 = majority((w.shards for w in witnesses if w.axes == {Axis.TP2} and layout.two_dimensional), 1)

    def degree(axis: Axis, default: int) -> int:
        votes = (w.shards // (tp2 if Axis.TP2 in w.axes else 1) for w in witnesses if axis in w.axes)
        return max(1, majority(votes, default))

    tp = degree(Axis.TP, 1)
    return Mesh(tp, tp2, degree(Axis.ATTENTION, tp))


def _sizes(witnesses: Sequence[_Witness], mesh: Mesh) -> Sizes:
    votes: dict[str, list[int]] = defaultdict(list)
    for witness in witnesses:
        for dim, length in zip(witness.dims, witness.lengths):
            if dim.size:
                size = length * mesh.shards(dim.axis) // dim.block_count
                # A head is padded less than the embedding, so it knows the vocabulary better.
                votes[dim.size] += [size, size] if dim == LOGITS else [size]
    return {name: majority(found, 0) for name, found in votes.items()}


def _moments(specs: Mapping[str, ArraySpec]) -> tuple[str, str] | None:
    if not any(name.startswith(OPTIM) for name in specs):
        return None

    def dtype(kind: str) -> str:
        found = (spec.dtype for name, spec in specs.items() if name.endswith(kind) and spec.dtype in FLOATS)
        return majority(found, "float32")

    return dtype(MOMENTS[0]), dtype(MOMENTS[1])


def telling_moments(sharding: Sharding) -> list[ArraySpec]:
    """The moments whose length shows the data-parallel degree, whichever the graph."""
    telling = [w for w in sharding.table if sharding.is_unevenly_shared(w) and not sharding.may_have_entries(w)]
    return [spec for weight in telling for spec in sharding.optimizer_specs(weight)[: len(MOMENTS)]]


def _data_parallel_degree(found: Sharding, specs: Mapping[str, ArraySpec]) -> int:
    shapes = (specs[spec.name].shape for spec in telling_moments(found) if spec.name in specs)
    return max(1, majority((shape[0] // found.mesh.tp for shape in shapes if shape), 1))


def _with_quantization(found: Sharding, specs: Mapping[str, ArraySpec]) -> Sharding:
    words = majority((spec.shape[-1] for name, spec in specs.items() if name.endswith(CODES) and spec.shape), 0)
    if not words:
        return found
    candidates = [replace(found, quantization=Quantization(words * CODES_PER_WORD, dim)) for dim in (-1, 0)]
    return max(candidates, key=lambda candidate: _agreement(candidate, specs))


def _with_graph(found: Sharding, specs: Mapping[str, ArraySpec]) -> Sharding:
    if found.layout.stock_graph is None:
        return found
    corrected, stock = replace(found, graph=CORRECTED), replace(found, graph=STOCK)
    lead = _agreement(stock, specs) - _agreement(corrected, specs)
    if lead == 0:
        return found
    return stock if lead > 0 else corrected


def _agreement(candidate: Sharding, specs: Mapping[str, ArraySpec]) -> int:
    expected = candidate.variables()
    return sum(name in expected and expected[name].shape == spec.shape for name, spec in specs.items())
