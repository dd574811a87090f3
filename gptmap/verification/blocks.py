"""One decoder layer of each model."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from gptmap.verification.operations import attend, column_parallel, feed_forward, norm, row_parallel
from gptmap.verification.variables import Variables


def gpt2_block(variables: Variables, scope: str, x: np.ndarray, config: Mapping[str, Any]) -> np.ndarray:
    attention, mlp = f"{scope}.attention", f"{scope}.feed_forward"
    bias = variables.whole(f"{attention}.heads.qkv.bias", f"{attention}.heads.qkv_bias")
    qkv = column_parallel(variables, f"{attention}.heads.qkv.weight", norm(variables, f"{attention}.ln_1", x), bias)
    heads = [attend(shard, config["n_head"] // variables.a) for shard in qkv]
    output = row_parallel(variables, f"{attention}.output.weight", heads)
    x = x + (output + variables.whole(f"{attention}.bias", f"{attention}.output_bias"))
    return np.asarray(x + feed_forward(variables, mlp, norm(variables, f"{mlp}.ln_2", x)))


def gptj_block(variables: Variables, scope: str, x: np.ndarray, config: Mapping[str, Any]) -> np.ndarray:
    normed = norm(variables, f"{scope}.ln_1", x)
    qkv = column_parallel(variables, f"{scope}.attention.heads.qkv.weight", normed)
    heads = [attend(shard, config["n_head"] // variables.a, config["rotary_dim"]) for shard in qkv]
    output = row_parallel(variables, f"{scope}.attention.output.weight", heads)
    return np.asarray(output + feed_forward(variables, f"{scope}.feed_forward", normed) + x)


BLOCKS = {"gpt2": gpt2_block, "gptj": gptj_block}
