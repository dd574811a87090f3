"""GPT-J's weights and layouts."""

from dataclasses import replace

from gptmap.model.dims import HEADS, HIDDEN, INNER, LOGITS, QKV
from gptmap.model.forms import AsIs, Linear, Separate
from gptmap.model.layout import language_model_layouts
from gptmap.model.rows import Param, Role, Stack, bias, head, layer_norm, matrix, word_embedding
from gptmap.model.table import Table

LAYER = (
    *layer_norm("ln_1", "ln_1"),
    matrix("attention.heads.qkv.weight", (HIDDEN, QKV), Separate("attn.{q,k,v}_proj.weight", registered="k,v,q")),
    matrix("attention.output.weight", (HEADS, HIDDEN), Linear("attn.out_proj.weight")),
    matrix("feed_forward.intermediate.weight", (HIDDEN, INNER), Linear("mlp.fc_in.weight")),
    bias("feed_forward.intermediate.bias", INNER, AsIs("mlp.fc_in.bias")),
    matrix("feed_forward.output.weight", (INNER, HIDDEN), Linear("mlp.fc_out.weight")),
    bias("feed_forward.bias", HIDDEN, AsIs("mlp.fc_out.bias")),
)
HEAD = (
    head("lm_head.weight"),
    Param("head.bias", (LOGITS,), AsIs("lm_head.bias"), Role.HEAD_BIAS, fill=-1e4),  # so that padding is never chosen
)
LM, BARE = language_model_layouts("gptj", "GPTJForCausalLM", "GPTJModel", HEAD)

TABLE = Table(
    body=(word_embedding("wte.weight"), Stack("decoder.{n}.", "h.{n}.", LAYER)),
    final_norm=layer_norm("ln_f", "ln_f"),
    layouts=(replace(LM, exact_vocab=LOGITS), BARE),
)
