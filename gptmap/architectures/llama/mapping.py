"""Llama's weights and layouts, and the settings of its application."""

from gptmap.architectures.llama.config import LlamaConfig
from gptmap.model.application import ATTENTION_DEGREE, Application, MatchRule, YamlSchema, YamlSetting, model_settings
from gptmap.model.config import HfClasses, HfConventions, ModelType
from gptmap.model.dims import HIDDEN, INNER, Axis, Dim
from gptmap.model.table import (
    Linear,
    Separate,
    Stack,
    Table,
    head,
    language_model_layouts,
    matrix,
    rms_norm,
    word_embedding,
)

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
    layouts=language_model_layouts("llama", (head("lm_head.weight"),)),
)


class LlamaConventions(HfConventions):
    prefix = "model."
    buffers = ("layers.{n}.self_attn.rotary_emb.inv_freq", "rotary_emb.inv_freq")


SETTINGS = {
    **model_settings(LlamaConfig.SIZE_KEYS, layers=32, hidden=4096, heads=32, vocab=32000),
    "tp": YamlSetting("execution.tensor_parallel", 4),
    **ATTENTION_DEGREE,
    "inner": YamlSetting("model.intermediate_size", 11008, "intermediate_size"),
    "kv_heads": YamlSetting("model.attention.kv_heads", 32, "num_key_value_heads"),
    "eps": YamlSetting("model.eps", 1e-6, "rms_norm_eps", MatchRule.ADVISED, kind=float),
    "use_cache": YamlSetting("execution.use_cache", kind=object),
}

SCHEMAS = (YamlSchema(SETTINGS),)


def _has_cache(session: object) -> bool:
    """Whether the session uses a key-value cache. Such a session takes one token of each sequence at a time."""
    words = getattr(getattr(session, "inputs", None), "words", None)
    return words is not None and len(words.shape) == 1


def _load_graph() -> type:
    from gptmap.architectures.llama.graph import LlamaGraph

    return LlamaGraph


APPLICATION = Application("llama", "Llama", TABLE, SCHEMAS, _load_graph, is_rotary=True, has_cache=_has_cache)
MODEL_TYPE = ModelType(
    "llama",
    "Llama",
    APPLICATION,
    LlamaConfig,
    LlamaConventions(),
    HfClasses("LlamaForCausalLM", "LlamaModel", since="4.28"),
)
