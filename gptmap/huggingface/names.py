"""Bringing tensors under transformers' own names and orientation, without `transformer.`."""

from __future__ import annotations

import re
from typing import Mapping

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import Stored
from gptmap.huggingface.files import MERGE_FIRST

PREFIXES = re.compile(r"(?:(?:transformer|module|_orig_mod|model)\.)*")
MASK = re.compile(r"h\.[0-9]+\.attn\.(bias|masked_bias)")
EMBEDDING, HEAD, HEAD_BIAS, SCORE = "wte.weight", "lm_head.weight", "lm_head.bias", "score.weight"
HEAD_ALIAS = "lm_head.decoder.weight"
QUANTIZED = re.compile(r"\.(qweight|qzeros|g_idx|SCB|absmax|quant_map|quant_state)\b")
BLOCK_MATRIX = re.compile(r"h\.[0-9]+\.(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.weight")


def bare(name: str) -> str:
    name = PREFIXES.sub("", name, count=1)
    return HEAD if name == HEAD_ALIAS else name


def saved_name(name: str, with_head: bool) -> str:
    return f"transformer.{name}" if with_head and name not in (HEAD, HEAD_BIAS, SCORE) else name


def by_bare_name(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Without the attention masks."""
    found: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        if "lora_" in name:
            raise GptmapError(f"{name} belongs to an unmerged LoRA adapter. {MERGE_FIRST}")
        if QUANTIZED.search(name):
            raise GptmapError(f"{name} belongs to GPTQ or bitsandbytes weights. Dequantise them first.")
        if bare(name) in found:
            raise GptmapError(f"{found[bare(name)].name} and {name} are both {bare(name)}. Keep one of them.")
        if not MASK.fullmatch(bare(name)):
            found[bare(name)] = tensor
    return found


def stored_out_in(tensors: Mapping[str, Stored], hidden: int, inner: int) -> frozenset[str]:
    """GPT-2's block matrices, if they are nn.Linear's as in nanoGPT. The square ones follow the others."""
    flipped = {"attn.c_attn": (3 * hidden, hidden), "mlp.c_fc": (inner, hidden), "mlp.c_proj": (hidden, inner)}
    matrices = {name: match[1] for name, match in zip(tensors, map(BLOCK_MATRIX.fullmatch, tensors)) if match}
    votes = [
        tensors[name].shape == flipped[kind]
        for name, kind in matrices.items()
        if kind in flipped and len(set(flipped[kind])) == 2
    ]
    return frozenset(matrices if votes and all(votes) else ())


class Flipped(Stored):
    def __init__(self, inner: Stored) -> None:
        super().__init__(inner.name, inner.shape[::-1], inner.dtype)
        self._inner = inner

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._inner.block(columns, rows).T
