"""GPT-2's table."""

from dataclasses import replace

from gptmap.model.table import CLASSES, HEADS, HIDDEN, INNER, POSITIONS, QKV, TOKENS, Architecture, Layout, Param, Task

EMBEDDINGS = (
    Param("embeddings.word.weight", "wte.weight", (TOKENS, HIDDEN), offsets="embeddings.word.offset"),
    Param("embeddings.positional.weight", "wpe.weight", (POSITIONS, HIDDEN), offsets="embeddings.positional.offset"),
)
BLOCK = (
    Param("attention.ln_1.weight", "ln_1.weight", (HIDDEN,)),
    Param("attention.ln_1.bias", "ln_1.bias", (HIDDEN,)),
    Param("attention.heads.qkv.weight", "attn.c_attn.weight", (HIDDEN, QKV)),
    Param("attention.heads.qkv.bias", "attn.c_attn.bias", (QKV,)),
    Param("attention.output.weight", "attn.c_proj.weight", (HEADS, HIDDEN)),
    Param("attention.bias", "attn.c_proj.bias", (HIDDEN,)),
    Param("feed_forward.ln_2.weight", "ln_2.weight", (HIDDEN,)),
    Param("feed_forward.ln_2.bias", "ln_2.bias", (HIDDEN,)),
    Param("feed_forward.intermediate.weight", "mlp.c_fc.weight", (HIDDEN, INNER)),
    Param("feed_forward.intermediate.bias", "mlp.c_fc.bias", (INNER,)),
    Param("feed_forward.output.weight", "mlp.c_proj.weight", (INNER, HIDDEN)),
    Param("feed_forward.bias", "mlp.c_proj.bias", (HIDDEN,)),
)
SCORE = (
    Param("score.weight", "score.weight", (HIDDEN, CLASSES), transposed=True),
    Param("score.bias", (), (CLASSES,)),
)

LM, BODY, LOSS_OFFSETS = "GPT2LMHeadModel", "transformer.", "head.loss.fwd.word_offset"
TWO_DIMENSIONAL = Layout(
    "gpt2-pretraining-2d",
    Task.PRETRAINING,
    LM,
    head_prefix="head.head.",
    renamed={
        "attention.heads.qkv.bias": "attention.heads.qkv_bias",
        "attention.bias": "attention.output_bias",
        "feed_forward.intermediate.bias": "feed_forward.intermediate_bias",
        "feed_forward.bias": "feed_forward.output_bias",
    },
    loss_offsets=LOSS_OFFSETS,
    two_dimensional=True,
)
LAYOUTS = (
    Layout("gpt2-generation", Task.GENERATION, LM, BODY, "lm_head."),
    Layout("gpt2-model", Task.BARE, "GPT2Model"),
    Layout("gpt2-pretraining", Task.PRETRAINING, LM, BODY, "head.lm_head.", loss_offsets=LOSS_OFFSETS),
    Layout("gpt2-classification", Task.CLASSIFICATION, "GPT2ForSequenceClassification", BODY, "head.head.", SCORE),
    TWO_DIMENSIONAL,
    replace(TWO_DIMENSIONAL, body_prefix=BODY, head_prefix="head.", loss_offsets=""),  # Graphcore's layer tests
)

DEFAULTS = {
    **{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12},
    **{"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "reorder_and_upcast_attn": False},
    **{"summary_type": "cls_index", "summary_first_dropout": 0.1},
    **{"summary_use_proj": True, "summary_proj_to_labels": True},
}

GPT2 = Architecture("gpt2", "GPT-2", EMBEDDINGS, BLOCK, LAYOUTS, DEFAULTS, tied_head=True)
