"""Every refusal comes before the graph is compiled, and a dry run makes it too."""

from pathlib import Path

import pytest

import gptmap
from gptmap import GptmapError

from families import GPT2, weights
from launching import CONFIGS, Application, assert_trained, holds
from support import files, write_model, write_tokenizer

pytestmark = pytest.mark.any_stack


@pytest.fixture
def refused(probe):
    def check(saying, launch, *arguments, **options):
        before = sorted(Path().iterdir())
        compiled = probe.events.count("compile")
        for dry_run in (True, False):
            with pytest.raises(GptmapError, match=saying):
                launch(*arguments, **options, dry_run=dry_run)
        assert probe.events.count("compile") == compiled
        assert sorted(Path().iterdir()) == before

    return check


@pytest.mark.parametrize(
    ("arguments", "options", "saying"),
    [
        ("", {}, "neither save nor export"),
        ("--checkpoint.steps 5", {"export": "tuned"}, "no checkpoint.save"),
        ("--save wandb://run", {}, "only local"),
        ("--load wandb://run", {"trial": True}, "only local"),
        ("--load absent", {"trial": True}, "does not exist"),
        ("--save model/config.json/run", {}, "not a folder that can be written to"),
        ("--save tuned/run", {"export": "tuned"}, "in the export's folder"),
        ("", {"export": "popxl", "overwrite": True}, "no part of its checkpoint"),
        ("", {"export": "model", "overwrite": True}, "is the input"),
        ("", {"trial": True, "tp": 3}, "Degrees that fit"),
        ("", {"trial": True, "tp": None}, "Give the tensor-parallel degree"),
        ("", {"trial": True, "tp2": 2}, "only one degree"),
        ("", {"trial": True, "preset": "pod1"}, "The presets: pod16"),
        ("", {"trial": True, "prompt_format": "{prompt}"}, "reads no prompts"),
        ("--tensor_parallel 3", {"trial": True}, "Degrees that fit"),
        ("--heads 2", {"trial": True}, "model.attention.heads is 2"),
        ("--sequence_length 41", {"trial": True}, "40 positions"),
        ("--data_parallel 3", {"trial": True}, "do not divide the batch"),
    ],
)
def test_a_training_run_is_refused(arguments, options, saying, refused):
    refused(saying, Application("gpt2").train, *arguments.split(), **options)


def test_float16_is_checked_with_the_dtype_that_the_script_ends_up_with(refused):
    app = Application("gpt2")
    tensors = weights(CONFIGS["gpt2"])
    tensors["transformer.h.0.attn.c_attn.weight"] *= 1000
    large = write_model(Path("large"), CONFIGS["gpt2"], tensors)
    refused("Float16 overflows", app.train, "--precision", "float16", model=large, trial=True)
    app.train("--precision", "float32", model=large, dtype="float16", trial=True)


def test_a_tokenizer_must_be_there_and_fit(refused):
    app = Application("gpt2")
    small = write_model(Path("small"), GPT2)
    refused("needs a tokenizer", app.launch, "run_generative_inference.py", model=small)
    refused("257 tokens", app.launch, "run_generative_inference.py", model=write_tokenizer(small))


def test_a_random_score_head_is_not_validated(refused):
    refused("no score head", Application("gpt2").launch, "run_mnli_validation.py")


def test_an_inference_script_has_no_export(refused):
    refused("does not train", Application("gptj").launch, "run_validation.py", export="tuned")


@pytest.mark.parametrize(
    ("name", "arguments", "tp", "saying"),
    [
        ("llama", "", 1, "degree 1"),
        ("dolly", "", 1, "degree 1"),
        ("dolly", "--data_parallel 2", 2, "data_parallel is 1"),
        ("llama", "--micro_batch_size 2", 2, "one prompt at a time"),
        ("llama", "--use_cache true --precision float16", 2, "key-value cache"),
    ],
)
def test_what_a_pipeline_cannot_run_is_refused(name, arguments, tp, saying, refused):
    refused(saying, Application(name).launch, "run-inference.py", *arguments.split(), tp=tp)


