"""Giving GPT-2 a head count that a degree divides."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptmap

from support import (
    CLASSIFIER,
    GPT2,
    WTE,
    assert_refused,
    assert_same,
    exported,
    live_model,
    logits,
    succeeds,
    weights,
    write_model,
    write_tokenizer,
)


@pytest.mark.parametrize(
    ("config", "tp", "sizes"),
    [
        (GPT2, 3, (6, 96, None)),
        (GPT2, 8, (8, 128, None)),
        (CLASSIFIER, 5, (5, 80, None)),
        ({**GPT2, "n_inner": 96}, 3, (6, 96, None)),
        ({**GPT2, "n_inner": 400}, 3, (6, 96, 402)),
    ],
)
def test_the_wider_model_computes_the_same_logits(convert, config, tp, sizes):
    wider = convert(weights(config), gptmap.widen, config=config, tp=tp)
    fields = json.loads((wider / "config.json").read_text())
    assert (fields["n_head"], fields["n_embd"], fields.get("n_inner")) == sizes
    assert np.abs(logits(wider) - logits(live_model(config))).max() < 1e-5


@pytest.mark.filterwarnings("ignore:The QKV bias")
def test_everything_else_takes_it_as_it_is(gpt2, convert):
    result = succeeds("widen", write_tokenizer(gpt2), "wider", "--tp", 3)
    assert "6 heads in place of 4, and 2.16 times the weights (240,288 in place of 111,040)" in result.out
    assert Path("wider/vocab.json").read_bytes() == (gpt2 / "vocab.json").read_bytes()
    for options in ({}, {"tp2": 2, "graph": "stock"}):
        assert gptmap.verify(convert("wider", tp=3, **options), "wider").passed


def test_new_features_are_means_or_zeros(gpt2, convert):
    found = exported(convert(gpt2, gptmap.widen, tp=8))
    source = weights(GPT2)
    c = np.sqrt(2)
    assert np.allclose(found[WTE][:, 64:], c * source[WTE].mean(axis=1, keepdims=True), atol=1e-7)
    fused = found["transformer.h.1.attn.c_attn.weight"].reshape(128, 3, 128)
    assert np.array_equal(fused[:64, :, :64], source["transformer.h.1.attn.c_attn.weight"].reshape(64, 3, 64))
    assert not fused[64:].any()
    assert not fused[:, :, 64:].any()
    assert not found["transformer.h.1.mlp.c_proj.weight"][256:].any()


def test_a_model_that_fits_already_keeps_its_bits(gpt2, convert):
    assert_same(exported(convert(gpt2, gptmap.widen, tp=2)), weights(GPT2))


def test_refusals_and_the_suggestion(gpt2, gptj):
    assert_refused("to-ipu", gpt2, "--tp", 3, saying=["gptmap widen", "--tp 3"])
    assert_refused("widen", gptj, "--tp", 3, saying="GPT-J cannot be widened")
    assert_refused("widen", gpt2, "--tp", 0, saying="--tp is 0")
    untied = write_model(Path("untied"), GPT2, {**weights(GPT2), "lm_head.weight": -weights(GPT2)[WTE]})
    assert_refused("widen", untied, "--tp", 3, saying="tied")
