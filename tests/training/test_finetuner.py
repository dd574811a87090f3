"""Recipes, epoch folders and fine-tuning."""

import json
import resource
from pathlib import Path

import pytest
import torch

import gptmap
from gptmap import GptmapError, training
from gptmap.architectures import parse_config
from gptmap.training.starting import class_numbers

from support import GPT2, GPTJ, assert_same, cli, parameters, succeeds, write_model, write_tokenizer

RECIPE = """
model: {source: base}
dataset: {train: text.txt, max_length: 16}
dataloader: {batch_size: 8}
optimizer: {lr: 3e-3}
lr_scheduler: {warmup_steps: 2}
trainer: {epochs: 2, initial_eval: true}
"""
BYTES = {"vocab_size": 257, "n_layer": 1}


@pytest.fixture(autouse=True)
def _recipe(_in_own_folder):
    Path("quick.yaml").write_text(RECIPE)
    Path("text.txt").write_text("the cat sat on the mat. " * 40)


def finetuned(*overrides):
    log = []
    folders = training.get_finetuner(training.prepare_finetune_configs("quick", overrides), log.append).train()
    return folders, [entry for entry in log if "validation_loss" in entry]


def test_optimizer_groups_and_schedule():
    model, optimizer, scheduler = training.initialize_model_and_optimizers(
        "gptj_micro", lr=1, total_steps=6, warmup_steps=2
    )
    names = {parameter: name for name, parameter in model.named_parameters()}
    undecayed = {names[p] for group in optimizer.param_groups if not group["weight_decay"] for p in group["params"]}
    assert undecayed == {name for name in names.values() if name.endswith("bias") or ".ln_" in name}
    rates = []
    for _ in range(8):
        rates += scheduler.get_last_lr()[:1]
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0, 0.5, 1, 0.853553, 0.5, 0.146447, 0, 0], abs=1e-6)


def test_the_loss_is_transformers_own():
    model = training.initialize_model("gpt2_micro", seed=0)
    batch = training.get_preset("gpt2_micro").make_batch()
    batch["attention_mask"][0, 10:] = 0
    output = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
    assert torch.allclose(training.shifted_cross_entropy(output.logits, **batch), output.loss)


def test_an_epoch_folder_restores_a_run():
    model, optimizer, scheduler = run = training.initialize_model_and_optimizers("gpt2_micro", seed=0)
    model(torch.arange(5)[None]).logits.sum().backward()
    optimizer.step()
    scheduler.step()
    folder = training.save_epoch_checkpoint(*run, "run", 3)
    expected = {"latest_student.pt", "pytorch_model.bin", "latest_optimizer.pt", "latest_scheduler.pt", "config.json"}
    assert folder.name == "epoch_3"
    assert {file.name for file in folder.iterdir()} == expected
    other = training.initialize_model_and_optimizers("gpt2_micro", seed=1)
    training.load_epoch_checkpoint(folder, *other)
    assert_same(parameters(other[0]), parameters(model))
    assert torch.equal(other[1].state_dict()["state"][2]["exp_avg"], optimizer.state_dict()["state"][2]["exp_avg"])
    assert other[2].last_epoch == 1
    with pytest.raises(GptmapError, match="exists"):
        training.save_epoch_checkpoint(*run, "run", 3)


@pytest.mark.parametrize("name", ["quick.yaml", "quick", "runs/gpt2-d=text-f=quick-s=0/epoch_2", "gpt2-f=quick_ft"])
def test_finding_a_recipe(name):
    recipe = training.prepare_finetune_configs(name, ["optimizer.lr=1e-4", "model.cache_dir=cache"])
    assert recipe.optimizer.lr == 1e-4
    assert recipe.dataset.tokenizer == "base"
    assert recipe.dataset.cache_dir == "cache"
    assert recipe.run_folder == Path("runs/base-f=quick_ft")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["slow"], "quick"),
        (["quick", "optimizer.momentum=1"], "optimizer.momentum"),
        (["quick", "trainer.epochs=many"], "trainer.epochs"),
        (["quick", "trainer.epochs=0"], "at least 1"),
        (["quick", "trainer.name=rl"], "language_modeling or classification"),
        (["quick", "trainer.name=classification"], "JSON Lines"),
        (["quick", "dataset.train=absent.txt"], "absent.txt"),
        (["quick", "epochs"], "key=value"),
    ],
)
def test_bad_recipes(arguments, words):
    result = cli("finetune", *arguments)
    assert result.status == 2
    assert words in result.err


@pytest.mark.parametrize("config", [GPT2, GPTJ], ids=["gpt2", "gptj"])
def test_a_language_model_learns_from_a_popxl_checkpoint(config):
    gptmap.to_ipu(write_tokenizer(write_model(Path("source"), {**config, **BYTES})), "base", tp=2)
    folders, log = finetuned("trainer.gradient_checkpointing=true")
    assert [entry["epoch"] for entry in log] == [0, 1, 2]
    assert log[-1]["validation_loss"] < log[0]["validation_loss"] - 1
    succeeds(
        "to-ipu",
        folders[-1],
        "back",
        "--tp",
        4,
        "--optimizer",
        folders[-1] / "latest_optimizer.pt",
        "--patched-script",
    )
    assert gptmap.inspect("back").steps == log[-1]["step"]
    assert "earlier run" in cli("finetune", "quick").err


