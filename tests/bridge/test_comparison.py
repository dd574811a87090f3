"""`diff` compares models, and not only their tensors."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptmap

from families import BLOOM, CLASSIFIER, GPT2, GPTJ, GPTNEOX, LLAMA, T5, weights
from support import cli, put_variable, rounded, variables, write_model, write_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The QKV bias of", "ignore:The result is approximate")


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
    assert result.status == 1
    assert f"  {key} is" in result.out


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
    source = write_model(Path("a"), GPT2)
    bias = "transformer.h.0.attn.c_attn.bias"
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


@pytest.mark.parametrize("has_short_bias", [False, True])
@pytest.mark.parametrize("third", range(3))
def test_a_16_bit_model_is_allowed_its_rounding_in_a_fold_and_no_training(convert, third, has_short_bias):
    tensors = weights(GPT2)
    name = "transformer.h.0.attn.c_attn.weight"
    tensors[name][0, -1] = 4
    if has_short_bias:
        tensors["transformer.h.0.attn.c_attn.bias"][:16] = 0
    start = write_model(Path("start"), GPT2, rounded(tensors))
    assert gptmap.diff(start, convert(tensors, config=GPT2, tp=2, tp2=2)).equal
    tensors[name][5, 64 * third + 20] += 0.0003 if third == 2 else 0.03
    changed = gptmap.diff(start, convert(tensors, config=GPT2, tp=2, tp2=2)).tensors
    assert name in [change.name for change in changed if not change.equal]


def test_entries_that_training_pulled_apart_differ_from_their_mean(convert):
    trained = convert(weights(GPT2), config=GPT2, tp=2, tp2=2, dtype="float32")
    name = "decoder.1.attention.heads.qkv_bias"
    entries = variables(trained)[name]
    entries[:, :32] += np.float32([[0.0625], [-0.0625]])
    put_variable(trained, name, entries)
    (change,) = [change for change in gptmap.diff(convert(trained, gptmap.to_hf), trained).tensors if not change.equal]
    assert change.name == "transformer.h.1.attn.c_attn.bias"
    assert change.relative == pytest.approx(0.0625 / entries[:, 0].mean())
    assert gptmap.diff(trained, convert(trained, gptmap.reshard)).equal


def test_json_tells_nan_from_a_tensor_that_left_zero():
    names = ["transformer.ln_f.weight", "transformer.ln_f.bias"]
    first = write_model(Path("a"), GPT2, {**weights(GPT2), names[1]: np.zeros(64, np.float32)})
    second = write_model(Path("b"), GPT2, {**weights(GPT2), names[0]: np.full(64, np.nan, np.float32)})
    rows = {row["name"]: row for row in json.loads(cli("diff", first, second, "--json").out)["tensors"]}
    assert [(rows[name]["relative"], rows[name]["finite"]) for name in names] == [(None, False), (None, True)]


LABELLED = {**CLASSIFIER, "pad_token_id": 0, "id2label": {"0": "no", "1": "yes", "2": "maybe"}}


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (LABELLED, "id2label", {"0": "yes", "1": "no", "2": "maybe"}),
        (LABELLED, "problem_type", "multi_label_classification"),
        (LABELLED, "pad_token_id", 1),
        (GPT2, "eos_token_id", 5),
    ],
)
def test_whatever_changes_an_answer_counts_in_diff_and_verify(convert, config, key, value):
    first, second = pair(config, {key: value})
    checkpoint = convert(first, tp=2)
    assert gptmap.verify(checkpoint, first).passed
    (failure,) = gptmap.verify(checkpoint, second).failures
    (setting,) = gptmap.diff(first, second).settings
    assert failure.startswith(key)
    assert setting.startswith(key)


@pytest.mark.parametrize("changes", [{"id2label": None}, {"problem_type": "single_label_classification"}])
def test_what_a_classifier_leaves_unsaid_is_no_difference(changes):
    assert gptmap.diff(*pair(LABELLED, changes)).equal


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("chat_template.jinja", "{{ messages }}", "chat templates"),
        ("generation_config.json", '{"eos_token_id": [0, 7]}', "eos_token_id is [0, 7] in A and [0] in B"),
        ("generation_config.json", '{"repetition_penalty": 1.2}', "repetition_penalty"),
    ],
)
def test_a_lost_file_that_changes_the_text_counts(file, content, words):
    first, second = map(write_tokenizer, pair(GPT2, {}))
    (first / file).write_text(content)
    (setting,) = gptmap.diff(first, second).settings
    assert words in setting
