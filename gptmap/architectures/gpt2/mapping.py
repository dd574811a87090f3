"""GPT-2's weights and layouts, and the settings of Graphcore's GPT-2 and GPT-3 175B applications."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import ClassVar, Collection, Mapping

from gptmap.architectures.gpt2.config import NEW_TOKENS, GPT2Config
from gptmap.architectures.gpt2.edits import GPT2Classifier, widen
from gptmap.architectures.gpt2.stock_graph import Stock2DGraph
from gptmap.formats.stored import LazyArray
from gptmap.model.application import (
    ONE_DEGREE,
    TRAINING_SETTINGS,
    TWO_DEGREES,
    Application,
    MatchRule,
    PresetFacts,
    TrainingScript,
    YamlSchema,
    YamlSetting,
    model_settings,
    recipe,
)
from gptmap.model.config import HeadTie, HfClasses, HfConventions, ModelConfig, ModelType
from gptmap.model.dims import HEADS, HIDDEN, INNER, QKV, Axis, Dim
from gptmap.model.edits import Edits
from gptmap.model.table import (
    ABSENT,
    AsIs,
    Layout,
    Linear,
    Param,
    Role,
    Stack,
    Table,
    Task,
    bias,
    layer_norm,
    matrix,
    word_embedding,
)
from gptmap.model.unsharded import Model

POSITIONS = Dim("positions", Axis.TP, align=16)
CLASSES = Dim("classes")

EMBEDDINGS = (
    word_embedding("wte.weight", offsets="embeddings.word.offset"),
    Param(
        "embeddings.positional.weight",
        (POSITIONS, HIDDEN),
        AsIs("wpe.weight"),
        Role.LOOKUP,
        offsets="embeddings.positional.offset",
    ),
)
LAYER = (
    *layer_norm("attention.ln_1", "ln_1"),
    matrix("attention.heads.qkv.weight", (HIDDEN, QKV), AsIs("attn.c_attn.weight")),
    bias("attention.heads.qkv.bias", QKV, AsIs("attn.c_attn.bias")),
    matrix("attention.output.weight", (HEADS, HIDDEN), AsIs("attn.c_proj.weight")),
    bias("attention.bias", HIDDEN, AsIs("attn.c_proj.bias")),
    *layer_norm("feed_forward.ln_2", "ln_2"),
    matrix("feed_forward.intermediate.weight", (HIDDEN, INNER), AsIs("mlp.c_fc.weight")),
    bias("feed_forward.intermediate.bias", INNER, AsIs("mlp.c_fc.bias")),
    matrix("feed_forward.output.weight", (INNER, HIDDEN), AsIs("mlp.c_proj.weight")),
    bias("feed_forward.bias", HIDDEN, AsIs("mlp.c_proj.bias")),
)
SCORE = (
    Param("score.weight", (HIDDEN, CLASSES), Linear("score.weight"), Role.SCORE),
    Param("score.bias", (CLASSES,), ABSENT, Role.SCORE_BIAS),
)

SCOPED_NAME = re.compile(r"(optim\.)?(embeddings\.|decoder\.[0-9]+\.|head\.)(.+)")


def _mapped_file(variable: str) -> str:
    """Return the name of a variable's memory-mapped file, which has `fwd.` or `optim.` after the layer's number."""
    return SCOPED_NAME.sub(lambda match: f"{match[2]}{match[1] or 'fwd.'}{match[3]}.npy", variable)


BODY = "transformer."
LOSS_OFFSETS = "head.loss.fwd.word_offset"
GENERATION = Layout("gpt2-generation", Task.GENERATION, BODY, "lm_head.")
PRETRAINING = Layout(
    "gpt2-pretraining",
    Task.PRETRAINING,
    BODY,
    "head.lm_head.",
    loss_offsets=LOSS_OFFSETS,
    truncates_logits=False,
    loaded_by=("run_pretraining.py",),
)
MNLI_SCRIPTS = ("run_mnli_finetuning.py", "run_mnli_validation.py")
TWO_DIMENSIONAL = replace(
    PRETRAINING,
    name="gpt2-pretraining-2d",
    body_prefix="",
    head_prefix="head.head.",
    renamed={
        "attention.heads.qkv.bias": "attention.heads.qkv_bias",
        "attention.bias": "attention.output_bias",
        "feed_forward.intermediate.bias": "feed_forward.intermediate_bias",
        "feed_forward.bias": "feed_forward.output_bias",
    },
    two_dimensional=True,
    mapped_file=_mapped_file,
    mapped_by=("run_pretraining.py",),
    misgrouped_bias="attention.heads.qkv.bias",
)
LAYOUTS = (
    PRETRAINING,
    GENERATION,
    Layout("gpt2-model", Task.BARE),
    Layout("gpt2-classification", Task.CLASSIFICATION, BODY, "head.head.", SCORE, loaded_by=MNLI_SCRIPTS),
    TWO_DIMENSIONAL,
    # Two more spellings, of the 175B application's layer tests and of its one-dimensional model.
    replace(TWO_DIMENSIONAL, body_prefix=BODY, head_prefix="head.", loss_offsets="", mapped_file=None),
    replace(GENERATION, has_offsets=False),
)

TABLE = Table((*EMBEDDINGS, Stack("decoder.{n}.", "h.{n}.", LAYER)), layer_norm("ln_f", "ln_f"), LAYOUTS)


LAYER_MATRIX = re.compile(r"h\.[0-9]+\.(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.weight")
NANOGPT_KEYS = {"block_size": "n_positions", **{key: key for key in ("n_layer", "n_head", "n_embd", "vocab_size")}}


class GPT2Conventions(HfConventions):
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
        names = config.model_type.table.hf_shapes(config.default_layout, config.sizes)
        return [name for name in names if name.endswith(".bias")]

    def flipped(self, tensors: Mapping[str, LazyArray], config: ModelConfig) -> Collection[str]:
        """Return the names of the matrices that a weights file stores transposed, as nanoGPT does.

        A square matrix's shape cannot show that, so square matrices are assumed to be stored like the others.
        """
        hidden = config.sizes["hidden"]
        inner = config.sizes["inner"]
        linear_shapes = {
            "attn.c_attn": (3 * hidden, hidden),
            "mlp.c_fc": (inner, hidden),
            "mlp.c_proj": (hidden, inner),
        }
        matrices = []
        votes = []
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


def _positions(default: int) -> YamlSetting:
    return YamlSetting("model.embedding.max_positional_length", default, "n_positions", MatchRule.AT_LEAST)


def _task_of(facts: PresetFacts) -> Task:
    """Infer which task a preset is for, from its file's name, its `training` section and its vocabulary."""
    has_room_for_new_tokens = facts.trains and facts.spare_tokens == len(NEW_TOKENS)
    if facts.is_classifier or has_room_for_new_tokens or "mnli" in facts.file_name.lower():
        return Task.CLASSIFICATION
    return Task.PRETRAINING if facts.trains else Task.GENERATION


