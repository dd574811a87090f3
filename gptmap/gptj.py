"""Functions that convert weights for Graphcore's GPT-J application, in place of its hf_mapping.py."""

from gptmap.api.drop_in import load_to_hf, map_pretrained

__all__ = ["hf_mapping_TP", "hf_mapping_lm_tp", "load_lm_to_hf", "load_to_hf"]

hf_mapping_lm_tp = hf_mapping_TP = map_pretrained
load_lm_to_hf = load_to_hf
