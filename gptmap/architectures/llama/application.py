"""The settings of Graphcore's Llama application."""

from gptmap.architectures.llama.config import LlamaConfig
from gptmap.model.application import ATTENTION_DEGREE, Application, Rule, Setting, model_settings

SETTINGS = {
    **model_settings(LlamaConfig.SIZE_KEYS, layers=32, hidden=4096, heads=32, vocab=32000),
    "tp": Setting("execution.tensor_parallel", 4),
    **ATTENTION_DEGREE,
    "inner": Setting("model.intermediate_size", 11008, "intermediate_size"),
    "kv_heads": Setting("model.attention.kv_heads", 32, "num_key_value_heads"),
    "eps": Setting("model.eps", 1e-6, "rms_norm_eps", Rule.ADVISED, kind=float),
}

APPLICATIONS = (Application(SETTINGS),)
