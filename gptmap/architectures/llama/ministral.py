"""Ministral: the type under which transformers saves a Mistral that has `layer_types`."""

from dataclasses import replace

from gptmap.architectures.llama import mistral
from gptmap.model.config import HfClasses

CLASSES = HfClasses("MinistralForCausalLM", "MinistralModel", since="4.57")
MODEL_TYPE = replace(mistral.MODEL_TYPE, name="ministral", title="Ministral", classes=CLASSES, variant_of="mistral")
