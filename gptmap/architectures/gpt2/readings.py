"""The two places where a right GPT-2 checkpoint holds other numbers than its source, in `verify`'s own arithmetic."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gptmap.architectures.gpt2 import placement
from gptmap.graphs.stages import Reading
from gptmap.graphs.twin import Weights
from gptmap.graphs.variables import Variables

SHORTEST_QUERY_BIAS = 1 / 64  # of the longest


def score_head(variables: Variables) -> Reading:
    """transformers' classifier has no bias, so an export adds to `ln_f.bias` the shortest shift that gives it."""
    score, bias = variables.entries("score.weight").double(), variables.whole("score.bias").double()
    if not bias.any() or not score.isfinite().all():
        return Reading()
    shifted = variables.whole("ln_f.bias").double() + bias @ torch.linalg.pinv(score)
    return Reading(
        derived={"ln_f.bias": shifted.float()[None]},
        computed={"ln_f.bias"},
        notes=["score.bias is not zero, so ln_f.bias is compared with that bias folded in, as an export has it."],
    )


def stock_layer(variables: Variables, weights: Weights, number: int, heads: int) -> Reading:
    """A layer of the stock 2D graph as a reader sees it, and the source as that graph needs it."""
    shards = variables.matrix(f"decoder.{number}.attention.output.weight").replicas // variables.feature_blocks
    reading = _read_entries(variables, number, shards)
    groups = weights(f"h.{number}.attn.c_attn.bias").reshape(3, shards, -1)
    if not (groups == groups[:, :1]).all():
        _fold(weights, f"h.{number}", heads, reading)
    return reading


def _read_entries(variables: Variables, number: int, shards: int) -> Reading:
    names = placement.biases(number, is_2d=True)
    entries = variables.entries(names.qkv)
    if (entries.view(torch.int32) == entries[0].view(torch.int32)).all():
        return Reading(derived={names.qkv: entries[0].repeat(shards, 1)})

    mean = entries.double().mean(dim=0)
    reading = Reading(derived={names.qkv: mean.float().repeat(shards, 1)}, computed={names.qkv})
    queries, _, values = (entries.double() - mean).chunk(3, dim=1)
    if values.any():
        output = f"decoder.{number}.attention.output.weight"
        reading.derived[names.attention] = (
            variables.entries(names.attention) + _shift(variables, output, values)
        ).float()
        reading.computed.add(names.attention)
    if queries.any():
        reading.excess = (
            "Training has pulled the query thirds of qkv_bias apart, which no GPT-2 expresses. "
            "The layers' errors show what taking their mean costs."
        )
        reading.notes.append(reading.excess)
    return reading


def _shift(variables: Variables, output: str, values: Tensor) -> Tensor:
    """What each block j of the attention's output gains from its entry's own value bias."""
    matrix, blocks = variables.matrix(output), variables.feature_blocks
    shift = torch.zeros(blocks, matrix.width, dtype=torch.float64)
    for replica in range(matrix.replicas):
        j = replica % blocks
        for band in matrix.bands(replica):
            shift[j] += values[j, band.rows] @ band.values.double()
    return shift


def _fold(weights: Weights, scope: str, heads: int, reading: Reading) -> None:
    """Rewrite a layer so that all its heads have the same bias, and it computes what it did."""
    fused = weights(f"{scope}.attn.c_attn.weight").double()
    matrix = fused.view(len(fused), 3, heads, -1)
    bias = weights(f"{scope}.attn.c_attn.bias").double().view(3, heads, -1)
    norm_bias = weights(f"{scope}.ln_1.bias").double()

    is_live = matrix[:, 0].any(dim=0).any(dim=1) | bias[0].any(dim=1)
    matrix[:, 1, ~is_live] = 0
    if _has_short_query(bias[0, is_live]):
        lift = weights(f"{scope}.ln_1.weight").double() / 4
        norm_bias += lift
        bias -= (lift @ fused).view(bias.shape)
    if _has_short_query(bias[0, is_live]):
        reading.faults.append(f"{scope}.attn.c_attn.bias cannot be folded, so no stock graph computes this source.")
        return

    projection = weights(f"{scope}.attn.c_proj.weight").double()
    output_bias = weights(f"{scope}.attn.c_proj.bias").double() + bias[2].flatten() @ projection
    common = torch.zeros_like(bias)
    if bias[0].any():
        common[0] = _turn_heads(matrix, bias[0], is_live)
    reading.rewritten = {
        f"{scope}.ln_1.bias": norm_bias.float(),
        f"{scope}.attn.c_attn.weight": fused.float(),
        f"{scope}.attn.c_attn.bias": common.flatten().float(),
        f"{scope}.attn.c_proj.bias": output_bias.float(),
    }
    reading.notes.append("The source is folded for the stock graph. A folded value may differ in its last bit.")


def _has_short_query(queries: Tensor) -> bool:
    lengths = queries.norm(dim=1)
    return len(lengths) > 0 and bool(lengths.min() < SHORTEST_QUERY_BIAS * lengths.max())


def _turn_heads(matrix: Tensor, queries: Tensor, is_live: Tensor) -> Tensor:
    """Reflect and scale each live head in place, so that its query bias is (c, ..., c). Returns c."""
    size, lengths = queries.shape[1], queries.norm(dim=1)
    middle = torch.sqrt(lengths[is_live].min() * lengths[is_live].max() / size)
    common = torch.exp2(torch.log2(middle).round())
    for head in is_live.nonzero().flatten().tolist():
        sign = 1.0 if queries[head].sum() >= 0 else -1.0
        normal = queries[head] / lengths[head] + sign / math.sqrt(size)
        reflection = torch.eye(size, dtype=torch.float64) - 2 * torch.outer(normal, normal) / (normal @ normal)
        scale = -sign * common * math.sqrt(size) / lengths[head]
        matrix[:, 0, head] = matrix[:, 0, head] @ reflection * scale
        matrix[:, 1, head] = matrix[:, 1, head] @ reflection / scale
    return common
