"""GPT-2's tensors as transformers and nanoGPT save them."""

from __future__ import annotations

import re
from typing import ClassVar, Collection, Mapping

from gptmap.formats.stored import Stored
from gptmap.model.config import ModelConfig
from gptmap.model.conventions import Conventions, HeadTie

LAYER_MATRIX = re.compile(r"h\.[0-9]+\.(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.weight")
NANOGPT_KEYS = {"block_size": "n_positions", **{key: key for key in ("n_layer", "n_head", "n_embd", "vocab_size")}}


class GPT2Conventions(Conventions):
    prefix = "transformer."
    tie = HeadTie.IN_GRAPH
    buffers = ("h.{n}.attn.bias", "h.{n}.attn.masked_bias")
    aliases: ClassVar = {"lm_head.decoder.weight": "lm_head.weight"}

    def embedded_config(self, saved: Mapping[object, object]) -> Mapping[str, object] | None:
        arguments = _nanogpt_arguments(saved)
        if not all(key in arguments for key in NANOGPT_KEYS):  # other scripts have model_args too
            return None
        sizes = {key: arguments[given] for given, key in NANOGPT_KEYS.items()}
        return {**sizes, "model_type": "gpt2", "activation_function": "gelu"}

    def omitted(self, saved: Mapping[object, object], config: ModelConfig) -> Collection[str]:
        if _nanogpt_arguments(saved).get("bias") is not False:
            return ()
        names = config.architecture.table.hf_shapes(config.default_layout, config.sizes)
        return [name for name in names if name.endswith(".bias")]

    def flipped(self, tensors: Mapping[str, Stored], config: ModelConfig) -> Collection[str]:
        """nanoGPT's matrices are nn.Linear's. The square ones cannot show that, and follow the others."""
        hidden, inner = config.sizes["hidden"], config.sizes["inner"]
        linear_shapes = {
            "attn.c_attn": (3 * hidden, hidden),
            "mlp.c_fc": (inner, hidden),
            "mlp.c_proj": (hidden, inner),
        }
        matrices, votes = [], []
        for name, tensor in tensors.items():
            match = LAYER_MATRIX.fullmatch(name)
            if match and len(tensor.shape) == 2:
                matrices.append(name)
                outputs, inputs = linear_shapes.get(match[1], (hidden, hidden))
                if outputs != inputs:
                    votes.append(tensor.shape == (outputs, inputs))
        return matrices if votes and all(votes) else ()


def _nanogpt_arguments(saved: Mapping[object, object]) -> Mapping[object, object]:
    arguments = saved.get("model_args")
    return arguments if isinstance(arguments, Mapping) else {}
