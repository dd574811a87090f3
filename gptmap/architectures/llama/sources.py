"""Llama's tensors as transformers saves them."""

from gptmap.model.conventions import Conventions


class LlamaConventions(Conventions):
    prefix = "model."
    buffers = ("layers.{n}.self_attn.rotary_emb.inv_freq",)
