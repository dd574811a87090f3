"""Where `verify` expects each of T5's tensors. It is written apart from the table, so that each checks the other."""

from __future__ import annotations

from gptmap.graphs.places import Columns, Place, Rows, whole

POSITION_TABLES = {"encoder": "embeddings.rel_pos_weight", "decoder": "decoder_embeddings.rel_pos_weight"}
POSITION_SOURCE = "layer.0.SelfAttention.relative_attention_bias.weight"
ENCODER_NORM = whole("encoder_head.ln_f.weight", "encoder.final_layer_norm.weight")
FINAL_NORM = whole("ln_f.weight", "decoder.final_layer_norm.weight")


def layer(stack: str, number: int) -> list[Place]:
    """Every layer uses the position table of its stack's first."""
    scope, source = f"{stack}.{number}", f"{stack}.block.{number}.layer"
    last = f"{source}.{2 if stack == 'decoder' else 1}"
    query, key, value, output = (f"{source}.0.SelfAttention.{part}.weight" for part in "qkvo")
    gate, up, down = (f"{last}.DenseReluDense.{part}.weight" for part in ("wi_0", "wi_1", "wo"))
    return [
        Columns(POSITION_TABLES[stack], f"{stack}.block.0.{POSITION_SOURCE}"),
        whole(f"{scope}.ln_1.weight", f"{source}.0.layer_norm.weight"),
        Columns(f"{scope}.attention.heads.qkv.weight", query, key, value, transposed=True),
        Rows(f"{scope}.attention.output.weight", output, transposed=True),
        *(cross_attention(scope, f"{source}.1") if stack == "decoder" else []),
        whole(f"{scope}.ln_3.weight", f"{last}.layer_norm.weight"),
        Columns(f"{scope}.feed_forward.intermediate.weight", gate, up, transposed=True),
        Rows(f"{scope}.feed_forward.output.weight", down, transposed=True),
    ]


def cross_attention(scope: str, source: str) -> list[Place]:
    query, key, value, output = (f"{source}.EncDecAttention.{part}.weight" for part in "qkvo")
    return [
        whole(f"{scope}.ln_2.weight", f"{source}.layer_norm.weight"),
        Columns(f"{scope}.cross_attention.heads.q.weight", query, transposed=True),
        Columns(f"{scope}.cross_attention.heads.kv.weight", key, value, transposed=True),
        Rows(f"{scope}.cross_attention.output.weight", output, transposed=True),
    ]


def unused(number: int) -> list[str]:
    """The encoder's cross-attention, whose result the graph multiplies by zero."""
    return [place.variable for place in cross_attention(f"encoder.{number}", source="")]
