"""What the graphs of Llama, GPT-NeoX, T5 and BLOOM fix, in the spellings of transformers 4 and 5."""

import json
from pathlib import Path

import pytest

import gptmap

from families import BLOOM, GPTNEOX, LLAMA, T5
from support import assert_refused, assert_same, files, succeeds, variables, weights, write_model

pytestmark = pytest.mark.any_stack


def model(base, **changes):
    config = {key: value for key, value in {**base, **changes}.items() if value != "absent"}
    return write_model(Path("model"), config, weights(base))


def exported_config(convert, source, **options):
    checkpoint = convert(source, tp=1, **options)
    return json.loads((convert(checkpoint, gptmap.to_hf) / "config.json").read_text())


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("base", "changes", "words"),
    [
        (LLAMA, {"rope_theta": 100000}, ["rope_theta is 100000", "rotary_pos_emb_base"]),
        (LLAMA, {"rope_theta": 10000, "rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}, ["rope_theta"]),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": 2.0}}, ["rope_scaling"]),
        (LLAMA, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, ["rope_scaling"]),
        (LLAMA, {"hidden_act": "gelu"}, ["hidden_act"]),
        (GPTNEOX, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, ["rope_scaling"]),
        (GPTNEOX, {"use_parallel_residual": False}, ["use_parallel_residual"]),
        (GPTNEOX, {"hidden_act": "relu"}, ["hidden_act"]),
        (GPTNEOX, {"layer_norm_eps": 1e-6}, ["layer_norm_eps"]),
        (T5, {"feed_forward_proj": "gated-silu"}, ["feed_forward_proj", "silu"]),
        (T5, {"dense_act_fn": "relu"}, ["dense_act_fn", "relu"]),
        (BLOOM, {"layer_norm_epsilon": 1e-6}, ["layer_norm_epsilon"]),
        (BLOOM, {"apply_residual_connection_post_layernorm": True}, ["apply_residual_connection_post_layernorm"]),
    ],
)
def test_what_needs_an_adapted_graph(base, changes, words):
    source = model(base, **changes)
    assert_refused("to-ipu", source, "--tp", 2, saying=[*words, "--allow-config-mismatch"])
    assert words[0] in succeeds("to-ipu", source, "out", "--tp", 2, "--allow-config-mismatch").err
    assert not succeeds("to-hf", "out", "back").err


@pytest.mark.parametrize(
    ("base", "changes", "words"),
    [
        (LLAMA, {"attention_bias": True}, "attention_bias"),
        (LLAMA, {"mlp_bias": True}, "mlp_bias"),
        (LLAMA, {"head_dim": 16}, "head_dim is 16"),
        (LLAMA, {"num_key_value_heads": 3}, "num_key_value_heads = 3 does not divide"),
        (LLAMA, {"num_attention_heads": 64}, "even"),
        (LLAMA, {"rms_norm_eps": "small"}, "rms_norm_eps in model/config.json is 'small'"),
        (LLAMA, {"rope_parameters": 3}, "rope_parameters"),
        (GPTNEOX, {"attention_bias": False}, "attention_bias"),
        (GPTNEOX, {"rotary_pct": 0}, "turns 0 features"),
        (GPTNEOX, {"rope_parameters": {"partial_rotary_factor": 0.2}}, "turns 3 features"),
        (GPTNEOX, {"rotary_pct": 1.5}, "from 0 to 1"),
        (T5, {"feed_forward_proj": "absent"}, "original T5"),
        (T5, {"num_decoder_layers": 3}, "num_decoder_layers is 3"),
        (T5, {"tie_word_embeddings": "absent"}, "scaled"),
        (T5, {"scale_decoder_outputs": True}, "scaled"),
        (BLOOM, {"n_embed": 32}, "both hidden_size = 64 and n_embed = 32"),
    ],
)
def test_what_no_flag_helps_with(base, changes, words):
    assert_refused("to-ipu", model(base, **changes), "--tp", 2, "--allow-config-mismatch", saying=words)