SCHEMAS = (
    YamlSchema(
        {
            **model_settings(GPT2Config.SIZE_KEYS, layers=12, hidden=768, heads=12, vocab=50257),
            **ONE_DEGREE,
            **TRAINING_SETTINGS,
            "positions": _positions(1024),
            "classes": YamlSetting("inference.mnli_n_classes", GPT2Classifier.default_classes),
        },
        task_of=_task_of,
        recipes={
            Task.PRETRAINING: recipe(rate=1e-5, weight_decay=0.01, loss_scaling=2048, warmup_proportion=0.00625),
            Task.CLASSIFICATION: recipe(rate=6e-5, weight_decay=0.01, loss_scaling=1),
        },
    ),
    YamlSchema(
        {
            **model_settings(GPT2Config.SIZE_KEYS, layers=96, hidden=12288, heads=96, vocab=50257),
            **TWO_DEGREES,
            **TRAINING_SETTINGS,
            "positions": _positions(2048),
        },
        two_dimensional=True,
        recipes={Task.PRETRAINING: recipe(rate=5e-6, weight_decay=0.0, loss_scaling=4096, warmup_proportion=0.005995)},
    ),
)


def _load_graph() -> type:
    from gptmap.architectures.gpt2.graph import GPT2Graph

    return GPT2Graph


EDITS = Edits[Model](classifier=GPT2Classifier(), stock_graph=Stock2DGraph(), widen=widen)
APPLICATION = Application(
    "gpt2", "GPT-2", TABLE, SCHEMAS, _load_graph, TrainingScript(optimizer_in_state=False), edits=EDITS
)
MODEL_TYPE = ModelType(
    "gpt2",
    "GPT-2",
    APPLICATION,
    GPT2Config,
    GPT2Conventions(),
    HfClasses("GPT2LMHeadModel", "GPT2Model", "GPT2ForSequenceClassification"),
)
