"""`diff` compares models, and not only their tensors."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptmap

from families import BLOOM, GPT2, GPTJ, GPTNEOX, LLAMA, T5, weights
from support import cli, rounded, write_model, write_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::gptmap.GptmapWarning")


def pair(config, changes):
    return write_model(Path("a"), config), write_model(Path("b"), {**config, **changes}, weights(config))


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (GPT2, "n_head", 2),
        (GPT2, "activation_function", "gelu"),
        (GPTJ, "rotary_dim", 4),
        (LLAMA, "rope_theta", 50.0),
        (LLAMA, "rope_scaling", {"type": "linear", "factor": 2.0}),
        (GPTNEOX, "use_parallel_residual", False),
        (T5, "relative_attention_max_distance", 20),
        (BLOOM, "is_causal", False),
    ],
)
def test_a_setting_that_changes_the_result_is_named(config, key, value):
    result = cli("diff", *pair(config, {key: value}))
    assert (result.status, f"  {key} is" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (GPT2, {"resid_pdrop": 0.3, "use_cache": False, "activation_function": "gelu_fast"}),
        (GPTJ, {"scale_attn_weights": False, "n_positions": 99}),
        (LLAMA, {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}, "hidden_act": "swish"}),
    ],
)
def test_other_settings_and_spellings_do_not_count(config, changes):
    assert gptmap.diff(*pair(config, changes)).equal


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_fold_is_no_change(convert, dtype):
    source, bias = write_model(Path("a"), GPT2), "transformer.h.0.attn.c_attn.bias"
    mesh = convert(source, tp=2, tp2=2, dtype=dtype)
    assert gptmap.diff(source, mesh).equal
    assert gptmap.diff(mesh, convert(source, tp=4, dtype=dtype)).equal
    assert not gptmap.diff(mesh, {**weights(GPT2), bias: weights(GPT2)[bias] + np.float32(0.01)}).equal


def test_what_is_damaged_equals_no_sound_model():
    tensors = weights(GPT2)
    tensors["transformer.h.0.mlp.c_fc.weight"][0, 0] = 1e6
    with np.errstate(over="ignore"):
        assert not gptmap.diff(tensors, rounded(tensors), config=GPT2).equal
    sound = weights(T5)
    assert not gptmap.diff(sound, {**sound, "encoder.embed_tokens.weight": -sound["shared.weight"]}, config=T5).equal
    assert "tie_word_embeddings" in gptmap.diff(*pair(LLAMA, {"tie_word_embeddings": True})).settings[0]


def test_tokenizers_that_give_other_ids(convert):
    source = write_tokenizer(write_model(Path("a"), {**GPT2, "vocab_size": 257}))
    checkpoint = convert(source, tp=2)
    vocabulary = json.loads((source / "vocab.json").read_text())
    (checkpoint / "vocab.json").write_text(json.dumps(vocabulary, indent=4))
    assert gptmap.diff(source, checkpoint).equal
    (checkpoint / "vocab.json").write_text(json.dumps({**vocabulary, "a": vocabulary["t"], "t": vocabulary["a"]}))
    assert "'a' has the id" in gptmap.diff(source, checkpoint).settings[0]
    assert "'a' has the id" in gptmap.verify(checkpoint, source).failures[0]
