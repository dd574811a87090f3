"""T5's weights and layouts. Its encoder and its decoder share one graph, and so have the same variables."""

from __future__ import annotations

from dataclasses import replace

from gptmap.model.dims import HIDDEN, INNER, LOGITS, Axis, Dim
from gptmap.model.forms import ABSENT, AsIs, Linear, Separate
from gptmap.model.layout import language_model_layouts
from gptmap.model.rows import Param, Role, Stack, head, matrix, rms_norm, word_embedding
from gptmap.model.table import Table

HEADS = Dim("attention features", Axis.TP, units="heads")
QKV = replace(HEADS, blocks=("Q", "K", "V"))
KV = replace(HEADS, blocks=("K", "V"))
GATED = replace(INNER, blocks=("gate", "input"))
POSITION_BIAS = (Dim("position buckets"), Dim("heads", Axis.TP))


def _self_attention(embeddings: str) -> tuple[Param, ...]:
    position_bias = AsIs("layer.0.SelfAttention.relative_attention_bias.weight")
    return (
        matrix("attention.heads.qkv.weight", (HIDDEN, QKV), Separate("layer.0.SelfAttention.{q,k,v}.weight")),
        matrix("attention.output.weight", (HEADS, HIDDEN), Linear("layer.0.SelfAttention.o.weight")),
        Param(f"{embeddings}.rel_pos_weight", POSITION_BIAS, position_bias, Role.LOOKUP, first_layer_only=True),
        rms_norm("ln_1", "layer.0.layer_norm"),
    )


def _feed_forward(hf: str) -> tuple[Param, ...]:
    return (
        matrix("feed_forward.intermediate.weight", (HIDDEN, GATED), Separate(hf + ".DenseReluDense.wi_{0,1}.weight")),
        matrix("feed_forward.output.weight", (INNER, HIDDEN), Linear(hf + ".DenseReluDense.wo.weight")),
        rms_norm("ln_3", hf + ".layer_norm"),
    )


CROSS_ATTENTION = (
    matrix("cross_attention.heads.q.weight", (HIDDEN, HEADS), Linear("layer.1.EncDecAttention.q.weight")),
    matrix("cross_attention.heads.kv.weight", (HIDDEN, KV), Separate("layer.1.EncDecAttention.{k,v}.weight")),
    matrix("cross_attention.output.weight", (HEADS, HIDDEN), Linear("layer.1.EncDecAttention.o.weight")),
    rms_norm("ln_2", "layer.1.layer_norm"),
)
UNUSED_CROSS_ATTENTION = tuple(replace(param, form=ABSENT, role=Role.UNUSED) for param in CROSS_ATTENTION)

ENCODER = (*_self_attention("embeddings"), *UNUSED_CROSS_ATTENTION, *_feed_forward("layer.1"))
DECODER = (*_self_attention("decoder_embeddings"), *CROSS_ATTENTION, *_feed_forward("layer.2"))
LM, BARE = language_model_layouts("t5", "T5ForConditionalGeneration", "T5Model", (head("lm_head.weight"),))

TABLE = Table(
    body=(
        word_embedding("shared.weight"),
        Stack("encoder.{n}.", "encoder.block.{n}.", ENCODER),
        rms_norm("encoder_head.ln_f", "encoder.final_layer_norm"),
        Stack("decoder.{n}.", "decoder.block.{n}.", DECODER),
    ),
    final_norm=(rms_norm("ln_f", "decoder.final_layer_norm"),),
    layouts=(replace(LM, cuts_logits=False, exact_vocab=LOGITS), BARE),
)
