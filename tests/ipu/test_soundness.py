"""A checkpoint that is stale, mixed or larger than its config is refused, and opens with `salvage`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
import gptmap.gpt2
from gptmap import GptmapError, GptmapWarning, HostSession

from families import GPT2, GPTJ, weights
from support import (
    PATCHED,
    WTE,
    assert_refused,
    assert_same,
    blank_model,
    cli,
    exported,
    live_model,
    manifest,
    parameters,
    put_variable,
    session_arrays,
    succeeds,
    variables,
    write_config,
    write_tokenizer,
)

pytestmark = pytest.mark.any_stack

FLOAT32 = {"tp": 2, "dtype": "float32"}


def assert_needs_salvage(checkpoint, config, saying, **session_form):
    """Returns the export's tensors."""
    for command in ("to-hf", "reshard"):
        assert_refused(command, checkpoint, "--config", config, saying=[saying, "--salvage"])
        assert saying in succeeds(command, checkpoint, command, "--config", config, "--salvage").err
    session = HostSession(config, **session_form)
    for read in (gptmap.to_state_dict, lambda source, **options: gptmap.load_into(session, source, **options)):
        with pytest.raises(GptmapError, match=f"(?s){saying}.*salvage=True"):
            read(checkpoint, config=config)
        with pytest.warns(GptmapWarning, match=saying):
            read(checkpoint, config=config, salvage=True)
    assert saying in " ".join(gptmap.verify(checkpoint, "to-hf").failures)
    assert saying not in " ".join(gptmap.verify(checkpoint, "to-hf", salvage=True).failures)
    succeeds("inspect", checkpoint, "--config", config)
    assert saying in " ".join(gptmap.inspect(checkpoint, config=config, values=True).faults)
    succeeds("diff", checkpoint, "to-hf")
    return exported(Path("to-hf"))


def mapped_and_trained(source, convert, dp):
    folder = convert(source, tp=2, tp2=2, dp=dp, graph="corrected", memmap=True, optimizer="fresh", dtype="float32")
    succeeds("to-hf", folder, "untrained")
    for file in folder.glob("*.step.npy"):
        np.float32(3).tofile(file)
    return folder


def test_a_mapped_folder_that_a_data_parallel_run_has_trained(gpt2, convert):
    folder = mapped_and_trained(gpt2, convert, dp=2)
    form = {"layout": "gpt2-pretraining", "optimizer": True}
    assert_same(assert_needs_salvage(folder, gpt2, "stale", **form), weights(GPT2))


def test_without_data_parallelism_every_file_is_mapped(gpt2, convert):
    assert "stale" not in succeeds("to-hf", mapped_and_trained(gpt2, convert, dp=1), "trained").err


def with_steps(checkpoint, steps_of):
    for name in variables(checkpoint):
        if name.endswith(".step"):
            put_variable(checkpoint, name, np.float32(steps_of(name)))
    return checkpoint


@pytest.mark.parametrize("older", [0, 3])
@pytest.mark.parametrize("part", ["decoder.0.", "decoder.1.ln_1.bias", "lm_head.head.weight"])
def test_a_mixture_of_two_saves(gptj, convert, part, older):
    checkpoint = with_steps(convert(gptj, optimizer="fresh", **FLOAT32), lambda name: older if part in name else 8)
    assert_same(assert_needs_salvage(checkpoint, gptj, f"differ: {older}, 8", optimizer=True), weights(GPTJ))
    result = cli("inspect", checkpoint, "--values")
    assert result.status == 1
    assert "two saves" in result.out
    assert "two saves" in gptmap.inspect("reshard", values=True).faults[0]


@pytest.mark.parametrize("late", ["score", "bias"])
def test_a_score_head_or_all_biases_may_have_joined_later(gpt2, convert, late):
    checkpoint = convert(gpt2, tp=2, layout="gpt2-classification", optimizer="fresh", patched_script=True)
    succeeds("to-hf", with_steps(checkpoint, lambda name: 3 if late in name else 8), "out")
    assert_refused("to-hf", with_steps(checkpoint, lambda name: 9 if late in name else 8), saying="step counts")


def saved(config, convert, **options):
    """As a session saves it."""
    checkpoint = convert(weights(config), config=config, **FLOAT32, **options)
    (checkpoint / "gptmap.json").unlink()
    return checkpoint


@pytest.mark.parametrize(
    ("config", "grown"),
    [
        (GPT2, {"vocab_size": 200}),
        (GPT2, {"vocab_size": 161}),
        (GPT2, {"n_positions": 90}),
        (GPTJ, {"vocab_size": 140}),
    ],
)
def test_trained_rows_beyond_the_config(convert, config, grown):
    larger = {**config, **grown}
    folder = write_config(Path("config"), config)
    found = assert_needs_salvage(saved(larger, convert), folder, "trained rows")
    expected = weights(larger)
    assert_same(found, {name: expected[name][: len(array)] for name, array in weights(config).items()})


