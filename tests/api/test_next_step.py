"""What a command writes by default serves the step that its user takes next."""

from pathlib import Path

import pytest

import gptmap
from gptmap import HostSession

from families import BLOOM, GPT2, GPTJ, LLAMA
from support import PATCHED, assert_refused, succeeds, write_config, write_model


@pytest.mark.parametrize("function", [gptmap.to_ipu, gptmap.init])
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_default_gpt2_checkpoint_loads_whole_into_pretraining(gpt2, convert, function, has_optimizer):
    options = {"optimizer": "fresh", **PATCHED} if has_optimizer else {}
    checkpoint = convert(gpt2, function, tp=2, **options)
    session = HostSession(GPT2, tp=2, layout="gpt2-pretraining", optimizer=has_optimizer)
    session.add_session_state_info({"total_steps": 0})
    session.load_checkpoint(str(checkpoint), report_missing="error")
    assert gptmap.diff(checkpoint, session).equal


def test_a_host_session_trains_by_default_and_a_plan_infers():
    assert gptmap.inspect(HostSession(GPT2)).layout == "gpt2-pretraining"
    assert gptmap.plan(GPT2).layout == "gpt2-generation"
    assert gptmap.plan(GPT2, training=True).layout == "gpt2-pretraining"


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (GPT2, [], "run_pretraining.py"),
        (GPT2, ["--tp2", 2, "--memmap"], "run_pretraining.py"),
        (GPT2, ["--layout", "gpt2-classification"], "run_mnli_finetuning.py or run_mnli_validation.py"),
        (GPT2, ["--layout", "gpt2-generation"], "None of Graphcore's scripts"),
        (GPTJ, [], "run_validation.py"),
        (LLAMA, [], "None of Graphcore's scripts"),
        (BLOOM, [], "None of Graphcore's scripts"),
        (BLOOM, ["--memmap", "--sequence-length", 8], "run_inference.py"),
    ],
)
def test_a_conversion_names_the_scripts_that_take_it(config, options, words):
    assert words in succeeds("init", write_config(Path("model"), config), "out", "--tp", 2, *options).out
    assert "script" not in succeeds("to-hf", "out", "back").out


def test_a_patched_script_and_an_adapted_graph_are_two_statements():
    relu = write_model(Path("relu"), {**GPT2, "activation_function": "relu"})
    options = ["--tp", 2, "--optimizer", "fresh"]
    assert_refused("to-ipu", relu, *options, "--patched-script", saying="activation_function")
    assert_refused("to-ipu", relu, *options, "--allow-config-mismatch", saying="--patched-script")
    succeeds("to-ipu", relu, "out", *options, "--allow-config-mismatch", "--patched-script")
