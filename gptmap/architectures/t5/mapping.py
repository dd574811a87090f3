"""T5's weights and layouts, and the settings of its application.

Its encoder and its decoder share one graph, and so have the same variables.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar, Collection, Mapping, cast

from gptmap.architectures.t5.config import T5Config
from gptmap.model.application import (
    ONE_DEGREE,
    TRAINING_SETTINGS,
    Application,
    MatchRule,
    TrainingScript,
    YamlSchema,
    YamlSetting,
    model_settings,
    recipe,
)
from gptmap.model.config import HfClasses, HfConventions, ModelConfig, ModelType
from gptmap.model.dims import HIDDEN, INNER, LOGITS, Axis, Dim
from gptmap.model.edits import Edits
from gptmap.model.table import (
    ABSENT,
    AsIs,
    Linear,
    Param,
    Role,
    Separate,
    Stack,
    Table,
    Task,
    head,
    language_model_layouts,
    matrix,
    rms_norm,
    word_embedding,
)
from gptmap.model.unsharded import Model
from gptmap.tensors.computed import scaled
from gptmap.tensors.matrix import concat

HEADS = Dim("attention features", Axis.TP, units="heads")
QKV = replace(HEADS, blocks=("Q", "K", "V"))
KV = replace(HEADS, blocks=("K", "V"))
GATED = replace(INNER, blocks=("gate", "input"))
POSITION_BIAS = (Dim("position buckets"), Dim("heads", Axis.TP))


def _self_attention(embeddings: str) -> tuple[Param, ...]:
    position_bias = AsIs("layer.0.SelfAttention.relative_attention_bias.weight")
    return (
        matrix("attention.heads.qkv.weight", (HIDDEN, QKV), Separate("layer.0.SelfAttention.{q,k,v}.weight")),
        matrix("attention.output.weight", (HEADS, HIDDEN), Linear("layer.0.SelfAttention.o.weight")),
        Param(f"{embeddings}.rel_pos_weight", POSITION_BIAS, position_bias, Role.LOOKUP, first_layer_only=True),
        rms_norm("ln_1", "layer.0.layer_norm"),
    )


def _feed_forward(hf: str) -> tuple[Param, ...]:
    return (
        matrix("feed_forward.intermediate.weight", (HIDDEN, GATED), Separate(hf + ".DenseReluDense.wi_{0,1}.weight")),
        matrix("feed_forward.output.weight", (INNER, HIDDEN), Linear(hf + ".DenseReluDense.wo.weight")),
        rms_norm("ln_3", hf + ".layer_norm"),
    )


CROSS_ATTENTION = (
    matrix("cross_attention.heads.q.weight", (HIDDEN, HEADS), Linear("layer.1.EncDecAttention.q.weight")),
    matrix("cross_attention.heads.kv.weight", (HIDDEN, KV), Separate("layer.1.EncDecAttention.{k,v}.weight")),
    matrix("cross_attention.output.weight", (HEADS, HIDDEN), Linear("layer.1.EncDecAttention.o.weight")),
    rms_norm("ln_2", "layer.1.layer_norm"),
)
UNUSED_CROSS_ATTENTION = tuple(replace(param, form=ABSENT, role=Role.UNUSED) for param in CROSS_ATTENTION)

ENCODER = (*_self_attention("embeddings"), *UNUSED_CROSS_ATTENTION, *_feed_forward("layer.1"))
DECODER = (*_self_attention("decoder_embeddings"), *CROSS_ATTENTION, *_feed_forward("layer.2"))
LM, BARE = language_model_layouts("t5", (head("lm_head.weight"),))

TABLE = Table(
    body=(
        word_embedding("shared.weight"),
        Stack("encoder.{n}.", "encoder.block.{n}.", ENCODER),
        rms_norm("encoder_head.ln_f", "encoder.final_layer_norm"),
        Stack("decoder.{n}.", "decoder.block.{n}.", DECODER),
    ),
    final_norm=(rms_norm("ln_f", "decoder.final_layer_norm"),),
    layouts=(replace(LM, truncates_logits=False, exact_vocab=LOGITS, loaded_by=("run_validation.py",)), BARE),
)


class T5Conventions(HfConventions):
    buffers = ("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
    copies: ClassVar = dict.fromkeys(("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"), "shared.weight")

    def head_is_embedding(self, config: ModelConfig, names: Collection[str]) -> bool:
        return config.is_tied or (isinstance(config, T5Config) and config.may_omit_head)

    def embedding_is_head(self, config: ModelConfig) -> bool:
        """Return False, because a T5 file that has no embedding must not use its head as one.

        The config cannot be trusted here, since transformers 5 saves every T5 as tied.
        """
        return False


SETTINGS = {
    **model_settings(T5Config.SIZE_KEYS, layers=24, hidden=4096, heads=64, vocab=32128),
    **ONE_DEGREE,
    **TRAINING_SETTINGS,
    "inner": YamlSetting("model.d_ff", 10240, "d_ff"),
    "eps": YamlSetting("model.eps", 1e-5, "layer_norm_epsilon", MatchRule.ADVISED, kind=float),
    "head_size": YamlSetting("model.attention.d_kv", 64, "d_kv"),
    "buckets": YamlSetting("model.attention.relative_attention_num_buckets", 32, "relative_attention_num_buckets"),
    "distance": YamlSetting("model.attention.relative_attention_max_distance", 128, "relative_attention_max_distance"),
}


def _complete_config(fields: dict[str, object]) -> None:
    fields.update(feed_forward_proj="gated-gelu", tie_word_embeddings=False)


FINE_TUNING = recipe(rate=5e-6, weight_decay=0.0, loss_scaling=1, warmup_steps=10)
SCHEMAS = (YamlSchema(SETTINGS, complete_config=_complete_config, recipes={Task.GENERATION: FINE_TUNING}),)


def _rescale(model: Model, excess: Mapping[str, float]) -> Model:
    """Shrink T5's residual stream and feed-forward activations to fit float16, without changing the outputs.

    Every layer normalises its input, so the stream's scale has no effect. The factors are powers of two, so no weight
    is rounded.
    """

    def factor_for(*places: str) -> float:
        largest = max([1.0, *(value for place, value in excess.items() if place.startswith(places))])
        return 2.0 ** -math.ceil(math.log2(largest))

    stream = factor_for("residual", "attention.output", "cross_attention.output", "feed_forward.output")
    gated = factor_for("gated product", "feed_forward.intermediate")
    changed = {}
    for weight in model.table:
        matrix = model.weights[weight.key]
        name = weight.param.ipu
        if name == "feed_forward.intermediate.weight":
            half = matrix.shape[1] // 2
            changed[weight.key] = concat([matrix[:, :half], scaled(weight.key, matrix[:, half:], gated)], axis=1)
        elif name == "feed_forward.output.weight":
            changed[weight.key] = scaled(weight.key, matrix, stream / gated)
        elif name.endswith("attention.output.weight") or weight.role is Role.WORD_EMBEDDING:
            changed[weight.key] = scaled(weight.key, matrix, stream)
    epsilon = cast(T5Config, model.config).layer_norm_epsilon * stream**2
    return replace(model.with_weights(changed), config=model.config.updated(layer_norm_epsilon=epsilon))


def _load_graph() -> type:
    from gptmap.architectures.t5.graph import T5Graph

    return T5Graph


EDITS = Edits[Model](rescale=_rescale)
APPLICATION = Application("t5", "T5", TABLE, SCHEMAS, _load_graph, TrainingScript(), edits=EDITS)
MODEL_TYPE = ModelType(
    "t5", "T5", APPLICATION, T5Config, T5Conventions(), HfClasses("T5ForConditionalGeneration", "T5Model", since="4.25")
)
