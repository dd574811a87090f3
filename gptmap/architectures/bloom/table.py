"""BLOOM's weights and layouts. Its application is always two-dimensional."""

from gptmap.architectures.bloom.constants import alibi, causal_mask
from gptmap.model.dims import HEADS, HIDDEN, INNER, QKV, TOKENS, Axis, Dim
from gptmap.model.forms import AsIs, Interleaved, InterleavedLinear, Linear
from gptmap.model.layout import Layout, Task
from gptmap.model.rows import Constant, Param, Role, Stack, bias, layer_norm, matrix
from gptmap.model.table import Table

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
        "BloomForCausalLM",
        BODY,
        "head.",
        two_dimensional=True,
        cuts_logits=False,
        exact_vocab=TOKENS,
        mapped_file=_mapped_file,
    ),
    Layout("bloom-model", Task.BARE, "BloomModel", two_dimensional=True),
)

TABLE = Table(
    body=(*EMBEDDING, Stack("decoder.{n}.", "h.{n}.", LAYER, CONSTANTS)),
    final_norm=layer_norm("ln_f", "ln_f"),
    layouts=LAYOUTS,
    session_sizes={"sequence_length": SEQUENCE_LENGTH},
)
