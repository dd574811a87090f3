"""Telling a state's form from its names and shapes.

Each property is put to a vote among the variables, so that the strict check blames the odd ones out.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import Hashable, Iterable, Mapping, TypeVar

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.stored import FLOATS, ArraySpec
from gptmap.ipu.quantization import SUFFIXES, Quantization
from gptmap.ipu.sharding import FWD, OPTIM, Sharding
from gptmap.model import ARCHITECTURES
from gptmap.model.geometry import Mesh, Sizes
from gptmap.model.table import LOGITS, QKV, TP, TP2, Architecture, Layout, Weight
from gptmap.report import LAYER_NUMBER, count_layers

T = TypeVar("T")
Vote = TypeVar("Vote", bound=Hashable)
QUANTIZED = re.compile(f"({'|'.join(SUFFIXES)})$")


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
    table = architecture.weights(layout, layers)
    plain = [(weight, own[weight.variable].shape) for weight in table if weight.variable in own]
    plain = [(weight, shape) for weight, shape in plain if len(shape) >= len(weight.param.dims) and all(shape)]
    mesh = _mesh(plain, layout)
    dtype = _majority((spec.dtype for spec in own.values() if spec.dtype in FLOATS), "float16")
    found = Sharding(architecture, layout, mesh, dtype, _sizes(plain, mesh, layers), moments=_moments(specs))

    group = _majority(
        (4 * spec.shape[-1] for name, spec in own.items() if name.endswith(SUFFIXES[0]) and spec.shape), 0
    )
    candidates = [replace(found, quantization=Quantization(group, dim)) for dim in (-1, 0)] if group else [found]
    if layout.two_dimensional:
        candidates.append(replace(found, uncorrected_bias=True))
    return max(candidates, key=lambda candidate: _agreement(candidate, own))


def recognise_layout(names: Iterable[str], where: str) -> tuple[Architecture, Layout]:
    found = {QUANTIZED.sub("", LAYER_NUMBER.sub(r"\1.0.", name)) for name in names}

    def similarity(candidate: tuple[Architecture, Layout]) -> float:
        table = candidate[0].weights(candidate[1], 1)
        expected = {name for weight in table for name in (weight.variable, *weight.offsets)}
        return len(expected & found) / len(expected | found)

    best = max(((entry, layout) for entry in ARCHITECTURES.values() for layout in entry.layouts), key=similarity)
    if not similarity(best):
        sample = ", ".join(sorted(found)[:3]) or "nothing"
        titles = " or ".join(entry.title for entry in ARCHITECTURES.values())
        raise GptmapError(f"{where} holds no variable of a {titles} layout, but {sample}.")
    return best


def _majority(votes: Iterable[Vote], default: Vote) -> Vote:
    return next((vote for vote, _ in Counter(votes).most_common(1)), default)


def _mesh(plain: list[tuple[Weight, tuple[int, ...]]], layout: Layout) -> Mesh:
    replicas = [
        ({dim.axis for dim in weight.param.dims}, shape[0] if len(shape) > len(weight.param.dims) else 1)
        for weight, shape in plain
        if not (layout.two_dimensional and weight.param.dims == (QKV,))
    ]
    tp2 = _majority((count for axes, count in replicas if axes == {TP2}), 1) if layout.two_dimensional else 1
    tp = _majority((count // (tp2 if TP2 in axes else 1) for axes, count in replicas if TP in axes), 1)
    return Mesh(max(tp, 1), tp2)


def _sizes(plain: list[tuple[Weight, tuple[int, ...]]], mesh: Mesh, layers: int) -> Sizes:
    votes: dict[str, list[int]] = {name: [] for name in Sizes._fields}
    for weight, shape in plain:
        for dim, length in zip(weight.param.dims[::-1], shape[::-1]):
            # GPT-J's head is padded less than its embedding, so it knows the vocabulary better.
            votes[dim.size] += [length * mesh.shards(dim) // dim.fused] * (2 if dim == LOGITS else 1)
    return Sizes(**{name: _majority(found, 0) for name, found in votes.items()})._replace(layers=layers)


def _moments(specs: Mapping[str, ArraySpec]) -> tuple[str, str] | None:
    if not any(name.startswith(OPTIM) for name in specs):
        return None
    first, second = (
        _majority(
            (spec.dtype for name, spec in specs.items() if name.endswith(kind) and spec.dtype in FLOATS), "float32"
        )
        for kind in (".first_order", ".second_order")
    )
    return first, second


def _agreement(candidate: Sharding, specs: Mapping[str, ArraySpec]) -> int:
    expected = (spec for weight in candidate.table for spec in candidate.weight_specs(weight))
    return sum(spec.name in specs and specs[spec.name].shape == spec.shape for spec in expected)
