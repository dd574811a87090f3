"""The gates on what the graph computes, each from both sides."""

import json
import math

import numpy as np
import pytest

import gptmap
from gptmap.graphs.operations import Replicas

from families import BLOOM, FAMILIES, GPTNEOX, LLAMA, T5
from spoiling import Converted, setting
from support import GPT2, GPTJ, WTE, cli, weights, write_model

pytestmark = pytest.mark.any_stack


@pytest.mark.parametrize(("error", "passes"), [(1.9e-3, True), (2.1e-3, False)])
def test_the_layer_gate(error, passes, monkeypatch):
    """A graph that computes something else, although every element is in its place."""
    converted = Converted(GPTJ)
    monkeypatch.setattr(Replicas, "add", lambda _, residual, update: residual + update * (1 + error))
    result = converted.verify()
    assert result.layer_errors == pytest.approx([error, error], rel=0.01)
    assert result.passed == passes
    assert result.first_divergent_layer == (None if passes else 0)


def test_the_head_is_gated_too(monkeypatch):
    converted = Converted(GPTNEOX)
    logits = Replicas.logits
    monkeypatch.setattr(Replicas, "logits", lambda *arguments: logits(*arguments) * 1.01)
    assert "The head has an error of 1.0e-02" in converted.faults(None)


@pytest.mark.every_stack
def test_t5_numbers_the_decoders_layers_after_the_encoders():
    result = Converted(T5).verify(setting("transformer.decoder.0.cross_attention.heads.q.weight", 0, 0))
    assert result.first_divergent_layer == 2
    assert [error > result.tolerance for error in result.layer_errors] == [False, False, True, False]


def test_a_variable_that_no_stage_checks_fails(monkeypatch):
    converted = Converted(T5)
    monkeypatch.setattr("gptmap.architectures.t5.graph._unused_variables", lambda _: [])
    assert "no variable transformer.encoder.0.ln_2.weight" in converted.faults(None)


def with_low_logits(config):
    """Every real logit is far below zero, as a trained model's often are."""
    tensors = weights(config)
    if config["model_type"] == "t5":
        tensors["shared.weight"][:, 0] = 100
        tensors["lm_head.weight"][:, 0] = -2
    elif config["model_type"] == "bloom":
        tensors["transformer.word_embeddings.weight"][:, 0] = 1
        tensors["transformer.ln_f.bias"][0] = -30
    elif config["model_type"] == "gpt_neox":
        tensors["embed_out.weight"][:, 0] = 1
        tensors["gpt_neox.final_layer_norm.bias"][0] = -30
    else:
        tensors[WTE][:, 0] = 1
        tensors["transformer.ln_f.bias"][0] = -30
    return tensors


@pytest.mark.parametrize(
    ("config", "options", "faults"),
    [
        ({**T5, "vocab_size": 130}, {}, ["raises the loss", "choose padding"]),
        ({**BLOOM, "vocab_size": 130}, {}, ["choose padding"]),
        ({**BLOOM, "vocab_size": 130}, {"layout": "bloom-model"}, []),
        (GPTNEOX, {}, []),
        (GPTNEOX, {"vocab_size": 136}, ["choose padding"]),
        (GPT2, {"tp": 2, "tp2": 2, "graph": "corrected"}, ["raises the loss"]),
    ],
)
def test_zero_padding_fails_only_where_the_graph_uses_it(config, options, faults):
    tensors = with_low_logits(config)
    assert Converted(config, tensors, **options).verify()
    failures = Converted(config, tensors, pad_rows="zero", **options).verify().failures
    assert len(failures) == len(faults)
    assert all(words in failure and 'pad_rows="mean"' in failure for words, failure in zip(faults, failures))


@pytest.mark.parametrize(("raised", "passes"), [(0.0, True), (0.01, False)])
def test_padding_may_take_its_share_of_the_softmax_and_no_more(raised, passes):
    """All real tokens are alike here, so mean rows add exactly ln(padded V / V)."""
    tensors = weights(GPT2)
    tensors[WTE][:] = 0
    tensors["transformer.ln_f.weight"][0] = 0
    tensors["transformer.ln_f.bias"][0] = 1
    converted = Converted(GPT2, tensors, layout="gpt2-pretraining")
    result = converted.verify(setting("transformer.embeddings.word.weight", np.s_[3, :, 0], raised))
    assert result.passed == passes
    assert result.padded_loss == pytest.approx(math.log(144 + 48 * math.exp(raised)), abs=1e-5)