def test_a_classifier_learns_and_goes_to_the_ipu():
    write_tokenizer(write_model(Path("base"), {**GPT2, **BYTES}))
    rows = [{"text": letter * n, "text_pair": letter, "label": letter} for n in range(1, 30) for letter in "xy"]
    Path("rows.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    folders, log = finetuned("trainer.name=classification", "dataset.train=rows.jsonl", "dataset.validation=rows.jsonl")
    assert log[-1]["accuracy"] == 1
    checkpoint = gptmap.to_ipu(folders[-1], "ipu", tp=2).path
    config = json.loads((checkpoint / "gptmap.json").read_text())["config"]
    assert config["vocab_size"] == 260
    assert config["pad_token_id"] == 257
    assert config["id2label"] == {"0": "x", "1": "y"}
    assert gptmap.verify(checkpoint, folders[-1]).passed


@pytest.mark.parametrize(("flags", "flushes"), [([], True), (["--no-sync"], False)])
def test_epoch_folders_are_flushed_unless_that_is_turned_off(monkeypatch, flags, flushes):
    write_tokenizer(write_model(Path("base"), {**GPT2, **BYTES}))
    flushed = []
    monkeypatch.setattr("os.fsync", flushed.append)
    succeeds("finetune", "quick", "trainer.epochs=1", *flags)
    assert bool(flushed) is flushes


@pytest.mark.parametrize("output_dir", ["a-file", "a-file/runs"])
def test_an_output_that_cannot_be_written_is_refused_before_the_first_step(output_dir):
    write_tokenizer(write_model(Path("model"), {**GPT2, "vocab_size": 257}))
    Path("corpus.txt").write_text("the cat sat\n" * 30)
    Path("a-file").touch()
    Path("recipe.yaml").write_text("model: {source: model}\ndataset: {train: corpus.txt, max_length: 16}\n")
    result = cli("finetune", "recipe.yaml", f"trainer.output_dir={output_dir}", "trainer.initial_eval=true")
    assert result.status == 2
    assert result.out == ""
    assert "trainer.output_dir" in result.err


def test_labels_that_differ_only_in_case_or_spaces_are_refused():
    with pytest.raises(GptmapError, match="'Good' and 'good' and 'good '"):
        class_numbers(["good", "good ", "Good", "bad"], parse_config(GPT2, "it"))


def test_a_suffix_in_capitals_is_found_and_the_meta_device_is_refused():
    Path("quick.yaml").rename("r.YAML")
    write_tokenizer(write_model(Path("start"), {**GPT2, **BYTES}))
    result = cli("finetune", "r.YAML", "model.source=start", "trainer.device=meta")
    assert result.status == 2
    assert "trainer.device is meta" in result.err


def classifier_examples(rows, *overrides):
    write_tokenizer(write_model(Path("base"), {**GPT2, **BYTES, "n_positions": 256}))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ["dataset.train=rows.jsonl", "dataset.validation=rows.jsonl", "dataset.max_length=null"]
    recipe = training.prepare_finetune_configs("quick", ["trainer.name=classification", *data, *overrides])
    return training.get_finetuner(recipe).train_examples


def test_a_pair_is_whole_unless_the_recipe_cuts_it_and_then_keeps_both_texts():
    rows = [{"text": "a" * 150, "text_pair": "b" * 50, "label": 1.0}]
    ((whole, label),) = classifier_examples(rows)
    assert len(whole) == 202
    assert label == 1
    ((cut, _),) = classifier_examples(rows, "dataset.max_length=22")
    assert cut == [*whole[:10], *whole[150:161], whole[-1]]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"text": "a" * 256, "label": 0}, "Line 1 of rows.jsonl has 257 tokens"),
        ({"text": "cut \ud83d", "label": 0}, "Line 1 of rows.jsonl has half of a character"),
        ({"text": "a", "label": 0.5}, "has 0.5 under 'label'"),
        ({"text": "a", "label": 10**6}, "The label 1000000 would make"),
        ([{"text": "a", "label": 0}], "JSON Lines"),
    ],
)
def test_a_bad_record_is_named(row, words):
    with pytest.raises(GptmapError, match=words):
        classifier_examples([row])


def test_the_tokenizer_is_the_models_own():
    base = write_tokenizer(write_model(Path("base"), {**GPT2, **BYTES}))
    Path("text.txt").write_text("CAT " * 40)
    recipe = training.prepare_finetune_configs("quick")
    tokenizer = training.get_finetuner(recipe).tokenizer
    document = {**json.loads(tokenizer.backend_tokenizer.to_str()), "normalizer": {"type": "Lowercase"}}
    (base / "tokenizer.json").write_text(json.dumps(document))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokenizer.eos_token}
    (base / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8-sig")
    assert training.get_finetuner(recipe).train_examples[0].ids[:3] == tokenizer("cat").input_ids
    (base / "tokenizer.json").write_text("{")
    with pytest.raises(GptmapError, match=r"tokenizer\.json"):
        training.get_finetuner(recipe)


def test_an_epoch_whose_last_step_diverges_is_not_saved():
    write_tokenizer(write_model(Path("base"), {**GPT2, **BYTES}))
    with pytest.raises(GptmapError, match="not finite"):
        finetuned("optimizer.eps=0", "dataloader.batch_size=1000", "trainer.epochs=1", "lr_scheduler.warmup_steps=0")
    assert not list(Path("runs").rglob("epoch_*"))


def test_a_full_disk_is_reported():
    write_tokenizer(write_model(Path("base"), {**GPT2, **BYTES}))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        with pytest.raises(GptmapError, match="File too large"):
            finetuned()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(Path("runs").rglob("*.pt"))
