"""GPT-NeoX's weights and layouts."""

from gptmap.model.dims import HIDDEN, INNER, Axis, Dim
from gptmap.model.forms import AsIs, Interleaved, InterleavedLinear, Linear
from gptmap.model.layout import language_model_layouts
from gptmap.model.rows import Stack, bias, head, layer_norm, matrix, word_embedding
from gptmap.model.table import Table

HEADS = Dim("hidden", Axis.ATTENTION, units="heads")
QKV = Dim("hidden", Axis.ATTENTION, blocks=("Q", "K", "V"), units="heads")

LAYER = (
    *layer_norm("ln_1", "input_layernorm"),
    *layer_norm("ln_2", "post_attention_layernorm"),
    matrix("attention.heads.qkv.weight", (HIDDEN, QKV), InterleavedLinear("attention.query_key_value.weight")),
    bias("attention.heads.qkv.bias", QKV, Interleaved("attention.query_key_value.bias")),
    matrix("attention.output.weight", (HEADS, HIDDEN), Linear("attention.dense.weight")),
    bias("attention.output_bias", HIDDEN, AsIs("attention.dense.bias")),
    matrix("feed_forward.intermediate.weight", (HIDDEN, INNER), Linear("mlp.dense_h_to_4h.weight")),
    bias("feed_forward.intermediate.bias", INNER, AsIs("mlp.dense_h_to_4h.bias")),
    matrix("feed_forward.output.weight", (INNER, HIDDEN), Linear("mlp.dense_4h_to_h.weight")),
    bias("feed_forward.bias", HIDDEN, AsIs("mlp.dense_4h_to_h.bias")),
)

TABLE = Table(
    body=(word_embedding("embed_in.weight"), Stack("decoder.{n}.", "layers.{n}.", LAYER)),
    final_norm=layer_norm("ln_f", "final_layer_norm"),
    layouts=language_model_layouts("gptneox", "GPTNeoXForCausalLM", "GPTNeoXModel", (head("embed_out.weight"),)),
)
