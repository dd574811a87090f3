"""GPT-NeoX's tensors as transformers saves them."""

from importlib.util import find_spec
from typing import ClassVar

from gptmap.model.conventions import Conventions

NEWER_HEAD = "lm_head.weight"


class GPTNeoXConventions(Conventions):
    prefix = "gpt_neox."
    head = "embed_out.weight"
    buffers = (
        "layers.{n}.attention.bias",
        "layers.{n}.attention.masked_bias",
        "layers.{n}.attention.rotary_emb.inv_freq",
    )
    aliases: ClassVar = {NEWER_HEAD: head}

    def live_head(self) -> str:
        """transformers 5 renamed the head in its models, and kept the old name in its files."""
        if find_spec("transformers") is None:
            return self.head
        import transformers

        tied_keys = getattr(getattr(transformers, "GPTNeoXForCausalLM", None), "_tied_weights_keys", None)
        return NEWER_HEAD if NEWER_HEAD in (tied_keys or ()) else self.head
