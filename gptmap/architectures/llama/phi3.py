"""Phi-3, which is like Mistral but has the fused tensors `qkv_proj` and `gate_up_proj`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gptmap.architectures.llama.mapping import APPLICATION, LlamaConventions
from gptmap.architectures.llama.mistral import MistralConfig
from gptmap.model.config import HfClasses, ModelType
from gptmap.model.mismatches import ConfigMismatch, normalise_rotary, refused_if
from gptmap.model.table import Layout, LinearPart

PARTIAL = "partial_rotary_factor"


@dataclass(frozen=True)
class Phi3Config(MistralConfig):
    OTHER_DEFAULTS: ClassVar = {
        "bos_token_id": 1,
        **dict.fromkeys(("eos_token_id", "pad_token_id"), 32000),
        "original_max_position_embeddings": 4096,
    }
    DEFAULT_POSITIONS: ClassVar = 4096

    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    num_key_value_heads: int = 0
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    partial_rotary_factor: float = 1.0

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        normalise_rotary(given, {"rope_theta": "rope_theta", PARTIAL: PARTIAL}, where)
        super().normalise(given, where)
        scaling = given.get("rope_scaling")
        if isinstance(scaling, dict) and scaling.get("type") in ("su", "yarn"):  # its older names
            scaling["type"] = "longrope"
        if isinstance(scaling, dict):  # transformers takes this from the top level, and release 4 refuses it here
            scaling.pop("original_max_position_embeddings", None)

    @property
    def sliding_layers(self) -> list[int]:
        return list(range(self.num_hidden_layers))  # Phi-3 has no layer_types

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        partial = f"{PARTIAL} is {self.partial_rotary_factor}; the graph rotates whole heads"
        return [*super().mismatches(layout), *refused_if(self.partial_rotary_factor != 1, PARTIAL, partial)]


QKV = "self_attn.qkv_proj.weight"
GATE_UP = "mlp.gate_up_proj.weight"
KEYS = "key-value features"
FORMS = {
    "attention.heads.q.weight": LinearPart(QKV, before=(), own=("hidden",)),
    "attention.heads.kv.weight": LinearPart(QKV, before=("hidden",), own=(KEYS, KEYS)),
    "feed_forward.gate_proj.weight": LinearPart(GATE_UP, before=(), own=("inner",)),
    "feed_forward.up_proj.weight": LinearPart(GATE_UP, before=("inner",), own=("inner",)),
}
CLASSES = HfClasses("Phi3ForCausalLM", "Phi3Model", since="4.41")
MODEL_TYPE = ModelType("phi3", "Phi-3", APPLICATION, Phi3Config, LlamaConventions(), CLASSES, FORMS)
