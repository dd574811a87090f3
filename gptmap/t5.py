"""Replaces hf_mapping.py in Graphcore's T5 application. The layout comes from the session."""

from gptmap.api.drop_in import load_to_hf, map_pretrained

__all__ = ["hf_mapping_TP", "hf_mapping_lm_tp", "load_lm_to_hf", "load_to_hf"]

hf_mapping_lm_tp = hf_mapping_TP = map_pretrained
load_lm_to_hf = load_to_hf
