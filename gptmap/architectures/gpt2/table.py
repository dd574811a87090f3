"""GPT-2's weights and layouts. Hugging Face stores its layers' matrices (in, out) already."""

import re
from dataclasses import replace

from gptmap.architectures.gpt2.stock_graph import Stock2DGraph
from gptmap.model.dims import HEADS, HIDDEN, INNER, QKV, Axis, Dim
from gptmap.model.forms import ABSENT, AsIs, Linear
from gptmap.model.layout import Layout, Task
from gptmap.model.rows import Param, Role, Stack, bias, layer_norm, matrix, word_embedding
from gptmap.model.table import Table

POSITIONS = Dim("positions", Axis.TP, align=16)
CLASSES = Dim("classes")

EMBEDDINGS = (
    word_embedding("wte.weight", offsets="embeddings.word.offset"),
    Param(
        "embeddings.positional.weight",
        (POSITIONS, HIDDEN),
        AsIs("wpe.weight"),
        Role.LOOKUP,
        offsets="embeddings.positional.offset",
    ),
)
LAYER = (
    *layer_norm("attention.ln_1", "ln_1"),
    matrix("attention.heads.qkv.weight", (HIDDEN, QKV), AsIs("attn.c_attn.weight")),
    bias("attention.heads.qkv.bias", QKV, AsIs("attn.c_attn.bias")),
    matrix("attention.output.weight", (HEADS, HIDDEN), AsIs("attn.c_proj.weight")),
    bias("attention.bias", HIDDEN, AsIs("attn.c_proj.bias")),
    *layer_norm("feed_forward.ln_2", "ln_2"),
    matrix("feed_forward.intermediate.weight", (HIDDEN, INNER), AsIs("mlp.c_fc.weight")),
    bias("feed_forward.intermediate.bias", INNER, AsIs("mlp.c_fc.bias")),
    matrix("feed_forward.output.weight", (INNER, HIDDEN), AsIs("mlp.c_proj.weight")),
    bias("feed_forward.bias", HIDDEN, AsIs("mlp.c_proj.bias")),
)
SCORE = (
    Param("score.weight", (HIDDEN, CLASSES), Linear("score.weight"), Role.SCORE),
    Param("score.bias", (CLASSES,), ABSENT, Role.SCORE_BIAS),
)

SCOPED_NAME = re.compile(r"(optim\.)?(embeddings\.|decoder\.[0-9]+\.|head\.)(.+)")


def _mapped_file(variable: str) -> str:
    """The application names a file by the variable's id, which has `fwd.` or `optim.` after the layer."""
    return SCOPED_NAME.sub(lambda match: f"{match[2]}{match[1] or 'fwd.'}{match[3]}.npy", variable)


LM, BODY, LOSS_OFFSETS = "GPT2LMHeadModel", "transformer.", "head.loss.fwd.word_offset"
GENERATION = Layout("gpt2-generation", Task.GENERATION, LM, BODY, "lm_head.")
PRETRAINING = Layout(
    "gpt2-pretraining", Task.PRETRAINING, LM, BODY, "head.lm_head.", loss_offsets=LOSS_OFFSETS, cuts_logits=False
)
TWO_DIMENSIONAL = replace(
    PRETRAINING,
    name="gpt2-pretraining-2d",
    body_prefix="",
    head_prefix="head.head.",
    renamed={
        "attention.heads.qkv.bias": "attention.heads.qkv_bias",
        "attention.bias": "attention.output_bias",
        "feed_forward.intermediate.bias": "feed_forward.intermediate_bias",
        "feed_forward.bias": "feed_forward.output_bias",
    },
    two_dimensional=True,
    mapped_file=_mapped_file,
    stock_graph=Stock2DGraph(),
)
LAYOUTS = (
    GENERATION,
    Layout("gpt2-model", Task.BARE, "GPT2Model"),
    PRETRAINING,
    Layout("gpt2-classification", Task.CLASSIFICATION, "GPT2ForSequenceClassification", BODY, "head.head.", SCORE),
    TWO_DIMENSIONAL,
    # Two more spellings, of the 175B application's layer tests and of its one-dimensional model.
    replace(TWO_DIMENSIONAL, body_prefix=BODY, head_prefix="head.", loss_offsets="", mapped_file=None),
    replace(GENERATION, has_offsets=False),
)

TABLE = Table((*EMBEDDINGS, Stack("decoder.{n}.", "h.{n}.", LAYER)), layer_norm("ln_f", "ln_f"), LAYOUTS)
