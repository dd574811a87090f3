"""GPT-J's table."""

from gptmap.model.table import HEADS, HIDDEN, INNER, LOGITS, QKV, TOKENS, Architecture, Layout, Param, Task

PROJECTIONS = ("attn.q_proj.weight", "attn.k_proj.weight", "attn.v_proj.weight")

EMBEDDINGS = (Param("embeddings.word.weight", "wte.weight", (TOKENS, HIDDEN)),)
BLOCK = (
    Param("ln_1.weight", "ln_1.weight", (HIDDEN,)),
    Param("ln_1.bias", "ln_1.bias", (HIDDEN,)),
    Param("attention.heads.qkv.weight", PROJECTIONS, (HIDDEN, QKV), transposed=True, hf_order=(1, 2, 0)),
    Param("attention.output.weight", "attn.out_proj.weight", (HEADS, HIDDEN), transposed=True),
    Param("feed_forward.intermediate.weight", "mlp.fc_in.weight", (HIDDEN, INNER), transposed=True),
    Param("feed_forward.intermediate.bias", "mlp.fc_in.bias", (INNER,)),
    Param("feed_forward.output.weight", "mlp.fc_out.weight", (INNER, HIDDEN), transposed=True),
    Param("feed_forward.bias", "mlp.fc_out.bias", (HIDDEN,)),
)
HEAD = (
    Param("head.weight", "lm_head.weight", (HIDDEN, LOGITS), transposed=True),
    Param("head.bias", "lm_head.bias", (LOGITS,), fill=-1e4),  # so that padding is never chosen
)

LAYOUTS = (
    Layout("gptj-lm", Task.GENERATION, "GPTJForCausalLM", "transformer.", "lm_head.", HEAD, fwd=True),
    Layout("gptj-model", Task.BARE, "GPTJModel"),
)

DEFAULTS = {
    **{"vocab_size": 50400, "n_positions": 2048, "n_embd": 4096, "n_layer": 28, "n_head": 16, "rotary_dim": 64},
    **{"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}

GPTJ = Architecture("gptj", "GPT-J", EMBEDDINGS, BLOCK, LAYOUTS, DEFAULTS, quantizable=True, optimizer_in_state=True)
