"""GPT-SW3, which is a GPT-2 with another tokenizer class."""

from dataclasses import replace

from gptmap.architectures.gpt2 import mapping

MODEL_TYPE = replace(mapping.MODEL_TYPE, name="gpt-sw3", title="GPT-SW3", variant_of="gpt2")
