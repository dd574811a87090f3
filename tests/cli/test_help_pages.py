"""Help, printed results, and what need not be said twice."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml

import gptmap
from gptmap import HostSession

from families import GPT2, LLAMA, weights
from support import cli, flags, live_model, logits, succeeds, write_model, write_tokenizer


@pytest.mark.parametrize("command", flags())
def test_help_starts_with_an_example_and_has_every_flag(command):
    text = succeeds(command, "--help").out
    assert text.split("\n\n")[1].startswith(f"Examples:\n  gptmap {command} ")
    assert [flag for flag in flags()[command] if flag.startswith("--") and f"  {flag}" not in text] == []
    assert ("gptj-lm, gptj-model" in text) == ("--layout" in flags()[command])


def test_options_and_commands_are_grouped():
    titles = [line for line in succeeds("to-ipu", "--help").out.splitlines() if line.startswith("The ")]
    assert titles == ["The model:", "The sharding:", "The application:", "The output:"]
    assert "Checking:\n  verify" in succeeds("--help").out


def test_a_result_prints_as_its_command_does(gpt2, convert):
    other = convert(GPT2, gptmap.init, tp=2)
    results = {
        ("plan", gpt2): gptmap.plan(gpt2),
        ("inspect", other, "--values"): gptmap.inspect(other, values=True),
        ("diff", gpt2, other): gptmap.diff(gpt2, other),
        ("verify", other, gpt2): gptmap.verify(other, gpt2),
        ("to-ipu", gpt2, "x" * 200, "--tp", 2, "--dry-run"): gptmap.to_ipu(gpt2, "x" * 200, tp=2, dry_run=True),
    }
    for command, result in results.items():
        assert f"{result}\n" == cli(*command).out
    for shown in map(repr, [*results.values(), HostSession(GPT2)]):
        assert len(shown) <= 200
        assert "\n" not in shown


def test_a_host_session_brings_its_config_and_a_live_tokenizer_is_taken(convert):
    config = {**GPT2, "vocab_size": 257}
    session = HostSession(config, tp=2)
    tensors = weights(config)
    gptmap.load_into(session, tensors, config={**config, "n_head": 2})
    tokenizer = transformers.GPT2TokenizerFast.from_pretrained(write_tokenizer(write_model(Path("model"), config)))
    export = convert(session, gptmap.to_hf, tokenizer=tokenizer)
    assert gptmap.inspect(export).heads == 2
    assert (export / "tokenizer.json").exists()
    assert gptmap.verify(session, tensors).passed
    assert gptmap.diff(session, tensors).equal
    assert gptmap.to_state_dict(session).keys() >= tensors.keys()


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_live_peft_model_is_taken(convert, is_merged):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(live_model(LLAMA), settings)
    with torch.no_grad():
        model.lm_head.modules_to_save["default"].weight += 0.1
    expected = logits(model)
    if is_merged:
        model.merge_adapter()
    export = convert(convert(model, tp=2, dtype=torch.float32), gptmap.to_hf, dtype=np.float32)
    assert np.abs(logits(export) - expected).max() < 1e-4


def test_progress_true_shows_a_bar(gpt2, capsys):
    gptmap.to_ipu(gpt2, "out", tp=2, progress=True)
    assert "kB" in capsys.readouterr().err


def test_a_presets_name_stays_the_same_text(gpt2):
    printed = succeeds("plan", gpt2, "--tp", 2, "--yaml", "--name", "a\u2028b").out
    assert list(yaml.safe_load(printed)["release"]) == ["a\u2028b"]


def test_plan_gives_each_degree_its_largest_attention_degree():
    smol = {**LLAMA, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    cuts = [(degree.tp, degree.attention_tp) for degree in gptmap.plan(smol).degrees]
    assert cuts[:6] == [(1, 1), (2, 1), (3, 3), (4, 1), (6, 3), (8, 1)]
