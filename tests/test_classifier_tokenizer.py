"""What `to-hf` makes of a tokenizer, of labels and of special ids."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmap

from families import GPT2, weights
from support import assert_refused, blank_model, put_variable, succeeds, variables, write_model, write_tokenizer

BYTES = {**GPT2, "vocab_size": 257, "n_positions": 64}
CLASSIFICATION = {"tp": 2, "layout": "gpt2-classification", "dtype": "float32"}
TEXTS = [{"text": "A cat sat.", "text_pair": "Cats sit on mats"}, {"text": "Hi", "text_pair": "é!"}, {"text": "Alone"}]


@pytest.fixture
def tokenizer():
    Path("tokenizer").mkdir()
    return write_tokenizer(Path("tokenizer"))


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def assert_pipeline_scores_as_the_ipu(source, tokenizer):
    """The IPU's classifier scores `text SEP pair CLS` at its last token, with a bias."""
    checkpoint = gptmap.to_ipu(source, "ipu", **CLASSIFICATION).path
    bias = np.float32([0.5, -0.25, 0])
    unbiased = gptmap.to_hf(checkpoint, "unbiased", format="bin").path
    put_variable(checkpoint, "head.head.score.bias", bias)
    succeeds("to-hf", checkpoint, "hf", "--tokenizer", tokenizer, "--labels", "yes, no,maybe", "--format", "bin")

    body = transformers.GPT2Model.from_pretrained(unbiased)
    encode = transformers.GPT2Tokenizer.from_pretrained(tokenizer)
    sep = len(encode) + 1
    cls = len(encode) + 2
    score = variables(checkpoint)["head.head.score.weight"]
    expected = []
    for entry in TEXTS:
        pair = [sep, *encode(entry["text_pair"]).input_ids] if "text_pair" in entry else []
        ids = torch.tensor([[*encode(entry["text"]).input_ids, *pair, cls]])
        expected.append(body(ids).last_hidden_state[0, -1].detach().numpy() @ score + bias)

    pipeline = transformers.pipeline("text-classification", "hf", top_k=None, function_to_apply="none")
    for batch_size in (1, 3):
        results = pipeline([*TEXTS[:2], TEXTS[2]["text"]], batch_size=batch_size)
        scores = [{entry["label"]: entry["score"] for entry in result} for result in results]
        found = [[score[label] for label in ("yes", "no", "maybe")] for score in scores]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_pipeline_gives_the_ipus_scores_from_only_vocab_and_merges(tokenizer):
    assert_pipeline_scores_as_the_ipu(write_model(Path("model"), BYTES), tokenizer)


def test_the_pipeline_gives_the_ipus_scores_from_a_saved_tokenizer(tokenizer):
    transformers.GPT2TokenizerFast.from_pretrained(tokenizer).save_pretrained("saved")
    assert_pipeline_scores_as_the_ipu(write_model(Path("model"), BYTES), "saved")


@pytest.mark.hub
def test_the_pipeline_gives_the_ipus_scores_with_the_real_tokenizer():
    config = {**GPT2, "vocab_size": 50257, "n_embd": 8}
    assert_pipeline_scores_as_the_ipu(write_model(Path("model"), config), "distilbert/distilgpt2")


def test_a_classifier_with_a_pad_token_of_its_own_keeps_its_sequences(tokenizer):
    model = blank_model({**BYTES, "pad_token_id": 256}, "GPT2ForSequenceClassification")
    gptmap.to_hf(gptmap.to_ipu(model, "ipu", tp=2).path, "hf", tokenizer=tokenizer)
    assert config_of("hf")["pad_token_id"] == 256
    exported, original = map(transformers.GPT2TokenizerFast.from_pretrained, ("hf", tokenizer))
    assert exported("Some text").input_ids == original("Some text").input_ids