@pytest.mark.parametrize(
    ("base", "changes", "words"),
    [
        (GPTNEOX, {"hidden_act": "absent"}, "geluerf"),
        (T5, {"dense_act_fn": "gelu"}, "geluerf"),
        ({**GPTNEOX, "intermediate_size": 96}, {}, "ff_size"),
    ],
)
def test_what_is_only_warned_of(base, changes, words):
    assert words in succeeds("to-ipu", model(base, **changes), "out", "--tp", 2).err


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (LLAMA, {"hidden_act": "swish", "head_dim": 8, "rope_scaling": None, "pretraining_tp": 2}),
        (LLAMA, {"rope_theta": 5, "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}}),
        (LLAMA, {"rope_scaling": {"type": "default"}, "attention_dropout": 0.5}),
        (GPTNEOX, {"hidden_act": "gelu_fast", "rotary_emb_base": 500, "rotary_pct": 1}),
        (T5, {"tie_word_embeddings": True, "scale_decoder_outputs": False, "num_decoder_layers": None}),
        (BLOOM, {"hidden_size": "absent", "n_embed": 64, "n_head": "absent", "num_attention_heads": 4}),
        (BLOOM, {"n_layer": "absent", "num_hidden_layers": 2, "slow_but_exact": True}),
        (BLOOM, {"model_type": "absent", "architectures": ["BloomForCausalLM"]}),
    ],
)
def test_what_does_not_matter(convert, base, changes):
    assert_same(variables(convert(model(base, **changes), tp=2)), variables(convert(weights(base), config=base, tp=2)))


@pytest.mark.filterwarnings("ignore:The stock graph would compute")
def test_exports_have_the_older_spelling(convert):
    newer = {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}
    fields = exported_config(convert, model(LLAMA, rope_parameters=newer), allow_config_mismatch=True)
    assert fields["rope_theta"] == 5e5
    assert fields["rope_scaling"]["type"] == "linear"
    assert fields["rope_scaling"]["factor"] == 2
    assert "rope_parameters" not in fields
    newer = {"rope_theta": 500, "partial_rotary_factor": 0.5, "rope_type": "default"}
    fields = exported_config(convert, model(GPTNEOX, rope_parameters=newer, rotary_pct=0.25, rope_theta=7))
    assert fields["rotary_emb_base"] == 500
    assert fields["rotary_pct"] == 0.5
    assert not {"rope_parameters", "rope_scaling", "rope_theta"} & set(fields)
    fields = exported_config(convert, model(T5, tie_word_embeddings=True, scale_decoder_outputs=False))
    assert not fields["tie_word_embeddings"]
    assert "scale_decoder_outputs" not in fields


def test_a_scaled_t5_has_a_body(convert):
    source = model(T5, tie_word_embeddings="absent")
    assert exported_config(convert, source, layout="t5-model")["tie_word_embeddings"] is True


@pytest.mark.parametrize(
    ("base", "class_name", "layout"),
    [
        (LLAMA, "LlamaModel", "llama"),
        (GPTNEOX, "GPTNeoXModel", "gptneox"),
        (T5, "T5Model", "t5"),
        (BLOOM, "BloomModel", "bloom"),
    ],
)
def test_the_default_layout_follows_the_class(convert, base, class_name, layout):
    assert gptmap.inspect(convert(model(base), tp=1)).layout == f"{layout}-lm"
    body = {name: array for name, array in weights(base).items() if not name.startswith(("lm_head", "embed_out"))}
    bare = convert(body, config={**base, "architectures": [class_name]}, tp=1)
    assert files(bare) == files(convert(model(base), tp=1, layout=f"{layout}-model"))


def test_a_config_whose_record_could_not_be_read_back_is_refused_first():
    source = model(LLAMA, notes=[0] * 1_500_000)
    assert_refused("to-ipu", source, "--tp", 2, saying=["gptmap.json", "limit"])
