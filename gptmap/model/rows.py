"""The rows that a family's table is written in."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Callable

from gptmap.model.dims import HIDDEN, LOGITS, TOKENS, Dim, Sizes
from gptmap.model.forms import AsIs, Form, Linear
from gptmap.tensors.matrix import Matrix


class Role(Enum):
    """What a weight is for. Shared code asks for a role, and never for a name."""

    WORD_EMBEDDING = auto()
    LOOKUP = auto()  # any other table that is indexed, not multiplied
    MATRIX = auto()
    GAIN = auto()  # a norm's weight
    BIAS = auto()
    HEAD = auto()  # the language-model head, where it is a variable of its own
    HEAD_BIAS = auto()
    SCORE = auto()  # a classifier's head
    SCORE_BIAS = auto()
    UNUSED = auto()  # the graph has it, and multiplies it by zero


@dataclass(frozen=True)
class Param:
    """A weight. Matrices are (in, out), as the session stores them."""

    ipu: str
    dims: tuple[Dim, ...]
    form: Form
    role: Role
    fill: float = 0.0  # the value of padding
    offsets: str = ""  # the variable that holds each shard's first row
    pieces: tuple[str, ...] = ("",)  # the endings of the variables among which each shard's columns are divided
    first_layer_only: bool = False  # Hugging Face keeps it in a stack's first layer, and the IPU outside the stack


@dataclass(frozen=True)
class Constant:
    """A variable that is no weight. It is made anew for each checkpoint, and never exported."""

    ipu: str
    dims: tuple[Dim, ...]
    make: Callable[[Sizes, str], Matrix]  # its values in this dtype, in the order of its bytes


@dataclass(frozen=True)
class Stack:
    """Rows that every layer has. `{n}` in the two prefixes is the layer's number."""

    ipu: str
    hf: str
    rows: tuple[Param, ...]
    constants: tuple[Constant, ...] = ()


def matrix(ipu: str, dims: tuple[Dim, Dim], form: Form) -> Param:
    return Param(ipu, dims, form, Role.MATRIX)


def bias(ipu: str, dim: Dim, form: Form) -> Param:
    return Param(ipu, (dim,), form, Role.BIAS)


def rms_norm(ipu: str, hf: str) -> Param:
    return Param(f"{ipu}.weight", (HIDDEN,), AsIs(f"{hf}.weight"), Role.GAIN)


def layer_norm(ipu: str, hf: str) -> tuple[Param, Param]:
    return rms_norm(ipu, hf), bias(f"{ipu}.bias", HIDDEN, AsIs(f"{hf}.bias"))


def word_embedding(hf: str, offsets: str = "") -> Param:
    return Param("embeddings.word.weight", (TOKENS, HIDDEN), AsIs(hf), Role.WORD_EMBEDDING, offsets=offsets)


def head(hf: str) -> Param:
    return Param("head.weight", (HIDDEN, LOGITS), Linear(hf), Role.HEAD)
