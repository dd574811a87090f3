"""GPT2ForSequenceClassification, both ways."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession

from support import (
    CLASSIFIER,
    GPT2,
    WTE,
    application,
    assert_refused,
    assert_same,
    blank_model,
    exported,
    live_model,
    parameters,
    put_variable,
    session_arrays,
    succeeds,
    variables,
    weights,
    write_config,
    write_model,
    write_tokenizer,
)

BIAS = np.float32([0.5, -1, 2])
IDS = torch.tensor([[5, 6, 7, 133, 131, 131]])


def test_a_trained_classifier_keeps_its_head_tokens_and_labels(convert):
    config = {**CLASSIFIER, "id2label": {"0": "no", "1": "maybe", "2": "yes"}}
    checkpoint = convert(convert(weights(config), config=config, tp=4, dtype="float32"), gptmap.reshard, tp=2)
    assert np.array_equal(variables(checkpoint)["head.head.score.weight"], weights(config)["score.weight"].T)
    assert gptmap.verify(checkpoint, weights(config), config=config).logit_error < 1e-5
    folder = convert(checkpoint, gptmap.to_hf)
    assert_same(exported(folder), weights(config))
    assert transformers.AutoConfig.from_pretrained(folder).id2label == {0: "no", 1: "maybe", 2: "yes"}


def test_tokens_are_added_to_a_classifier_that_pads_with_another_token(convert):
    config = {**CLASSIFIER, "pad_token_id": 0}
    embedding = exported(convert(convert(weights(config), config=config, tp=2, dtype="float32"), gptmap.to_hf))[WTE]
    assert len(embedding) == 137
    assert np.array_equal(embedding[:134], weights(config)[WTE])


def test_a_classifier_that_lost_its_head_is_not_silently_given_one(convert):
    with pytest.warns(GptmapWarning, match="untrained"):
        convert({name: x for name, x in weights(CLASSIFIER).items() if name != "score.weight"}, config=CLASSIFIER, tp=2)


def test_classes(gpt2, convert):
    assert variables(convert(gpt2, tp=2, layout="gpt2-classification", classes=5))["head.head.score.bias"].shape == (5,)
    trained = write_model(Path("trained"), CLASSIFIER)
    assert_refused("to-ipu", trained, "--tp", 2, "--classes", 5, saying="3 classes, not 5")
    assert_refused("to-ipu", trained, "--tp", 2, "--layout", "gpt2-generation", saying="score.weight")


@pytest.fixture
def biased(convert):
    """As an IPU saves it: with a score bias, and without gptmap.json."""
    checkpoint = convert(weights(CLASSIFIER), config=CLASSIFIER, tp=2, dtype="float32")
    put_variable(checkpoint, "head.head.score.bias", BIAS)
    (checkpoint / "gptmap.json").unlink()
    return checkpoint


def test_the_score_bias_is_folded(biased):
    assert "folded" in succeeds("to-hf", biased, "hf", "--config", write_config(Path("base"), GPT2)).err
    model = transformers.AutoModelForSequenceClassification.from_pretrained("hf").eval()
    assert model.config.pad_token_id == 131
    assert model.config.vocab_size == 134
    assert torch.allclose(model(IDS).logits, live_model(CLASSIFIER)(IDS).logits + torch.from_numpy(BIAS), atol=1e-5)
    assert gptmap.verify(biased, "hf").passed
    assert not gptmap.verify(biased, live_model(CLASSIFIER)).passed
    with pytest.warns(GptmapWarning, match="folded"):
        filled = gptmap.gpt2.load_to_hf(HostSession.from_arrays(variables(biased)), blank_model(CLASSIFIER))
    assert_same(parameters(filled), parameters(model))


def test_a_fold_without_a_solution_is_refused(biased):
    put_variable(biased, "head.head.score.weight", np.ones((64, 3), np.float32))
    assert_refused("to-hf", biased, "--config", write_config(Path("base"), GPT2), saying="rank 1")


def test_the_drop_in_writes_a_head_that_the_model_has(biased):
    session = HostSession.from_arrays(variables(biased))
    config = application(CLASSIFIER, tp=2, dtype="float32")
    session.write_variables_data(
        gptmap.gpt2.hf_mapping_lm_to_class_inference_TP(config, session, live_model(CLASSIFIER))
    )
    assert not session_arrays(session)["head.head.score.bias"].any()
    with pytest.raises(GptmapError, match="5 classes; the model has 3"):
        gptmap.load_into(HostSession(GPT2, layout="gpt2-classification", classes=5), live_model(CLASSIFIER))


@pytest.mark.parametrize("is_resaved", [False, True])
def test_the_exported_tokenizer_has_the_three_tokens(convert, is_resaved):
    source = write_tokenizer(write_model(Path("source"), {**GPT2, "vocab_size": 257}))
    if is_resaved:
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
    folder = convert(convert(source, tp=2, layout="gpt2-classification"), gptmap.to_hf)
    for folder_again in (folder, convert(convert(folder, tp=2), gptmap.to_hf)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder_again)
        assert tokenizer.pad_token_id == 257
        assert tokenizer.sep_token_id == 258
        assert tokenizer.cls_token_id == 259
        assert tokenizer("!")["input_ids"] == [0, 259]
        assert dict(tokenizer("!", "#")) == {"input_ids": [0, 258, 2, 259], "attention_mask": [1] * 4}
        assert len(tokenizer) == 260
