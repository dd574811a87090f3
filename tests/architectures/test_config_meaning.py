"""A config means what transformers takes it to mean: gptmap agrees with it, or refuses and names the key."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import transformers

import gptmap
from gptmap import GptmapError
from gptmap.architectures.llama.config import LlamaConfig

from families import BLOOM, FAMILIES, GPTJ, GPTNEOX, LLAMA, LM_CLASSES, T5, weights
from support import assert_refused, logits, write_model

pytestmark = [
    pytest.mark.skipif(int(transformers.__version__.split(".")[0]) < 5, reason="the meaning is transformers 5's"),
    pytest.mark.filterwarnings("ignore:The stock graph would compute"),
]
DROP = object()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
ROTATIONS = [
    None,
    {"rope_type": "default", "rope_theta": 50.0},
    {"rope_type": "default", "partial_rotary_factor": 0.5},
    {"factor": 4.0},
    {"type": "linear", "factor": 4.0},
    {"type": "linear", "rope_type": "default", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 300.0},
    {"rope_type": "llama3", **LLAMA3},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 10},
    {"full_attention": {"rope_type": "default", "rope_theta": 50.0}},
]
ACTIVATIONS = ["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "swish", "quick_gelu", "mish"]
ANY_FAMILY = {
    "is_causal": [True, False, None],
    "sliding_window": [4, None],
    "attention_chunk_size": [4],
    "head_dim": [None, 4],
    "rope_theta": [50.0, 10000.0],
    "rope_scaling": ROTATIONS,
    "rope_parameters": ROTATIONS,
    "partial_rotary_factor": [0.25, 0.5],
    "scale_attn_weights": [False],
    "scale_attn_by_inverse_layer_idx": [True],
    "is_decoder": [True, False],
    "num_attention_heads": [2],
    "pretraining_tp": [2],
    "attn_implementation": ["eager"],
}
LAYER_COUNTS = ("n_layer", "num_layers", "num_hidden_layers")
MAY_DIFFER_BY_LAYER = {"scale_attn_by_inverse_layer_idx", "sliding_window", "attention_chunk_size"}
GPT = {"activation_function": ACTIVATIONS, "layer_norm_epsilon": [0.1], "n_head": [2], "n_ctx": [8], "n_inner": [None]}
ROTARY = {"hidden_act": ACTIVATIONS, "max_position_embeddings": [12, DROP], "original_max_position_embeddings": [8]}
OWN = {
    "gpt2": {**GPT, "reorder_and_upcast_attn": [True]},
    "gptj": {**GPT, "rotary_dim": [4, 16]},
    "llama": {**ROTARY, "rms_norm_eps": [0.1]},
    "gptneox": {
        **ROTARY,
        "rotary_pct": [0.5, 1.0],
        "rotary_emb_base": [50],
        "use_parallel_residual": [False],
        "layer_norm_eps": [0.1],
    },
    "t5": {
        "feed_forward_proj": ["gated-silu", "relu", "gelu_new", DROP],
        "dense_act_fn": ACTIVATIONS,
        "is_gated_act": [True, None],
        "tie_word_embeddings": [DROP],
        "scale_decoder_outputs": [True, False, None],
        "relative_attention_max_distance": [20],
        "layer_norm_epsilon": [0.1],
    },
    "bloom": {"slow_but_exact": [True], "apply_residual_connection_post_layernorm": [True], "n_head": [2, DROP]},
}


def variations(family):
    """Each value by itself, and then seeded mixtures."""
    choices = {**ANY_FAMILY, **OWN[family]}
    chance = random.Random(family)
    yield from ({key: value} for key, values in choices.items() for value in values)
    yield {"slow_but_exact": True, "pretraining_tp": 2}
    for _ in range(20):
        keys = [*chance.sample(sorted(OWN[family]), 2), *chance.sample(sorted(ANY_FAMILY), 2)]
        yield {key: chance.choice(choices[key]) for key in keys}


def just_deep_enough(config, changes):
    """One layer shows what most keys mean, and is quicker to convert."""
    if MAY_DIFFER_BY_LAYER.intersection(changes):
        return config
    return {key: 1 if key in LAYER_COUNTS else value for key, value in config.items()}


def transformers_logits(folder, class_name):
    try:
        return logits(getattr(transformers, class_name).from_pretrained(folder))
    except Exception:  # it has no meaning there either
        return None


@pytest.mark.parametrize("family", FAMILIES)
def test_gptmap_agrees_with_transformers_or_names_the_key(family, monkeypatch):
    monkeypatch.setattr("gptmap.graphs.stages.MOST_TOKENS", 20)
    agreed = 0
    class_name = LM_CLASSES[FAMILIES[family]["model_type"]]
    for number, changes in enumerate(variations(family)):
        base = just_deep_enough(FAMILIES[family], changes)
        config = {key: value for key, value in {**base, **changes}.items() if value is not DROP}
        source = write_model(Path(f"model-{number}"), config, weights(base))
        expected = transformers_logits(source, class_name)
        if expected is None:
            continue
        options = {"allow_config_mismatch": True}
        try:
            checkpoint = gptmap.to_ipu(source, f"ipu-{number}", tp=2, dtype="float32", sync=False, **options).path
        except GptmapError as error:
            if any(key in str(error) for key in changes):
                continue
            raise
        assert gptmap.verify(checkpoint, source, **options).failures == (), changes
        export = gptmap.to_hf(checkpoint, f"back-{number}", sync=False).path
        assert np.abs(logits(export) - expected).max() < 1e-4, changes
        assert gptmap.diff(source, export).settings == (), changes
        agreed += 1
    assert agreed > 30


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_key_that_only_the_cache_obeys_is_a_difference(key):
    plain = write_model(Path("plain"), LLAMA)
    windowed = write_model(Path("windowed"), {**LLAMA, key: 4})
    assert gptmap.diff(plain, windowed).settings == (f"{key} is None in A and 4 in B",)


def test_verify_fails_when_the_converter_misreads_a_key(convert, monkeypatch):
    source = write_model(Path("model"), {**LLAMA, "rope_theta": 50.0})
    real = LlamaConfig.normalise

    def forgetful(given, where):
        real(given, where)
        given.pop("rope_theta")

    monkeypatch.setattr(LlamaConfig, "normalise", forgetful)
    assert gptmap.verify(convert(source, tp=2), source).first_divergent_layer == 0


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        *((config, {"is_causal": False}) for config in FAMILIES.values()),
        (LLAMA, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_parameters": {"rope_type": "default"}}),
        (LLAMA, {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}),
        (LLAMA, {"quantization_config": {"load_in_4bit": True}}),
        (GPTNEOX, {"partial_rotary_factor": 0.5}),
        (BLOOM, {"slow_but_exact": True, "pretraining_tp": 2}),
    ],
)
def test_refused_by_name(base, changes):
    assert_refused("to-ipu", write_model(Path("model"), {**base, **changes}), "--tp", 2, saying=next(iter(changes)))


@pytest.mark.parametrize(
    ("base", "changes"),
    [(GPTJ, {"scale_attn_weights": False}), (T5, {"feed_forward_proj": "gelu_new", "is_gated_act": True})],
)
def test_the_stock_graph_computes_these(convert, base, changes):
    source = write_model(Path("model"), {**base, **changes})
    assert gptmap.verify(convert(source, tp=2), source).passed


def test_an_exported_scaling_has_the_two_keys_of_the_oldest_release_that_knows_it(convert):
    config = {**LLAMA, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}
    checkpoint = convert(weights(LLAMA), config=config, tp=2, allow_config_mismatch=True)
    exported = json.loads((convert(checkpoint, gptmap.to_hf) / "config.json").read_text())
    assert exported["rope_scaling"] == {"type": "linear", "factor": 2.0}


def test_the_models_own_rotary_table_is_passed_over(convert):
    tensors = {**weights(LLAMA), "model.rotary_emb.inv_freq": np.ones(4, np.float32)}
    assert gptmap.diff(convert(tensors, config=LLAMA, tp=2), weights(LLAMA)).equal
