"""What a command writes by default serves the step that its user takes next."""

from pathlib import Path

import pytest
import torch

import gptmap
import gptmap.training
from gptmap import HostSession

from families import BLOOM, GPT2, GPTJ, LLAMA
from support import PATCHED, assert_refused, live_model, succeeds, write_config, write_model

IDS = torch.arange(1, 9)[None]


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


def stepped(model, **settings):
    """An AdamW that has made one step."""
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    return optimizer


def test_a_model_that_is_exported_with_its_optimizer_survives_a_step(convert):
    model = live_model(GPTJ)
    checkpoint = convert(model, tp=2, optimizer=stepped(model))
    export = convert(checkpoint, gptmap.to_hf, optimizer=True, format="bin")
    model = type(model).from_pretrained(export, torch_dtype="auto")
    optimizer = gptmap.training.initialize_optimizer(model)
    optimizer.load_state_dict(torch.load(export / "optimizer.pt"))
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    assert model.dtype == torch.float32
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(("moments", "expected"), [(torch.float32, "float32"), (torch.bfloat16, "bfloat16")])
def test_like_keeps_a_narrow_dtype_only_if_the_runs_moments_had_it(convert, moments, expected):
    model = live_model(GPTJ)
    state = stepped(model).state_dict()
    for own in state["state"].values():
        own.update({key: own[key].to(moments) for key in ("exp_avg", "exp_avg_sq")})
    model.bfloat16().save_pretrained("run")
    torch.save(state, "run/optimizer.pt")
    export = convert(convert("run", tp=2, optimizer="run"), gptmap.to_hf, like="run")
    assert gptmap.inspect(export).dtype == expected
