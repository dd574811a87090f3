"""Qwen2 and Qwen2.5: a Mistral with biases on Q, K and V."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gptmap.architectures.llama.config import ADAPT
from gptmap.architectures.llama.mapping import APPLICATION, HEADS, KV, LlamaConventions
from gptmap.architectures.llama.mistral import MistralConfig
from gptmap.model.config import HfClasses, ModelType
from gptmap.model.mismatches import ConfigMismatch, Severity
from gptmap.model.table import AsIs, Form, Layout, bias


@dataclass(frozen=True)
class Qwen2Config(MistralConfig):
    INERT_KEYS: ClassVar = (*MistralConfig.INERT_KEYS, "use_sliding_window")
    OTHER_DEFAULTS: ClassVar = {}
    DEFAULT_POSITIONS: ClassVar = 32768
    has_qkv_biases: ClassVar = True

    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int = 32
    use_sliding_window: bool = False

    @property
    def sliding_layers(self) -> list[int]:
        if not self.use_sliding_window:
            return []
        if "layer_types" in self.other:
            return super().sliding_layers
        first = self.other.get("max_window_layers", 28)
        return list(range(first if isinstance(first, int) else 0, self.num_hidden_layers))

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        text = f"q_proj, k_proj and v_proj have a bias; the graph has none. {ADAPT}"
        return [*super().mismatches(layout), ConfigMismatch("QKV biases", None, Severity.ADAPT, text)]


BIASES = (
    bias("attention.heads.q.bias", HEADS, AsIs("self_attn.q_proj.bias")),
    bias("attention.heads.kv.bias", KV, Form("self_attn.k_proj.bias", "self_attn.v_proj.bias")),
)
CLASSES = HfClasses("Qwen2ForCausalLM", "Qwen2Model", since="4.37")
MODEL_TYPE = ModelType("qwen2", "Qwen2", APPLICATION, Qwen2Config, LlamaConventions(), CLASSES, added_rows=BIASES)
