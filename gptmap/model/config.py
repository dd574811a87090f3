"""A Hugging Face config in one canonical form, however it was spelled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Mapping

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.limits import check_size, whole
from gptmap.model import ARCHITECTURES
from gptmap.model.geometry import Sizes
from gptmap.model.table import Architecture, Layout, Task

NEW_TOKENS = {"pad_token": "<|pad|>", "sep_token": "<|sep|>", "cls_token": "<|cls|>"}

COMMON_DEFAULTS = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "initializer_range": 0.02,
    "use_cache": True,
    "bos_token_id": 50256,
    "eos_token_id": 50256,
}
ALIASES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
SIZE_LIMITS = {
    "n_layer": limits.LAYERS,
    "n_head": limits.HEADS,
    **dict.fromkeys(("n_embd", "n_inner", "n_positions", "vocab_size", "rotary_dim"), limits.DIMENSION),
}
TANH_GELU = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
# These describe a file and not the model; keeping them would make equal models convert to different bytes.
INCIDENTAL = ("n_ctx", "dtype", "torch_dtype", "transformers_version", "num_labels", "label2id", "return_dict")
NULL_IS_A_VALUE = ("rotary_dim", "bos_token_id", "eos_token_id")


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    fields: Mapping[str, Any]
    classes: int = 0  # of the score head, if the model has one

    @property
    def heads(self) -> int:
        return int(self.fields["n_head"])

    @property
    def sizes(self) -> Sizes:
        get = self.fields.__getitem__
        inner = self.fields.get("n_inner", 4 * get("n_embd"))
        return Sizes(get("n_layer"), get("n_embd"), inner, get("vocab_size"), get("n_positions"), self.classes)

    @property
    def has_new_tokens(self) -> bool:
        return bool(self.fields.get("pad_token_id") == self.sizes.vocab - len(NEW_TOKENS))

    @property
    def default_layout(self) -> Layout:
        layouts = self.architecture.layouts
        named = (layout for layout in layouts if layout.hf_class in self.fields.get("architectures", ()))
        return next(named, layouts[0])

    def updated(self, **fields: Any) -> ModelConfig:
        return replace(self, fields={**self.fields, **fields})

    def with_new_tokens(self) -> ModelConfig:
        if self.has_new_tokens:
            return self
        return self.updated(vocab_size=self.sizes.vocab + len(NEW_TOKENS), pad_token_id=self.sizes.vocab)

    def to_json(self, layout: Layout) -> dict[str, Any]:
        """The config of this model as the layout holds it."""
        fields = {**self.fields, "architectures": [layout.hf_class], "tie_word_embeddings": self.architecture.tied_head}
        labels = fields.pop("id2label", {})
        if layout.task is Task.CLASSIFICATION:
            labels = labels if len(labels) == self.classes else {str(n): f"LABEL_{n}" for n in range(self.classes)}
            fields.update(id2label=labels, label2id={label: int(n) for n, label in labels.items()})
        return fields


def parse_config(raw: Mapping[str, Any], where: str) -> ModelConfig:
    architecture = _architecture(raw, where)
    given = {key: value for key, value in raw.items() if value is not None or key in NULL_IS_A_VALUE}
    for alias, name in ALIASES.items():
        if alias in given and given.setdefault(name, given[alias]) != given.pop(alias):
            raise GptmapError(f"{where} says both {name} = {raw[name]} and {alias} = {raw[alias]}. Remove one.")
    if "n_ctx" in given:
        given.setdefault("n_positions", given["n_ctx"])
    kept = {key: value for key, value in given.items() if key not in INCIDENTAL and not key.startswith("_")}
    fields = {**COMMON_DEFAULTS, **architecture.defaults, **kept, "model_type": architecture.model_type}
    fields.update({key: whole(fields[key]) for key in fields if key in SIZE_LIMITS or key.endswith("_token_id")})
    _check_values(fields, where)

    if fields["activation_function"] in TANH_GELU:
        fields["activation_function"] = "gelu_new"
    if fields.get("n_inner") == 4 * fields["n_embd"]:
        del fields["n_inner"]
    if not fields.get("pruned_heads"):
        fields.pop("pruned_heads", None)
    if "id2label" in fields:
        fields["id2label"] = {str(number): label for number, label in fields["id2label"].items()}
    return ModelConfig(architecture, fields)


def _architecture(raw: Mapping[str, Any], where: str) -> Architecture:
    if raw.get("quantization_config"):
        raise GptmapError(f"{where} describes quantised weights (GPTQ or bitsandbytes). Dequantise them first.")
    # The earliest GPT-2 configs have no model_type.
    model_type = raw.get("model_type") or _guess_model_type(raw)
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        supported = " and ".join(f"{entry.title} ({name})" for name, entry in ARCHITECTURES.items())
        found = f"has model_type {model_type!r}" if model_type else "names no model_type"
        raise GptmapError(f"{where} {found}.\ngptmap supports {supported}.")
    return ARCHITECTURES[model_type]


def _guess_model_type(raw: Mapping[str, Any]) -> str | None:
    if raw.get("architectures"):
        classes = str(raw["architectures"]).lower()
        return next((model_type for model_type in ARCHITECTURES if model_type in classes), None)
    return ("gptj" if "rotary_dim" in raw else "gpt2") if "n_embd" in raw else None


def _check_values(fields: Mapping[str, Any], where: str) -> None:
    for name, limit in SIZE_LIMITS.items():
        if fields.get(name) is not None:
            check_size(f"{name} in {where}", fields[name], limit)
    for name in (name for name in fields if name.endswith("_pdrop")):
        if not isinstance(fields[name], (int, float)) or not 0 <= fields[name] <= 1:
            raise GptmapError(f"{name} in {where} is {fields[name]!r}; it must be a number from 0 to 1.")
    if fields["n_embd"] % fields["n_head"]:
        raise GptmapError(f"In {where}, n_head = {fields['n_head']} does not divide n_embd = {fields['n_embd']}.")
    if not isinstance(fields.get("architectures", []), (list, tuple)):
        raise GptmapError(f"architectures in {where} must be a list of class names.")
    labels = fields.get("id2label", {})
    if not isinstance(labels, dict) or not all(
        str(number).isdecimal() and isinstance(label, (str, int, float)) for number, label in labels.items()
    ):
        raise GptmapError(f"id2label in {where} must map class numbers to labels.")
