"""Checking 4-bit weights against the source's, within the step of the source's own groups."""

from __future__ import annotations

from typing import Mapping

import numpy as np

from gptmap.verification.variables import Variables

# Half a step, and what float16 adds in rounding the scale, the quotient and the decoded sum.
STEPS, OF_VALUE, ABSOLUTE = 0.55, 2**-10, 1e-6
# Each linear variable's tensors, and the axis of those (out, in) tensors that the shards divide.
LINEARS = {
    "attention.heads.qkv": (("attn.q_proj", "attn.k_proj", "attn.v_proj"), 0),
    "attention.output": (("attn.out_proj",), 1),
    "feed_forward.intermediate": (("mlp.fc_in",), 0),
    "feed_forward.output": (("mlp.fc_out",), 1),
}


def within_step(decoded: np.ndarray, source: np.ndarray, group: int) -> bool:
    """Groups run along the last axis."""
    groups = source.reshape(-1, group)
    low, high = groups.min(axis=1), groups.max(axis=1)
    allowed = STEPS * (high - low) / 15 + OF_VALUE * np.maximum(-low, high) + ABSOLUTE
    return bool((np.abs(decoded.reshape(-1, group) - groups).max(axis=1) <= allowed).all())


def adopt_codes(variables: Variables, scope: str, layer: Mapping[str, np.ndarray]) -> list[str]:
    """Give the reference the decoded weights, where they are the source's. Returns the variables that are not."""
    strays = []
    for short_name, (sources, axis) in LINEARS.items():
        name = f"{scope}.{short_name}.weight"
        for i in range(variables.a):
            views = [np.split(layer[f"{source}.weight"], variables.a, axis)[i] for source in sources]
            decoded, source = variables.matrix(name, i).T, np.vstack(views)
            pair = (decoded, source) if variables.groups_inputs else (decoded.T, source.T)
            if not within_step(*pair, variables.group_size(name)):
                strays.append(name)
                break
            for view, values in zip(views, np.split(decoded, len(views))):
                view[...] = values
    return strays
