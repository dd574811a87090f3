"""Replaces BloomLMHeadModelTP2D.hf_mapping in Graphcore's BLOOM application, and also converts back to transformers."""

from gptmap.api.drop_in import load_to_hf, map_variables

__all__ = ["hf_mapping", "load_lm_to_hf", "load_to_hf"]

hf_mapping = map_variables
load_lm_to_hf = load_to_hf
