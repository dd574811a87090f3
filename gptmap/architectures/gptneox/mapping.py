"""GPT-NeoX's weights and layouts, and the settings of its application, which is Dolly's."""

from __future__ import annotations

from importlib.util import find_spec
from typing import ClassVar, Mapping, cast

import numpy as np

from gptmap.architectures.gptneox.config import GPTNeoXConfig
from gptmap.model.application import ATTENTION_DEGREE, ONE_DEGREE, Application, YamlSchema, YamlSetting, model_settings
from gptmap.model.config import HfClasses, HfConventions, ModelType
from gptmap.model.dims import HIDDEN, INNER, Axis, Dim
from gptmap.model.edits import Edits
from gptmap.model.mismatches import ROTARY_BASE
from gptmap.model.table import (
    AsIs,
    Interleaved,
    InterleavedLinear,
    Linear,
    Stack,
    Table,
    bias,
    head,
    language_model_layouts,
    layer_norm,
    matrix,
    word_embedding,
)
from gptmap.model.unsharded import Model
from gptmap.tensors.computed import as_float64, vector_times
from gptmap.tensors.matrix import from_array

HEADS = Dim("hidden", Axis.ATTENTION, units="heads")
QKV = Dim("hidden", Axis.ATTENTION, blocks=("Q", "K", "V"), units="heads")

LAYER = (
    *layer_norm("ln_1", "input_layernorm"),
    *layer_norm("ln_2", "post_attention_layernorm"),
    matrix("attention.heads.qkv.weight", (HIDDEN, QKV), InterleavedLinear("attention.query_key_value.weight")),
    bias("attention.heads.qkv.bias", QKV, Interleaved("attention.query_key_value.bias")),
    matrix("attention.output.weight", (HEADS, HIDDEN), Linear("attention.dense.weight")),
    bias("attention.output_bias", HIDDEN, AsIs("attention.dense.bias")),
    matrix("feed_forward.intermediate.weight", (HIDDEN, INNER), Linear("mlp.dense_h_to_4h.weight")),
    bias("feed_forward.intermediate.bias", INNER, AsIs("mlp.dense_h_to_4h.bias")),
    matrix("feed_forward.output.weight", (INNER, HIDDEN), Linear("mlp.dense_4h_to_h.weight")),
    bias("feed_forward.bias", HIDDEN, AsIs("mlp.dense_4h_to_h.bias")),
)

TABLE = Table(
    body=(word_embedding("embed_in.weight"), Stack("decoder.{n}.", "layers.{n}.", LAYER)),
    final_norm=layer_norm("ln_f", "final_layer_norm"),
    layouts=language_model_layouts("gptneox", (head("embed_out.weight"),)),
)


NEWER_HEAD = "lm_head.weight"


class GPTNeoXConventions(HfConventions):
    prefix = "gpt_neox."
    head = "embed_out.weight"
    buffers = (
        "layers.{n}.attention.bias",
        "layers.{n}.attention.masked_bias",
        "layers.{n}.attention.rotary_emb.inv_freq",
        "rotary_emb.inv_freq",
    )
    aliases: ClassVar = {NEWER_HEAD: head}

    def live_head(self) -> str:
        """Return the head's attribute name in the installed transformers, which differs between releases 4 and 5."""
        if find_spec("transformers") is None:
            return self.head
        import transformers

        tied_keys = getattr(getattr(transformers, "GPTNeoXForCausalLM", None), "_tied_weights_keys", None)
        return NEWER_HEAD if NEWER_HEAD in (tied_keys or ()) else self.head


SETTINGS = {
    **model_settings(GPTNeoXConfig.SIZE_KEYS, layers=36, hidden=5120, heads=40, vocab=50280),
    **ONE_DEGREE,
    **ATTENTION_DEGREE,
    "rotary_dim": YamlSetting("model.attention.rotary_dim", 32, "rotary_dim"),
    "rotary_base": YamlSetting(
        "model.attention.rotary_positional_embeddings_base", ROTARY_BASE, "rotary_emb_base", kind=float
    ),
}


def _complete_config(fields: dict[str, object]) -> None:
    hidden = cast(int, fields["hidden_size"])
    heads = cast(int, fields["num_attention_heads"])
    rotated = cast(int, fields.pop("rotary_dim"))
    fields["rotary_pct"] = _rotated_share(rotated, head_size=max(1, hidden // heads))
    fields.update(intermediate_size=4 * hidden, hidden_act="gelu_new")
    fields.update(bos_token_id=None, eos_token_id=None)  # transformers' defaults are not Dolly's or Pythia's


def _rotated_share(rotated: int, head_size: int) -> float:
    """Return the rotary_pct from which transformers computes exactly this number of rotated features."""
    share = rotated / head_size
    return share if int(head_size * share) == rotated else (rotated + 0.5) / head_size


SCHEMAS = (YamlSchema(SETTINGS, complete_config=_complete_config),)


def _rescale(model: Model, excess: Mapping[str, float]) -> Model:
    """Shrink the attention scores by removing a large constant from the keys, without changing the outputs.

    The layer norm's bias and the key bias add the same vector to every key. In the features that are not rotated, that
    vector adds the same amount to all scores of a query, which the softmax ignores.
    """
    config = cast(GPTNeoXConfig, model.config)
    changed = {}
    hidden = config.hidden_size
    is_fixed = np.arange(hidden) % config.head_size >= config.rotary_dim
    for number in range(config.num_hidden_layers):
        scope = f"decoder.{number}."
        key = scope + "attention.heads.qkv.bias"
        biases = as_float64(model.weights[key])[0]
        keys = model.weights[scope + "attention.heads.qkv.weight"][:, hidden : 2 * hidden]
        constant = vector_times(as_float64(model.weights[scope + "ln_1.bias"])[0], keys)
        biases[hidden : 2 * hidden][is_fixed] = -constant[is_fixed]
        changed[key] = from_array(key, biases)
    return model.with_weights(changed)


def _load_graph() -> type:
    from gptmap.architectures.gptneox.graph import GPTNeoXGraph

    return GPTNeoXGraph


EDITS = Edits[Model](rescale=_rescale)
APPLICATION = Application("gptneox", "GPT-NeoX", TABLE, SCHEMAS, _load_graph, is_rotary=True, edits=EDITS)
MODEL_TYPE = ModelType(
    "gpt_neox",
    "GPT-NeoX",
    APPLICATION,
    GPTNeoXConfig,
    GPTNeoXConventions(),
    HfClasses("GPTNeoXForCausalLM", "GPTNeoXModel", since="4.25"),
)
