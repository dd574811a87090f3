"""Attention within one shard, which holds whole heads. Heads have the shape (heads, tokens, head size)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gptmap.graphs.peaks import Peaks

MASK_PENALTY = -10000.0


def split_heads(fused: Tensor, parts: int, head_size: int) -> list[Tensor]:
    """Cut a shard's output into equal parts, and each part into heads."""
    return [part.reshape(len(fused), -1, head_size).transpose(0, 1) for part in fused.chunk(parts, dim=-1)]


def causal_mask(tokens: int, penalty: float = -math.inf) -> Tensor:
    """What is added to the scores: the penalty where the key comes after the query."""
    return torch.full((tokens, tokens), penalty).triu(1)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | float, peaks: Peaks) -> Tensor:
    """The heads' outputs side by side. Consecutive query heads share a key-value head if there are fewer of those."""
    sharing = len(query) // len(key)
    key, value = key.repeat_interleave(sharing, dim=0), value.repeat_interleave(sharing, dim=0)
    scores = peaks.see("query-key product", query @ key.transpose(1, 2))
    weights = torch.softmax(scores * scale + bias, dim=-1)
    output = peaks.see("attention-value product", weights @ value)
    return output.transpose(0, 1).flatten(1)


class Rotary(NamedTuple):
    """The cosine and sine of the angle of each position and pair of features."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def exact(cls, tokens: int, features: int, base: float) -> Rotary:
        frequencies = torch.pow(float(base), -torch.arange(0, features, 2, dtype=torch.float64) / features)
        angles = torch.outer(torch.arange(tokens, dtype=torch.float64), frequencies)
        return cls(angles.cos().float(), angles.sin().float())

    def turn_halves(self, heads: Tensor) -> Tensor:
        """Feature n is paired with feature n of the second half of the turned features."""
        pairs = self.cos.shape[1]
        return self._turn(heads, slice(0, pairs), slice(pairs, 2 * pairs))

    def turn_neighbours(self, heads: Tensor) -> Tensor:
        """Each even feature is paired with the next."""
        features = 2 * self.cos.shape[1]
        return self._turn(heads, slice(0, features, 2), slice(1, features, 2))

    def _turn(self, heads: Tensor, first: slice, second: slice) -> Tensor:
        turned = heads.clone()
        turned[..., first] = heads[..., first] * self.cos - heads[..., second] * self.sin
        turned[..., second] = heads[..., second] * self.cos + heads[..., first] * self.sin
        return turned
