"""What a conversion does when no option says: the right thing, or nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession

from families import BLOOM, CLASSIFIER, GPT2, GPTJ, GPTNEOX, LLAMA, weights
from support import (
    WTE,
    assert_refused,
    assert_same,
    blank_model,
    cli,
    exported,
    files,
    live_model,
    put_variable,
    session_arrays,
    succeeds,
    variables,
    write_model,
    write_tokenizer,
)

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The QKV bias")]
BYTES = {**GPT2, "vocab_size": 257, "n_positions": 64}
SIZES = "layers: 2, hidden_size: 64, attention: {heads: 4}, embedding: {vocab_size: 131, max_positional_length: 40}"


def preset(model=SIZES, execution="tensor_parallel: 2", more="", file="app.yml"):
    Path(file).write_text(f"release: {{mine: {{model: {{{model}}}, execution: {{{execution}}}, {more}}}}}")
    return "--app-config", file, "--preset", "mine"


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def trained_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.arange(8)[None]
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("config", "name", "source"),
    [
        (GPT2, "transformer.embeddings.word.weight", WTE),
        (LLAMA, "fwd.lm_head.head.weight", "lm_head.weight"),
        (GPTNEOX, "fwd.lm_head.head.weight", "embed_out.weight"),
    ],
)
def test_all_padding_that_gives_logits_is_the_mean_row(convert, config, name, source):
    shards = variables(convert(weights(config), config=config, tp=4, dtype="float32"))[name]
    padding = (shards if source == WTE else shards.swapaxes(1, 2)).reshape(-1, 64)[131:]
    assert len(padding)
    assert (padding == weights(config)[source].mean(axis=0, dtype=np.float64).astype(np.float32)).all()


@pytest.mark.parametrize("pad_rows", ["mean", "zero"])
def test_reshard_keeps_the_padding(gpt2, gptj, convert, pad_rows):
    for source in (gpt2, gptj):
        moved = convert(convert(source, tp=4, pad_rows=pad_rows), gptmap.reshard, tp=2)
        assert files(moved) == files(convert(source, tp=2, pad_rows=pad_rows))


def test_a_mapped_mask_needs_its_length(convert):
    source = write_model(Path("bloom"), BLOOM)
    mesh = ("--tp", 2, "--tp2", 2, "--memmap")
    assert_refused("to-ipu", source, *mesh, saying="--sequence-length")
    assert_refused("init", source, *mesh, saying="--sequence-length")
    sizes = "layers: 2, hidden_size: 64, attention: {heads: 4}, embedding: {vocab_size: 128}, sequence_length: 8"
    succeeds("to-ipu", source, "preset", *mesh, *preset(sizes))
    succeeds("reshard", convert(source, tp=2, sequence_length=8), "input", *mesh)
    assert [gptmap.inspect(name).sequence_length for name in ("preset", "input")] == [8, 8]
    assert_refused("reshard", convert(source, tp=2), *mesh, saying="--sequence-length")  # it was only assumed


def test_mapped_moments_that_are_trained_need_the_data_parallel_degree(convert):
    model = live_model(GPT2)
    trained = {"optimizer": trained_optimizer(model), "layout": "gpt2-pretraining-2d", "graph": "corrected"}
    with pytest.raises(GptmapError, match="dp="):
        convert(model, tp=2, tp2=2, memmap=True, **trained)
    line = convert(model, tp=2, tp2=1, memmap=True, **trained)  # where no shape depends on it
    assert_refused("reshard", line, "--tp2", 2, "--memmap", saying="--dp")
    assumed = convert(model, tp=2, tp2=2, patched_script=True, **trained)
    assert_refused("reshard", assumed, "--memmap", saying="--dp")
    mesh = convert(line, gptmap.reshard, tp2=2, dp=3, memmap=True)
    assert gptmap.inspect(convert(mesh, gptmap.reshard, tp=4, memmap=True)).dp == 3
    assert gptmap.inspect(convert(model, tp=2, tp2=2, memmap=True, optimizer="fresh")).has_optimizer


@pytest.mark.parametrize("command", ["to-ipu", "init"])
def test_gpt2s_optimizer_state_needs_the_patched_script(gpt2, command):
    options = ("--tp", 2, "--layout", "gpt2-pretraining", "--optimizer", "fresh")
    assert_refused(command, gpt2, *options, saying=["session.state", "NamedTensors", "--patched-script"])
    assert succeeds(command, gpt2, "patched", *options, "--patched-script").err == ""
    succeeds("reshard", "patched", "moved", "--tp", 4)
    assert gptmap.inspect("moved").has_optimizer


def test_no_learning_rate_is_invented(gptj, convert):
    checkpoint = convert(gptj, tp=2, optimizer="fresh")
    assert_refused("to-hf", checkpoint, "--optimizer", saying=["--lr", "--like"])
    succeeds("to-hf", checkpoint, "out", "--optimizer", "--lr", 0.5)
    assert [group["lr"] for group in torch.load("out/optimizer.pt")["param_groups"]] == [0.5, 0.5]


@pytest.mark.parametrize("like", ["run", "run/optimizer.pt"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_comes_back_in_its_own_dtype(convert, dtype, like):
    model = live_model(GPTJ).to(getattr(torch, dtype))
    optimizer = trained_optimizer(model)
    model.save_pretrained("run")
    torch.save(optimizer.state_dict(), "run/optimizer.pt")
    checkpoint = convert("run", tp=2, optimizer="run")
    assert gptmap.inspect(convert(checkpoint, gptmap.to_hf, like=like)).dtype == dtype
    assert gptmap.inspect(convert(checkpoint, gptmap.to_hf, like=like, dtype="float16")).dtype == "float16"


def test_a_preset_chooses_the_layout_of_a_reshard_and_verify_holds_to_it(gpt2, convert):
    trained = convert(gpt2, tp=2, layout="gpt2-pretraining")
    inference = preset()
    succeeds("reshard", trained, "out", *inference)
    assert gptmap.inspect("out").layout == "gpt2-generation"
    succeeds("verify", "out", gpt2, *inference)
    assert "is for gpt2-generation" in cli("verify", trained, gpt2, *inference).out
    result = cli("verify", convert(gpt2, tp=4), gpt2, *inference)
    assert result.status == 1
    assert "execution.tensor_parallel is 2; the checkpoint has 4" in result.out


def test_a_second_degree_alone_drops_no_score_head(convert):
    classifier = convert(weights(CLASSIFIER), config=CLASSIFIER, tp=2)
    assert_refused("reshard", classifier, "--tp2", 2, saying=["score head", "--layout gpt2-pretraining-2d"])
    succeeds("reshard", classifier, "out", "--tp2", 2, "--layout", "gpt2-pretraining-2d")


@pytest.mark.every_stack
def test_an_epsilon_may_differ_from_the_presets_only_among_the_usual_values():
    source = write_model(Path("llama"), {**LLAMA, "rms_norm_eps": 1e-5})
    sizes = "layers: 2, hidden_size: 64, intermediate_size: 88, attention: {heads: 8, kv_heads: 4}, eps: "
    assert "Set it to the model's, 1e-05" in succeeds("to-ipu", source, "out", *preset(sizes + "1.0e-6")).err
    assert_refused("to-ipu", source, *preset(sizes + "1.1e-5"), saying="model.eps")
    rescaled = write_model(Path("rescaled"), {**LLAMA, "rms_norm_eps": 1e-6 / 256})
    assert_refused("to-ipu", rescaled, *preset(sizes + "1.0e-6"), saying="model.eps")
    succeeds("to-ipu", rescaled, "rounded", *preset(sizes + "3.9e-9"))


@pytest.mark.parametrize(("config", "body"), [(LLAMA, "LlamaModel"), (GPTJ, "GPTJModel")])
def test_a_head_under_the_body_class_is_not_dropped_unasked(convert, config, body):
    source = write_model(Path("model"), {**config, "architectures": [body]})
    family = config["model_type"]
    assert_refused("to-ipu", source, "--tp", 2, saying=["lm_head", f"--layout {family}-lm", f"--layout {family}-model"])
    kept = convert(source, tp=2, layout=f"{family}-lm", dtype="float32")
    assert_same(exported(convert(kept, gptmap.to_hf)), weights(config))
    succeeds("to-ipu", source, "body", "--tp", 2, "--layout", f"{family}-model")


def test_a_head_that_is_the_embedding_is_no_loss(convert):
    tensors = {**weights(GPT2), "lm_head.weight": weights(GPT2)[WTE]}
    source = write_model(Path("model"), {**GPT2, "architectures": ["GPT2Model"]}, tensors)
    assert gptmap.inspect(convert(source, tp=2)).layout == "gpt2-model"


def test_an_export_without_a_tokenizer_says_so(convert):
    source = write_model(Path("model"), BYTES)
    assert succeeds("to-hf", convert(source, tp=2), "without").lacks_tokenizer
    with pytest.warns(GptmapWarning, match="no tokenizer.*tokenizer=.*config="):
        convert(convert(source, tp=2), gptmap.to_hf)
    assert not succeeds("to-hf", convert(write_tokenizer(source), tp=2), "out").lacks_tokenizer


@pytest.mark.parametrize("told", ["", "beside gptmap.json", "alone"])
def test_a_trained_classifier_without_a_pad_token_gives_the_same_scores(convert, told):
    blank_model(BYTES, "GPT2ForSequenceClassification").save_pretrained("model")
    source = write_tokenizer(Path("model"))
    checkpoint = convert(source, tp=2, dtype="float32")
    if told == "alone":
        (checkpoint / "gptmap.json").unlink()
    back = convert(checkpoint, gptmap.to_hf, format="bin", config=source if told else None)
    texts = ["A cat sat.", "Hi", "Alone again"]
    before, after = (transformers.pipeline("text-classification", str(folder))(texts) for folder in (source, back))
    assert [entry["label"] for entry in after] == [entry["label"] for entry in before]
    assert [entry["score"] for entry in after] == pytest.approx([entry["score"] for entry in before], abs=1e-6)


def test_a_new_classifiers_tokens_take_the_tokenizers_next_ids(convert):
    source = write_tokenizer(write_model(Path("model"), {**BYTES, "vocab_size": 272}))
    back = convert(convert(source, tp=2, layout="gpt2-classification"), gptmap.to_hf)
    tokenizer = transformers.AutoTokenizer.from_pretrained(back)
    assert tokenizer("a", "b").input_ids[1::2] == [258, 259]
    assert tokenizer.pad_token_id == config_of(back)["pad_token_id"] == 257


def test_a_new_classifier_whose_tokens_would_have_no_rows_is_refused(convert):
    source = write_tokenizer(write_model(Path("model"), {**BYTES, "vocab_size": 256}))
    checkpoint = convert(source, tp=2, layout="gpt2-classification")
    assert_refused("to-hf", checkpoint, saying=["CLS", "--salvage"])
    assert "copied without them" in succeeds("to-hf", checkpoint, "out", "--salvage").err


@pytest.mark.filterwarnings("ignore:The config is a classifier's")
@pytest.mark.parametrize(
    ("stated", "labels"),
    [
        ({"architectures": ["GPT2ForSequenceClassification"], "id2label": {"0": "no", "1": "yes"}}, ["no", "yes"]),
        ({"architectures": ["GPT2ForSequenceClassification"], "num_labels": 2}, ["LABEL_0", "LABEL_1"]),
        ({"architectures": ["GPT2ForSequenceClassification"]}, ["LABEL_0", "LABEL_1"]),
        ({"id2label": {"0": "no", "1": "yes"}}, ["no", "yes"]),
        ({"id2label": {"0": "LABEL_0"}}, ["LABEL_0", "LABEL_1", "LABEL_2"]),
    ],
)
def test_a_new_score_head_follows_the_configs_labels(convert, stated, labels):
    source = write_model(Path("model"), {**GPT2, **stated})
    options = {"tp": 2, "layout": "gpt2-classification"}
    for function in (gptmap.to_ipu, gptmap.init):
        back = convert(convert(source, function, **options), gptmap.to_hf)
        assert list(config_of(back)["id2label"].values()) == labels
    assert session_arrays(HostSession(source, **options))["head.head.score.bias"].shape == (len(labels),)


def test_a_preset_may_not_overrule_the_labels():
    source = write_model(Path("model"), {**GPT2, "id2label": {"0": "no", "1": "yes"}})
    assert_refused("to-ipu", source, *preset(file="mnli.yml"), saying="mnli_n_classes is 3; the model has 2")


def test_an_inference_preset_gets_no_optimizer_state_that_hides_the_weights(gpt2, convert):
    generation = {"tp": 2, "layout": "gpt2-generation"}
    trained = convert(gpt2, **generation, optimizer="fresh", patched_script=True)
    assert "does not train" in cli("verify", trained, gpt2, *preset()).out
    assert "Dropping the optimizer" in succeeds("reshard", trained, "out", *preset()).err
    assert_same(variables(Path("out")), variables(convert(gpt2, **generation)))


def test_every_familys_preset_is_for_a_session_with_a_head(gptj, convert):
    sizes = "layers: 2, hidden_size: 64, attention: {heads: 4, rotary_dim: 8}, embedding: {vocab_size: 132}"
    assert "is for gptj-lm" in cli("verify", convert(gptj, tp=2, layout="gptj-model"), gptj, *preset(sizes)).out


def test_a_scheduled_rate_is_not_taken_for_a_later_steps(convert):
    model = live_model(GPTJ)
    optimizer = trained_optimizer(model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0)
    checkpoint = convert(model, tp=2, optimizer=optimizer)
    succeeds("to-hf", checkpoint, "unmoved", "--optimizer")
    for name in variables(checkpoint):
        if name.endswith(".step"):
            put_variable(checkpoint, name, np.float32(20))
    assert_refused("to-hf", checkpoint, "--optimizer", saying="--lr")
