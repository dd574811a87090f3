"""The dimensions of weights, and the mesh of IPUs that cuts them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Mapping

# A model's sizes by name. Every family has layers, hidden, heads, inner and vocab.
Sizes = Mapping[str, int]


class Axis(Enum):
    """A direction of the mesh. Its value is the option that gives its degree."""

    TP = "tp"
    TP2 = "tp2"  # of length 1, but for two-dimensional layouts
    ATTENTION = "attention_tp"


@dataclass(frozen=True)
class Mesh:
    tp: int
    tp2: int
    attention_tp: int

    @classmethod
    def of(cls, tp: int, tp2: int = 1, attention_tp: int | None = None) -> Mesh:
        return cls(tp, tp2, attention_tp or tp)

    def shards(self, axis: Axis | None) -> int:
        return int(getattr(self, axis.value)) if axis else 1


@dataclass(frozen=True)
class Dim:
    """A dimension of a weight, and how the mesh cuts it."""

    size: str | None  # a name in Sizes; None for a length of 1
    axis: Axis | None = None
    blocks: tuple[str, ...] = ()  # of that size each and side by side; every shard takes a part of each
    units: str = ""  # the size that counts what a shard holds whole, such as heads
    align: int = 0  # if set, the dimension is padded so that each shard is a multiple of this

    @property
    def block_count(self) -> int:
        return len(self.blocks) or 1

    def length(self, sizes: Sizes) -> int:
        return (sizes.get(self.size, 0) if self.size else 1) * self.block_count


def shape_of(dims: tuple[Dim, ...], sizes: Sizes) -> tuple[int, ...]:
    return tuple(dim.length(sizes) for dim in dims)


def matrix_shape(dims: tuple[Dim, ...], sizes: Sizes) -> tuple[int, int]:
    """A vector counts as a matrix of one row."""
    *rows, columns = shape_of(dims, sizes)
    return (rows[0] if rows else 1), columns


HIDDEN = Dim("hidden", Axis.TP2)
HEADS = Dim("hidden", Axis.TP, units="heads")
QKV = Dim("hidden", Axis.TP, blocks=("Q", "K", "V"), units="heads")
INNER = Dim("inner", Axis.TP)
TOKENS = Dim("vocab", Axis.TP, align=16)
LOGITS = Dim("vocab", Axis.TP, align=1)

# A session may have room for more of these than the model has.
ROOMY_SIZES = ("vocab", "positions")
NOUNS = {"hidden": "hidden units", "inner": "feed-forward units", "heads": "attention heads", "vocab": "tokens"}


def counted(sizes: Sizes, name: str) -> str:
    """Such as "12 attention heads"."""
    return f"{sizes[name]} {NOUNS.get(name, name)}"
