"""Llama's weights and layouts."""

from gptmap.model.dims import HIDDEN, INNER, Axis, Dim
from gptmap.model.forms import Linear, Separate
from gptmap.model.layout import language_model_layouts
from gptmap.model.rows import Stack, head, matrix, rms_norm, word_embedding
from gptmap.model.table import Table

HEADS = Dim("hidden", Axis.ATTENTION, units="heads")
KV = Dim("key-value features", Axis.ATTENTION, blocks=("K", "V"), units="key-value heads")

LAYER = (
    matrix("attention.heads.q.weight", (HIDDEN, HEADS), Linear("self_attn.q_proj.weight")),
    matrix("attention.heads.kv.weight", (HIDDEN, KV), Separate("self_attn.{k,v}_proj.weight")),
    matrix("attention.output.weight", (HEADS, HIDDEN), Linear("self_attn.o_proj.weight")),
    matrix("feed_forward.gate_proj.weight", (HIDDEN, INNER), Linear("mlp.gate_proj.weight")),
    matrix("feed_forward.up_proj.weight", (HIDDEN, INNER), Linear("mlp.up_proj.weight")),
    matrix("feed_forward.down_proj.weight", (INNER, HIDDEN), Linear("mlp.down_proj.weight")),
    rms_norm("ln_1", "input_layernorm"),
    rms_norm("ln_2", "post_attention_layernorm"),
)

TABLE = Table(
    body=(word_embedding("embed_tokens.weight"), Stack("decoder.{n}.", "layers.{n}.", LAYER)),
    final_norm=(rms_norm("ln_f", "norm"),),
    layouts=language_model_layouts("llama", "LlamaForCausalLM", "LlamaModel", (head("lm_head.weight"),)),
)
