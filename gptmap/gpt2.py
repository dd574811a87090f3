"""Functions that convert weights for Graphcore's GPT-2 and GPT-3 applications, in place of their hf_mapping.py."""

from gptmap.api.drop_in import load_to_hf, map_hf_model, map_pretrained

__all__ = [
    "hf_mapping_lm_TP",
    "hf_mapping_lm_gen_inference_TP",
    "hf_mapping_lm_to_class_inference_TP",
    "hf_mapping_lm_tp",
    "hf_mapping_lm_tp2d",
    "load_lm_to_hf",
    "load_to_hf",
]

hf_mapping_lm_TP = hf_mapping_lm_gen_inference_TP = hf_mapping_lm_to_class_inference_TP = map_hf_model
hf_mapping_lm_tp = hf_mapping_lm_tp2d = map_pretrained
load_lm_to_hf = load_to_hf