def test_the_last_step_must_not_be_behind_the_run(refused):
    app = Application("gptj")
    (saved,) = app.train("--training.steps", 2, "--save", "run").checkpoints
    refused("goes on at step 3", app.train, "--training.steps", 2, "--load", saved, trial=True)
    refused("goes on at step 3", app.train, "--training.steps", 2, model=saved, trial=True)
    app.train("--training.steps", 0, model=saved, optimizer="fresh", export="tuned")
    assert_trained("tuned", app.model, steps=4)


def test_a_change_that_the_script_makes_later_is_checked_before_compiling(probe):
    app = Application("gpt2")
    app.edit("run_generative_inference.py", "sequence_length = 12", "sequence_length = 41")
    with pytest.raises(GptmapError, match="40 positions"):
        app.launch("run_generative_inference.py")
    assert probe.events == []


def test_a_new_mapped_folder_is_filled_and_can_be_trained_on_in_place():
    app = Application("gpt3")
    (saved,) = app.train("--memmap_dir", "mapped", "--save", "run").checkpoints
    assert_trained("mapped", app.model, steps=2)
    assert_trained(saved, app.model, steps=2)
    app.train("--memmap_dir", "mapped", "--training.steps", 2, model="mapped", export="tuned")
    assert_trained("tuned", app.model, steps=3)
    app.train("--load", saved, "--training.steps", 2, export="loaded")  # whose files the session's own method skips
    assert_trained("loaded", app.model, steps=3)


@pytest.mark.filterwarnings("ignore:The QKV bias")
def test_a_mapped_folder_is_neither_overwritten_nor_misread(refused):
    app = Application("gpt3")
    gptmap.to_ipu(app.model, "mapped", tp=2, tp2=2, dtype="float32", memmap=True)
    before = files(Path("mapped"))
    as_mapped = ("--memmap_dir", "mapped")
    refused("would overwrite", app.train, *as_mapped, trial=True)
    refused("for the corrected graph", app.train, *as_mapped, model="mapped", trial=True)
    stock = {"model": "mapped", "skip_mend": "qkv-bias-grouping", "trial": True}
    refused("float16", app.train, *as_mapped, dtype="float16", **stock)
    refused("degree 4 x 1", app.train, *as_mapped, tp=4, tp2=1, **stock)
    assert files(Path("mapped")) == before
    app.train(*as_mapped, **stock)


def test_bloom_maps_a_folder_with_the_sequence_length_that_it_was_written_for(probe, refused, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: exit(0))
    app = Application("bloom")
    app.launch("run_inference.py", "--memmap_dir", "mapped")
    app.launch("run_inference.py", "--memmap_dir", "mapped", model="mapped", sequence_length=None)
    assert holds(probe.sessions[1], app.model)
    refused(
        "sequence length", app.launch, "run_inference.py", "--memmap_dir", "mapped", model="mapped", sequence_length=8
    )


def test_gptj_needs_two_ipus(refused):
    app = Application("gptj")
    refused("single IPU", app.train, tp=1, trial=True)
    refused("degree 1", app.launch, "run_validation.py", tp=1)
    app.train("--data_parallel", 2, tp=1, trial=True)


def test_no_earlier_checkpoint_is_saved_over(refused):
    app = Application("gpt2")
    (saved,) = app.train("--save", "run").checkpoints
    refused("would save over .*run_train_step_1", app.train, "--save", "run")
    refused("which it starts from", app.train, "--save", "run", model=saved, optimizer="fresh", overwrite=True)
    refused("which it starts from", app.launch, "run_mnli_finetuning.py", "--save", app.model, overwrite=True)
    app.train("--save", "run", "--load", saved, "--training.steps", 2)


def test_steps_are_counted_in_updates_with_several_device_iterations(refused, capsys):
    app = Application("gpt2")
    (saved,) = app.train("--save", "run", "--training.steps", 3).checkpoints  # after four updates
    refused("goes on at step 4", app.train, "--device_iterations", 2, "--training.steps", 2, model=saved, trial=True)
    app.train("--device_iterations", 2, "--training.steps", 7, model=saved, trial=True, dry_run=True)
    assert "from step 4 to step 8" in capsys.readouterr().err


def test_a_script_that_fails_before_it_builds_leaves_no_mapped_folder():
    app = Application("gpt3")
    app.edit("run_pretraining.py", "    session = ", "    raise ValueError('No data.')\n    session = ")
    with pytest.raises(ValueError, match="No data"):
        app.train("--memmap_dir", "mapped", trial=True)
    assert not Path("mapped").exists()
