"""A state's variables as the graphs address them: by name and replica, in float32."""

from __future__ import annotations

import re
from typing import Iterator, Mapping

import numpy as np

from gptmap.formats.stored import ALL, Stored
from gptmap.tensors.kernels import cast

PREFIX = re.compile(r"^(transformer\.|lm_head\.|head\.)+")
WORD, POSITIONAL = "embeddings.word", "embeddings.positional"
HEAD_WEIGHT, HEAD_BIAS = "weight", "bias"  # GPT-J's lm_head.head.*, once the prefixes are gone
BAND_ROWS = 2048


class Variables:
    """Replica (i, j) of the a x b mesh has the index i * b + j. One-dimensional layouts have b = 1."""

    def __init__(self, state: Mapping[str, Stored], hidden: int) -> None:
        self.stored = {PREFIX.sub("", name): array for name, array in state.items() if not name.startswith("optim.")}
        word = self.stored[f"{WORD}.weight"]
        self.hidden, self.dtype = hidden, word.dtype
        self.is_pretraining = any(name.endswith(("word_offset", "qkv_bias")) for name in state)
        self.predicts_tokens = self.is_pretraining or any(name.startswith("lm_head.") for name in state)
        self.b = hidden // word.shape[-1]
        self.a = word.flat_shape[0] // word.shape[-2] // self.b

    def __contains__(self, name: str) -> bool:
        return name in self.stored or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        return f"{name}_compressed" in self.stored

    def whole(self, *spellings: str) -> np.ndarray:
        """A small variable, with its replicas one after another."""
        name = next(name for name in spellings if name in self.stored)
        return cast(self.stored[name].block(ALL, ALL), "float32").ravel()

    def matrix(self, name: str, i: int, j: int = 0) -> np.ndarray:
        """One replica's (in, out) matrix."""
        if self.is_quantized(name):
            rows = self.decode(name, i).reshape(self.stored[f"{name}_compressed"].shape[-3], -1)
            return rows.T if self.groups_inputs else rows
        return self._rows(name, i, j, 0, self.stored[name].shape[-2])

    def _rows(self, name: str, i: int, j: int, start: int, stop: int) -> np.ndarray:
        first = (i * self.b + j) * self.stored[name].shape[-2]
        return cast(self.stored[name].block(slice(first + start, first + stop), ALL), "float32")

    @property
    def groups_inputs(self) -> bool:
        qkv, output = (f"decoder.0.attention.{name}.weight_compressed" for name in ("heads.qkv", "output"))
        return (self.stored[qkv].shape[-3], self.stored[output].shape[-3]) != (self.hidden, self.hidden // self.a)

    def group_size(self, name: str) -> int:
        return 4 * self.stored[f"{name}_compressed"].shape[-1]

    def decode(self, name: str, i: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows of one replica of a quantised weight, a group to a row."""
        height, groups, _ = self.stored[f"{name}_compressed"].shape[-3:]
        rows = slice((i * height + start) * groups, (i * height + (stop or height)) * groups)
        parts = ("compressed", "decompression_scale", "decompression_bias")
        words, scale, bias = (self.stored[f"{name}_{part}"].block(rows, ALL) for part in parts)
        codes = np.stack([(words >> shift) & 0xF for shift in (12, 8, 4, 0)], axis=-1).reshape(len(words), -1)
        product = _as_half(codes.astype(np.float32) * cast(scale, "float32"))
        return _as_half(product + cast(bias, "float32"))

    def table_height(self, table: str) -> int:
        return self.stored[f"{table}.weight"].shape[-2]

    def table_rows(self, table: str, i: int, start: int, stop: int) -> np.ndarray:
        return np.hstack([self._rows(f"{table}.weight", i, j, start, stop) for j in range(self.b)])

    def table_bands(self, table: str) -> Iterator[tuple[int, np.ndarray]]:
        """Every row of an embedding, padding included, with the id of each band's first."""
        for i, start, stop in self._bands(self.table_height(table)):
            yield i * self.table_height(table) + start, self.table_rows(table, i, start, stop)

    def head_bands(self) -> Iterator[tuple[int, np.ndarray]]:
        """The same of GPT-J's head, a token to a row."""
        width = self.stored[HEAD_BIAS].shape[-1]
        for i, start, stop in self._bands(width):
            if self.is_quantized(HEAD_WEIGHT):
                rows = self.decode(HEAD_WEIGHT, i, start, stop).reshape(-1, self.hidden)
            else:
                inputs = slice(i * self.hidden, (i + 1) * self.hidden)
                rows = cast(self.stored[HEAD_WEIGHT].block(inputs, slice(start, stop)), "float32").T
            yield i * width + start, rows

    def _bands(self, height: int) -> Iterator[tuple[int, int, int]]:
        return ((i, top, min(top + BAND_ROWS, height)) for i in range(self.a) for top in range(0, height, BAND_ROWS))


def _as_half(values: np.ndarray) -> np.ndarray:
    return cast(cast(values, "float16"), "float32")
