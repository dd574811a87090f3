"""BLOOM's weights and layouts, and the settings of its application, which is always two-dimensional."""

from __future__ import annotations

import numpy as np

from gptmap.architectures.bloom.config import BloomConfig
from gptmap.model.application import TWO_DEGREES, Application, YamlSchema, YamlSetting, model_settings
from gptmap.model.config import HeadTie, HfClasses, HfConventions, ModelType
from gptmap.model.dims import HEADS, HIDDEN, INNER, QKV, TOKENS, Axis, Dim, Sizes
from gptmap.model.table import (
    AsIs,
    Constant,
    Interleaved,
    InterleavedLinear,
    Layout,
    Linear,
    Param,
    Role,
    Stack,
    Table,
    Task,
    bias,
    layer_norm,
    matrix,
)
from gptmap.tensors.computed import ComputedMatrix
from gptmap.tensors.matrix import Matrix

MASKED = -10000.0


def alibi(sizes: Sizes, dtype: str) -> Matrix:
    """Return the ALiBi biases: each head's slope times each position, both rounded to the dtype as Graphcore does."""
    heads = sizes["heads"]
    length = sizes["sequence_length"]
    power_of_two = 1 << (heads.bit_length() - 1)
    exponents = [8 * (n + 1) for n in range(power_of_two)] + [4 * (2 * n + 1) for n in range(heads - power_of_two)]
    slopes = np.exp2(-np.array(exponents) / power_of_two).astype(dtype)

    def compute(rows: slice, columns: slice) -> np.ndarray:
        with np.errstate(over="ignore"):  # whoever reads the values refuses infinity
            positions = np.arange(columns.start, columns.stop).astype(dtype)
        return np.outer(slopes[rows], positions)

    return ComputedMatrix(f"alibi for {length} positions", (heads, length), compute)


def causal_mask(sizes: Sizes, dtype: str) -> Matrix:
    def compute(rows: slice, columns: slice) -> np.ndarray:
        is_later = np.arange(columns.start, columns.stop) > np.arange(rows.start, rows.stop)[:, None]
        return np.where(is_later, np.array(MASKED, dtype), np.array(0, dtype))

    length = sizes["sequence_length"]
    return ComputedMatrix("causal_mask", (length, length), compute)


SEQUENCE = Dim("sequence_length")
SEQUENCE_LENGTH = 2048
BODY = "transformer."

EMBEDDING = (
    Param(
        "embedding.weight",
        (TOKENS, HIDDEN),
        AsIs("word_embeddings.weight"),
        Role.WORD_EMBEDDING,
        offsets="embedding.offset",
        pieces=("_1", "_2"),
    ),
    *layer_norm("embedding.post_embedding_norm", "word_embeddings_layernorm"),
)
LAYER = (
    *layer_norm("attention.ln_1", "input_layernorm"),
    matrix("attention.qkv.weight", (HIDDEN, QKV), InterleavedLinear("self_attention.query_key_value.weight")),
    bias("attention.qkv_bias", QKV, Interleaved("self_attention.query_key_value.bias")),
    matrix("attention.output.weight", (HEADS, HIDDEN), Linear("self_attention.dense.weight")),
    bias("attention.output_bias", HIDDEN, AsIs("self_attention.dense.bias")),
    *layer_norm("feed_forward.ln_2", "post_attention_layernorm"),
    matrix("feed_forward.intermediate.weight", (HIDDEN, INNER), Linear("mlp.dense_h_to_4h.weight")),
    bias("feed_forward.intermediate_bias", INNER, AsIs("mlp.dense_h_to_4h.bias")),
    matrix("feed_forward.output.weight", (INNER, HIDDEN), Linear("mlp.dense_4h_to_h.weight")),
    bias("feed_forward.output_bias", HIDDEN, AsIs("mlp.dense_4h_to_h.bias")),
)
CONSTANTS = (
    Constant("attention.alibi", (Dim("heads", Axis.TP), Dim(None), SEQUENCE), alibi),
    Constant("attention.causal_mask", (SEQUENCE, SEQUENCE), causal_mask),
)


def _mapped_file(variable: str) -> str:
    return variable.replace(BODY, "", 1) + ".npy"


LAYOUTS = (
    Layout(
        "bloom-lm",
        Task.GENERATION,
        BODY,
        "head.",
        two_dimensional=True,
        truncates_logits=False,
        exact_vocab=TOKENS,
        mapped_file=_mapped_file,
        mapped_by=("run_inference.py",),
    ),
    Layout("bloom-model", Task.BARE, two_dimensional=True),
)

TABLE = Table(
    body=(*EMBEDDING, Stack("decoder.{n}.", "h.{n}.", LAYER, CONSTANTS)),
    final_norm=layer_norm("ln_f", "ln_f"),
    layouts=LAYOUTS,
    session_sizes={"sequence_length": SEQUENCE_LENGTH},
)


class BloomConventions(HfConventions):
    prefix = "transformer."
    tie = HeadTie.IN_GRAPH


SETTINGS = {
    **model_settings(BloomConfig.SIZE_KEYS, layers=70, hidden=14336, heads=112, vocab=250880),
    **TWO_DEGREES,
    "sequence_length": YamlSetting("model.sequence_length", SEQUENCE_LENGTH),
}

SCHEMAS = (YamlSchema(SETTINGS, two_dimensional=True),)


def _load_graph() -> type:
    from gptmap.architectures.bloom.graph import BloomGraph

    return BloomGraph


APPLICATION = Application("bloom", "BLOOM", TABLE, SCHEMAS, _load_graph)
MODEL_TYPE = ModelType(
    "bloom",
    "BLOOM",
    APPLICATION,
    BloomConfig,
    BloomConventions(),
    HfClasses("BloomForCausalLM", "BloomModel", since="4.25"),
)
