"""Activation functions, by transformers' names."""

from __future__ import annotations

import math
from typing import Callable

import torch
from torch import Tensor

from gptmap.errors import GptmapError

Activation = Callable[[Tensor], Tensor]
TANH_GELU = "gelu_new"
GELUS = ("gelu", "gelu_python", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")


def as_graph_has_it(name: str) -> str:
    """A graph with a GELU computes the tanh form, even where a config asks for the exact one."""
    return TANH_GELU if name in GELUS else name


def activation(name: str) -> Activation:
    """The stock graphs' own functions are written out here. An adapted graph's is taken from transformers."""
    if name == TANH_GELU:
        return _tanh_gelu
    if name in ("silu", "swish"):
        return _silu
    from transformers.activations import ACT2FN

    if name not in ACT2FN:
        raise GptmapError(f"The installed transformers has no activation {name!r}, so it cannot compute this model.")
    function: Activation = ACT2FN[name]
    return function


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)