@pytest.mark.parametrize(("bias", "passes"), [(-1000, True), (-999, False)])
def test_gptjs_padding_bias(bias, passes):
    assert Converted({**GPTJ, "vocab_size": 130}).verify(setting("lm_head.head.bias", (3, 32), bias)).passed == passes


@pytest.mark.parametrize("family", FAMILIES)
def test_peaks_are_listed_for_float16_only(family):
    peaks = Converted(FAMILIES[family]).verify().float16_peaks
    in_layer = [peak.place for peak in peaks if peak.layer == 1]
    assert {"query-key product", "attention.output product", "attention.output sum", "residual"} <= set(in_layer)
    assert len(in_layer) == len(set(in_layer))
    assert ("gated product" in in_layer) == (family in ("llama", "t5"))
    assert [(peak.place, peak.layer) for peak in peaks[-2:]] == [("logits", None), ("winning logit", None)]
    assert Converted(FAMILIES[family], dtype="float32").verify().float16_peaks == ()


@pytest.mark.parametrize(("key", "passes"), [(2047, True), (2048, False)])
def test_a_score_overflows_before_it_is_scaled(key, passes):
    """Every query is (32, 0, ...) and every key (key, 0, ...), and 32 x 2047 is 65504."""
    tensors = weights(GPT2)
    tensors["transformer.h.1.attn.c_attn.weight"][:, :128] = 0
    bias = tensors["transformer.h.1.attn.c_attn.bias"]
    bias[:128] = 0
    bias[0] = 32
    bias[64] = key
    result = Converted(GPT2, tensors).verify()
    largest = max(result.float16_peaks, key=lambda peak: peak.value)
    assert largest.place == "query-key product"
    assert largest.layer == 1
    assert largest.value == 32 * key
    assert result.passed == passes
    assert result.first_divergent_layer is None
    assert Converted(GPT2, tensors, dtype="float32").verify()


def test_shards_products_overflow_although_their_sum_does_not():
    tensors = weights(GPT2)
    tensors["transformer.h.0.mlp.c_fc.weight"][:, [0, 64]] = 0
    tensors["transformer.h.0.mlp.c_fc.bias"][[0, 64]] = 256
    tensors["transformer.h.0.mlp.c_proj.weight"][[0, 64], 0] = 260, -260
    assert "in the feed_forward.output product" in Converted(GPT2, tensors).faults(None)
    assert Converted(GPT2, tensors, tp=2).verify()


def test_the_command_names_the_first_layer_that_overflows_and_the_way_out(convert, tmp_path):
    tensors = weights(T5)
    tensors["encoder.block.1.layer.1.DenseReluDense.wo.weight"][:] = 1e4
    source = write_model(tmp_path / "source", T5, tensors)
    checkpoint = convert(source, tp=2, allow_overflow=True)
    text = cli("verify", checkpoint, source)
    assert text.status == 1
    assert text.out.splitlines()[-1] == "FAIL"
    assert all(words in text.out for words in ("first in layer 1", "--dtype float32", "largest value in float16"))
    peaks = json.loads(cli("verify", checkpoint, source, "--json").out)["float16_peaks"]
    assert next(peak for peak in peaks if peak["value"] > 65504)["layer"] == 1
    assert peaks[-1].keys() == {"place", "layer", "value"}


def test_a_mask_that_large_scores_overcome_is_modelled():
    """The graph adds -10000 to a score, where transformers excludes it."""
    tensors = weights(LLAMA)
    tensors["model.layers.1.self_attn.q_proj.weight"] *= 1e5
    assert Converted(LLAMA, tensors, dtype="float32").verify().first_divergent_layer == 1


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:The model uses the exact GELU")
def test_the_gate_passes_a_right_pythia_and_catches_two_swapped_shards():
    model = "EleutherAI/pythia-70m"
    session = gptmap.HostSession(model, tp=8, dtype="float32")
    gptmap.load_into(session, model)
    arrays = {name: array.copy() for name, array in session.get_named_tensors_data().to_dict().items()}
    swapped = "fwd.transformer.decoder.2.feed_forward.intermediate.bias"
    arrays[swapped][[0, 1]] = arrays[swapped][[1, 0]]
    result = gptmap.verify(gptmap.HostSession.from_arrays(arrays), model)
    assert [swapped in failure for failure in result.failures] == [True]
    assert [error > result.tolerance for error in result.layer_errors] == [False, False, True, False, False, False]
