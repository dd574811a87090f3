"""GPT-J's weights and layouts, and the settings of its application."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, Collection

from gptmap.architectures.gptj.config import GPTJConfig
from gptmap.model.application import (
    ONE_DEGREE,
    TRAINING_SETTINGS,
    Application,
    TrainingScript,
    YamlSchema,
    YamlSetting,
    model_settings,
    recipe,
)
from gptmap.model.config import HeadTie, HfClasses, HfConventions, ModelConfig, ModelType
from gptmap.model.dims import HEADS, HIDDEN, INNER, LOGITS, QKV
from gptmap.model.mismatches import ROTARY_BASE
from gptmap.model.table import (
    AsIs,
    Linear,
    Param,
    Role,
    Separate,
    Stack,
    Table,
    Task,
    bias,
    head,
    language_model_layouts,
    layer_norm,
    matrix,
    word_embedding,
)

LAYER = (
    *layer_norm("ln_1", "ln_1"),
    matrix("attention.heads.qkv.weight", (HIDDEN, QKV), Separate("attn.{q,k,v}_proj.weight", registered="k,v,q")),
    matrix("attention.output.weight", (HEADS, HIDDEN), Linear("attn.out_proj.weight")),
    matrix("feed_forward.intermediate.weight", (HIDDEN, INNER), Linear("mlp.fc_in.weight")),
    bias("feed_forward.intermediate.bias", INNER, AsIs("mlp.fc_in.bias")),
    matrix("feed_forward.output.weight", (INNER, HIDDEN), Linear("mlp.fc_out.weight")),
    bias("feed_forward.bias", HIDDEN, AsIs("mlp.fc_out.bias")),
)
HEAD = (
    head("lm_head.weight"),
    Param("head.bias", (LOGITS,), AsIs("lm_head.bias"), Role.HEAD_BIAS, fill=-1e4),  # so that padding is never chosen
)
LM, BARE = language_model_layouts("gptj", HEAD)

TABLE = Table(
    body=(word_embedding("wte.weight"), Stack("decoder.{n}.", "h.{n}.", LAYER)),
    final_norm=layer_norm("ln_f", "ln_f"),
    layouts=(replace(LM, exact_vocab=LOGITS, loaded_by=("run_validation.py",)), BARE),
)


class GPTJConventions(HfConventions):
    prefix = "transformer."
    tie = HeadTie.NEVER
    buffers: ClassVar[tuple[str, ...]] = ("h.{n}.attn.bias", "h.{n}.attn.masked_bias")
    aliases: ClassVar = {"lm_head.decoder.weight": "lm_head.weight"}

    def head_is_embedding(self, config: ModelConfig, names: Collection[str]) -> bool:
        """Whether a file that lacks the head's weight should use the embedding for it.

        It should if the file has the head's bias, because that is how a tied GPT-J is saved. The config alone cannot
        tell, since transformers 4 does not save `tie_word_embeddings` when it is true.
        """
        return "lm_head.bias" in names and config.tie_word_embeddings is not False


SETTINGS = {
    **model_settings(GPTJConfig.SIZE_KEYS, layers=28, hidden=4096, heads=16, vocab=50400),
    **ONE_DEGREE,
    **TRAINING_SETTINGS,
    # A null makes the graph rotate every feature.
    "rotary_dim": YamlSetting("model.attention.rotary_dim", 64, "rotary_dim", null_is_a_value=True),
    "rotary_base": YamlSetting(
        "model.attention.rotary_positional_embeddings_base", ROTARY_BASE, "rotary_base", kind=float
    ),
    "quantize_group": YamlSetting("execution.group_quantise_weights", 0, kind=object),
    "quantize_dim": YamlSetting("execution.group_quantise_dim", -1, kind=object),
}


def _complete_config(fields: dict[str, object]) -> None:
    del fields["rotary_base"]  # transformers has no key for it


# The script's gradient norm includes its accumulation counter, which only the loss scaling makes negligible.
FINE_TUNING = recipe(rate=5e-6, weight_decay=0.0, loss_scaling=4096, warmup_proportion=0.005995)
SCHEMAS = (YamlSchema(SETTINGS, complete_config=_complete_config, recipes={Task.GENERATION: FINE_TUNING}),)


def _load_graph() -> type:
    from gptmap.architectures.gptj.graph import GPTJGraph

    return GPTJGraph


APPLICATION = Application(
    "gptj", "GPT-J", TABLE, SCHEMAS, _load_graph, TrainingScript(kept_checkpoints=4), is_rotary=True
)
MODEL_TYPE = ModelType(
    "gptj", "GPT-J", APPLICATION, GPTJConfig, GPTJConventions(), HfClasses("GPTJForCausalLM", "GPTJModel")
)
