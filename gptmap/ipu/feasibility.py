"""Which forms a graph can have, and why another is refused."""

from __future__ import annotations

import math
from functools import reduce
from typing import Iterable, get_args

from gptmap.architectures import ARCHITECTURES
from gptmap.errors import GptmapError
from gptmap.ipu.quantization import CODES_PER_WORD, Quantization
from gptmap.ipu.sharding import Sharding
from gptmap.kinds import Dtype
from gptmap.model.architecture import Architecture
from gptmap.model.dims import Axis, Sizes, counted
from gptmap.model.geometry import Cut, divisors
from gptmap.spelling import command, option


def check_feasible(sharding: Sharding) -> None:
    if sharding.dtype not in get_args(Dtype):
        raise GptmapError(f"The dtype is {sharding.dtype}; sessions hold {' or '.join(get_args(Dtype))}.")
    _check_degree(sharding)
    _check_attention_degree(sharding)
    _check_second_degree(sharding)
    if sharding.moments:
        check_trains(sharding.architecture)
    if sharding.quantization:
        _check_quantization(sharding, sharding.quantization)


def check_trains(architecture: Architecture) -> None:
    if not architecture.training:
        trained = ", ".join(entry.title for entry in ARCHITECTURES if entry.training)
        raise GptmapError(
            f"The {architecture.title} application does not train, so it has no optimizer state. Those of {trained} do."
            f"\nLeave out {option('optimizer')}."
        )


def cut_sizes(architecture: Architecture, *axes: Axis) -> list[str]:
    """The sizes that a degree along these axes must divide, head counts first."""
    dims = [dim for weight in architecture.table.sample_weights() for dim in weight.dims]
    cut = sorted((dim for dim in dims if dim.axis in axes and not dim.align), key=lambda dim: not dim.units)
    return list(dict.fromkeys(dim.units or str(dim.size) for dim in cut))


def fitting_degrees(architecture: Architecture, sizes: Sizes, *axes: Axis) -> list[int]:
    """By default, the values of `tp` that fit with attention cut as many ways."""
    names = cut_sizes(architecture, *(axes or (Axis.TP, Axis.ATTENTION)))
    return divisors(_gcd(sizes[name] for name in names))


def best_attention_degree(architecture: Architecture, sizes: Sizes, tp: int) -> int:
    if not architecture.table.has_axis(Axis.ATTENTION):
        return tp
    return math.gcd(tp, fitting_degrees(architecture, sizes, Axis.ATTENTION)[-1])


def needed_vocab(sharding: Sharding) -> int:
    """The least `vocab_size` with which the application can build its graph."""
    dim = sharding.layout.exact_vocab
    return Cut.of(dim, sharding.sizes, sharding.mesh).padded if dim else sharding.sizes["vocab"]


def unbuildable_vocab(sharding: Sharding) -> str | None:
    """Why the application cannot build its graph for this vocabulary, if it cannot."""
    vocab, needed = sharding.sizes["vocab"], needed_vocab(sharding)
    if needed == vocab:
        return None
    return (
        f"The stock {sharding.architecture.title} graph cannot be built for {vocab} tokens at degree "
        f"{sharding.mesh.tp}. Set the application's model.embedding.vocab_size to {needed}."
    )


def _gcd(numbers: Iterable[int]) -> int:
    return reduce(math.gcd, numbers, 0)


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers)) or "none"


def _check_degree(sharding: Sharding) -> None:
    architecture, sizes, mesh = sharding.architecture, sharding.sizes, sharding.mesh
    axes = (Axis.TP, Axis.ATTENTION) if mesh.attention_tp == mesh.tp else (Axis.TP,)
    fitting = fitting_degrees(architecture, sizes, *axes)
    if mesh.tp in fitting:
        return
    obstacle = next(name for name in cut_sizes(architecture, *axes) if sizes[name] % mesh.tp)
    lines = [
        f"{architecture.title} with {counted(sizes, obstacle)} cannot be split {mesh.tp} ways.",
        f"Degrees that fit: {_listed(fitting)}.",
    ]
    if mesh.tp in fitting_degrees(architecture, sizes, Axis.TP):
        attention = best_attention_degree(architecture, sizes, mesh.tp)
        lines.append(f"Or cut attention fewer ways than the rest, with {option('attention_tp', attention)}.")
    if architecture.widen:
        lines.append(f"Or give it more heads, with {command('widen')} and {option('tp', mesh.tp)}.")
    raise GptmapError("\n".join(lines))


def _check_attention_degree(sharding: Sharding) -> None:
    architecture, mesh = sharding.architecture, sharding.mesh
    fitting = divisors(best_attention_degree(architecture, sharding.sizes, mesh.tp))
    if mesh.attention_tp not in fitting:
        heads = " and ".join(counted(sharding.sizes, name) for name in cut_sizes(architecture, Axis.ATTENTION))
        raise GptmapError(
            f"{option('attention_tp', mesh.attention_tp)} must divide the degree, {mesh.tp}, and the model's {heads}.\n"
            f"Values that fit: {_listed(fitting)}."
        )


def _check_second_degree(sharding: Sharding) -> None:
    tp2, hidden = sharding.mesh.tp2, sharding.sizes["hidden"]
    if tp2 > 1 and not sharding.layout.two_dimensional:
        layouts = (layout for entry in ARCHITECTURES for layout in entry.table.layouts if layout.two_dimensional)
        names = ", ".join(dict.fromkeys(layout.name for layout in layouts))
        raise GptmapError(f"{sharding.layout.name} has one degree. {option('tp2')} needs one of the layouts {names}.")
    pieces = max(len(weight.param.pieces) for weight in sharding.table)
    fitting = [degree for degree in divisors(hidden) if hidden % (degree * pieces) == 0]
    if tp2 not in fitting:
        in_pieces = f", with each shard of the embedding in {pieces} pieces" if pieces > 1 else ""
        raise GptmapError(
            f"A hidden size of {hidden} cannot be split {tp2} ways{in_pieces}.\n"
            f"Values of {option('tp2')} that fit: {_listed(fitting)}."
        )


def _check_quantization(sharding: Sharding, quantization: Quantization) -> None:
    if not sharding.architecture.quantizable:
        able = ", ".join(entry.title for entry in ARCHITECTURES if entry.quantizable)
        raise GptmapError(f"No {sharding.architecture.title} graph takes quantised weights; that of {able} does.")
    if sharding.moments:
        raise GptmapError("Quantised weights are for inference, and cannot have optimizer state.")
    quantized = filter(quantization.applies_to, sharding.table)
    common = _gcd(quantization.grouped_shape(weight, sharding.host_shape(weight))[-1] for weight in quantized)
    fitting = [group for group in divisors(common) if group % CODES_PER_WORD == 0]
    if quantization.group not in fitting:
        raise GptmapError(
            f"A group of {quantization.group} does not fit at degree {sharding.mesh.tp} along dim {quantization.dim}: "
            f"it must be a multiple of 4 that divides every grouped axis.\nGroups that fit: {_listed(fitting)}."
        )