@pytest.mark.parametrize("way", ["--config", "--app-config"])
@pytest.mark.parametrize(("base", "given"), [(257, 257), (257, 260), (50257, 50257), (50257, 50260)])
def test_a_classifiers_vocabulary_is_given_with_its_new_tokens_or_without(tokenizer, way, base, given):
    config = {**GPT2, "vocab_size": base, "n_embd": 8}
    gptmap.to_ipu(write_model(Path("model"), config), "ipu", **CLASSIFICATION)
    Path("ipu/gptmap.json").unlink()
    embedding = {"vocab_size": given, "max_positional_length": 40}
    preset = {"model": {"layers": 2, "hidden_size": 8, "attention": {"heads": 4}, "embedding": embedding}}
    described = {**config, "vocab_size": given} if way == "--config" else {"release": {"mine": preset}}
    Path("described.json").write_text(json.dumps(described))
    succeeds("to-hf", "ipu", "hf", way, "described.json", *(["--tokenizer", tokenizer] if base == 257 else []))
    assert config_of("hf")["vocab_size"] == base + 3
    assert config_of("hf")["pad_token_id"] == base


def test_special_ids_lie_inside_the_vocabulary(tokenizer, convert):
    outside = {**BYTES, "vocab_size": 300, "bos_token_id": 300, "eos_token_id": [299, 50256], "pad_token_id": -1}
    checkpoint = convert(write_model(Path("model"), outside, weights(outside)), tp=2)

    def ids(**options):
        config = config_of(convert(checkpoint, gptmap.to_hf, **options))
        return [config[f"{role}_token_id"] for role in ("bos", "eos", "pad")]

    assert ids() == [None, [299], None]
    (tokenizer / "special_tokens_map.json").write_text('{"bos_token": "<|endoftext|>"}')
    assert ids(tokenizer=tokenizer) == [256, [299], None]


def test_so_do_those_of_the_generation_settings(gpt2, convert):
    def exported(text):
        (gpt2 / "generation_config.json").write_text(text)
        return (convert(convert(gpt2, tp=2), gptmap.to_hf) / "generation_config.json").read_text()

    assert json.loads(exported('{"eos_token_id": 131, "top_k": 500}')) == {"eos_token_id": None, "top_k": 500}
    assert exported('{"eos_token_id":130}') == '{"eos_token_id":130}'


def test_a_tokenizer_with_too_many_tokens_is_warned_of(tokenizer, convert):
    for size in (256, 257):
        checkpoint = convert(write_model(Path(f"model{size}"), {**GPT2, "vocab_size": size}), tp=2)
        result = succeeds("to-hf", checkpoint, f"hf{size}", "--tokenizer", tokenizer)
        assert ("257 tokens" in result.err) == (size == 256)
        assert Path(f"hf{size}/vocab.json").read_bytes() == (tokenizer / "vocab.json").read_bytes()


def test_refusals(gpt2, tokenizer, convert):
    classifier = convert(write_model(Path("model"), BYTES), **CLASSIFICATION)
    for labels in ("a,b", "a,b,c,d", "a,a,b", "a,,b"):
        assert_refused("to-hf", classifier, "--labels", labels, saying="3 classes")
    assert_refused("to-hf", convert(gpt2, tp=2), "--labels", "a,b,c", saying="has none")
    assert_refused("to-hf", classifier, "--tokenizer", gpt2, saying="no tokenizer files")
    (tokenizer / "merges.txt").unlink()
    assert_refused("to-hf", classifier, "--tokenizer", tokenizer, saying="merges.txt")


@pytest.mark.parametrize("has_record", [True, False])
def test_a_classifier_whose_own_pad_is_third_from_the_end(convert, has_record):
    model = blank_model({**BYTES, "vocab_size": 260, "pad_token_id": 257}, "GPT2ForSequenceClassification")
    model.save_pretrained("model")
    own = transformers.GPT2TokenizerFast.from_pretrained(write_tokenizer(Path("model")))
    for role in ("pad", "bos", "eos"):
        own.add_special_tokens({f"{role}_token": f"[{role}]"})
    own.save_pretrained("model")
    checkpoint = convert("model", tp=2, dtype="float32")
    if not has_record:
        (checkpoint / "gptmap.json").unlink()
    expected = model(**own("A cat", return_tensors="pt")).logits[0]
    (scores,) = gptmap.run(checkpoint, prompt="A cat", config="model").scores
    assert list(scores.values()) == pytest.approx(expected.softmax(0).tolist(), abs=1e-5)
    export = convert(checkpoint, gptmap.to_hf, config="model")
    assert config_of(export)["vocab_size"] == 263
    assert config_of(export)["pad_token_id"] == 257
    assert transformers.AutoTokenizer.from_pretrained(export)("A cat").input_ids == own("A cat").input_ids
    assert gptmap.verify(checkpoint, "model").passed