@pytest.mark.parametrize(("noise", "is_padding"), [(0, True), (0.009, True), (0.011, False)])
@pytest.mark.parametrize("pad_rows", ["mean", "zero"])
def test_further_rows_are_padding_below_a_tenth_of_the_real_rows_spread(gpt2, noise, is_padding, pad_rows):
    session = HostSession(GPT2, vocab_size=400, **FLOAT32)
    gptmap.load_into(session, gpt2, pad_rows=pad_rows)
    variable = session.state.transformer.embeddings.word.weight
    table = session.get_tensor_data(variable).copy()
    rows = table.reshape(-1, 64)
    rows[131:160] = 99  # the config's own padding may hold anything
    rows[160:] += np.random.RandomState(0).normal(0, noise, rows[160:].shape)
    session.write_variable_data(variable, table)
    session.save_checkpoint("saved")
    assert (cli("to-hf", "saved", "out", "--config", gpt2).status == 0) == is_padding


def test_padding_of_both_kinds_is_padding(gpt2, convert):
    checkpoint = saved({**GPT2, "vocab_size": 250}, convert)
    name = "transformer.embeddings.word.weight"
    table = variables(checkpoint)[name]
    rows = table.reshape(-1, 64)
    rows += 1
    rows[131:200] = rows[:131].mean(axis=0)
    rows[200:] = 0
    put_variable(checkpoint, name, table)
    succeeds("to-hf", checkpoint, "out", "--config", gpt2)


def test_the_drop_in_keeps_trained_rows_too():
    larger = {**GPT2, "vocab_size": 200}
    session = HostSession(larger, **FLOAT32)
    model = blank_model(GPT2)
    gptmap.load_into(session, weights(larger), config=larger)
    with pytest.raises(GptmapError, match="trained rows"):
        gptmap.gpt2.load_lm_to_hf(session, model)
    with pytest.warns(GptmapWarning, match="trained rows"):
        gptmap.gpt2.load_lm_to_hf(session, model, salvage=True)
    assert np.array_equal(parameters(model)[WTE], weights(larger)[WTE][:131])


def test_tokens_that_the_tokenizer_names_are_no_padding(convert):
    config = {**GPT2, "vocab_size": 250}
    checkpoint = saved({**GPT2, "vocab_size": 256}, convert)
    folder = write_tokenizer(write_config(Path("config"), config))
    assert_refused("to-hf", checkpoint, "--config", folder, saying=["257 tokens", "--salvage"])
    recorded = convert(weights(config), config=config, tp=2)
    assert_refused("to-hf", recorded, "--tokenizer", folder, saying=["257 tokens", "--salvage"])
    succeeds("to-hf", recorded, "out", "--tokenizer", folder, "--salvage")
    assert Path("out/vocab.json").read_bytes() == (folder / "vocab.json").read_bytes()


def test_a_mapped_runs_own_moments_do_not_hide_its_weights_from_the_scripts(gpt2, convert):
    folder = convert(gpt2, tp=2, tp2=2, graph="corrected", memmap=True)
    with_moments = convert(gpt2, tp=2, tp2=2, graph="corrected", memmap=True, optimizer="fresh")
    for file in with_moments.glob("*.optim.*"):
        shutil.copy(file, folder)
    assert_refused("reshard", folder, saying=["session.state", "--drop-optimizer"])
    succeeds("reshard", folder, "weights", "--drop-optimizer")
    succeeds("reshard", with_moments, "asked-for")


def test_rows_that_a_session_has_trained_and_saved_beside_gptmap_json(gpt2, convert):
    larger = {**GPT2, "vocab_size": 200}
    checkpoint = convert(weights(larger), config=larger, **FLOAT32)
    record = manifest(checkpoint)
    record["config"]["vocab_size"] = 131
    (checkpoint / "gptmap.json").write_text(json.dumps(record))
    assert_refused("to-hf", checkpoint, saying="trained rows")
    assert_same(exported(convert(checkpoint, gptmap.to_hf, config=larger)), weights(larger))


def test_a_weight_that_was_frozen_for_a_while_is_no_mixture(convert):
    model = live_model(GPTJ)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.arange(8)[None]
    for is_trained in (False, True):
        model.transformer.wte.requires_grad_(is_trained)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    succeeds("to-hf", convert(model, tp=2, optimizer=optimizer), "out", "--optimizer")


def test_fresh_state_is_for_a_score_head_that_the_session_keeps_too(gpt2, convert):
    form = {"tp": 2, "layout": "gpt2-classification"}
    session = HostSession(GPT2, optimizer=True, **form)
    session.load_checkpoint(str(with_steps(convert(gpt2, optimizer="fresh", **form, **PATCHED), lambda name: 8)))
    gptmap.load_into(session, gpt2, optimizer="fresh")
    assert {float(array) for name, array in session_arrays(session).items() if name.endswith(".step")} == {0}
