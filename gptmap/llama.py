"""Replaces hf_mapping.py in Graphcore's Llama application, and adapts its graph to newer models at run time."""

from gptmap.api.drop_in import load_to_hf, map_pretrained
from gptmap.launcher.llama_graph import adapt

__all__ = ["adapt", "hf_mapping_TP", "hf_mapping_lm_tp", "load_lm_to_hf", "load_to_hf"]

hf_mapping_lm_tp = hf_mapping_TP = map_pretrained
load_lm_to_hf = load_to_hf
