"""`inspect --values`."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptmap

from families import BLOOM, FAMILIES, GPT2, GPTJ, LAYOUTS, LLAMA, weights
from support import PATCHED, cli, put_variable, succeeds, variables, write_model

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The stock")]
QKV = "transformer.decoder.1.attention.heads.qkv.weight"
EMBEDDING = "transformer.embeddings.word.weight"


def put(checkpoint, name, index, value):
    array = variables(checkpoint)[name]
    array[index] = value
    put_variable(checkpoint, name, array)


def health(checkpoint):
    return {entry.name: entry for entry in gptmap.inspect(checkpoint, values=True).values}


@pytest.fixture
def run(gpt2, convert):
    return convert(gpt2, tp=4, layout="gpt2-pretraining", optimizer="fresh", **PATCHED)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("config", "options"),
    [
        *(({**config, "vocab_size": 131}, {"layout": layout}) for layout, config in LAYOUTS.items()),
        (GPT2, {"layout": "gpt2-pretraining", "pad_rows": "zero"}),
        (GPT2, {"tp2": 2, "graph": "stock", "optimizer": "fresh", "dp": 2, **PATCHED}),
        (GPTJ, {"quantize_group": 16}),
        ({**BLOOM, "vocab_size": 131}, {"tp2": 2, "memmap": True, "sequence_length": 8}),
    ],
)
@pytest.mark.filterwarnings("ignore:The QKV bias of")
def test_a_fresh_checkpoint_is_healthy_and_has_no_drift(config, options, dtype, convert):
    checkpoint = convert(write_model(Path("model"), config), tp=4, dtype=dtype, **options)
    report = json.loads(succeeds("inspect", checkpoint, "--values", "--json").out)
    assert report["faults"] == []
    assert {entry["padding_drift"] for entry in report["values"]} == {None, 0}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fault_is_named_with_its_shards(family, convert):
    checkpoint = convert(write_model(Path("model"), FAMILIES[family]), tp=4)
    name = next(name for name in variables(checkpoint) if name.endswith("decoder.1.attention.output.weight"))
    put(checkpoint, name, (1, 0, slice(2)), np.nan)
    put(checkpoint, name, (3, -1, -1), -np.inf)
    succeeds("inspect", checkpoint)
    result = cli("inspect", checkpoint, "--values")
    assert result.status == 1
    assert f"{name} has 2 NaN and 1 infinite values, in shards 1, 3." in result.out


def test_a_hugging_face_model_has_no_shards():
    tensors = weights(GPT2)
    tensors["transformer.ln_f.bias"][3] = np.nan
    result = cli("inspect", write_model(Path("model"), GPT2, tensors), "--values")
    assert result.status == 1
    assert "transformer.ln_f.bias has 1 NaN value.\n" in result.out


def test_headroom(run):
    put(run, f"fwd.{QKV}", (2, 0, 0), -16376)
    entry = health(run)[f"fwd.{QKV}"]
    assert entry.largest == 16376
    assert entry.headroom == 4
    assert " 4x" in succeeds("inspect", run, "--values").out


def test_only_a_second_moment_may_not_be_negative(run):
    put(run, f"optim.{QKV}.first_order", (2, 0, 0), -1)
    put(run, f"optim.{QKV}.second_order", (2, 0, 0), -0.0)
    succeeds("inspect", run, "--values")
    put(run, f"optim.{QKV}.second_order", (2, 0, 0), -1e-30)
    result = cli("inspect", run, "--values")
    assert result.status == 1
    assert f"optim.{QKV}.second_order has 1 negative value, in shard 2." in result.out


def test_moments_are_dead_only_after_training_and_outside_the_padding(run):
    moment = f"optim.{EMBEDDING}.second_order"
    assert health(run)[moment].dead is None
    for name in variables(run):
        if name.endswith(".step"):
            put_variable(run, name, np.float32(7))
    put(run, moment, 0, 1)
    rows_of_a_shard = variables(run)[moment].shape[1]
    assert health(run)[moment].dead == (131 - rows_of_a_shard) * 64
    assert "dead" in succeeds("inspect", run, "--values").out


def test_padding_that_has_drifted(gpt2, convert):
    checkpoint = convert(gpt2, tp=4, pad_rows="zero")
    put(checkpoint, EMBEDDING, (0, 0, 0), 9)  # a real token's
    assert health(checkpoint)[EMBEDDING].padding_drift == 0
    put(checkpoint, "transformer.embeddings.positional.weight", (3, -1, 5), -0.25)
    assert health(checkpoint)["transformer.embeddings.positional.weight"].padding_drift == 0.25
    assert "0.25" in succeeds("inspect", checkpoint, "--values").out


def test_a_checkpoint_without_a_config_is_checked_too(run):
    (run / "gptmap.json").unlink()
    put(run, f"fwd.{QKV}", (2, 0, 0), np.inf)
    assert "in shard 2" in cli("inspect", run, "--values").out


@pytest.mark.parametrize(
    ("config", "options"),
    [({**GPTJ, "n_layer": 12}, {"optimizer": "fresh"}), ({**LLAMA, "num_hidden_layers": 12}, {})],
)
def test_a_deep_models_layers_share_their_rows(config, options, convert):
    checkpoint = convert(write_model(Path("model"), config), tp=2, **options)
    put(checkpoint, "fwd.transformer.decoder.7.attention.output.weight", (0, 0, 0), 8188)
    lines = succeeds("inspect", checkpoint, "--values").out.splitlines()
    assert len(lines) < 80
    assert max(map(len, lines)) <= 100
    row = next(line for line in lines if "decoder.{0-11}.attention.output.weight" in line)
    assert row.split()[-1] == "8x"


@pytest.mark.every_stack
def test_a_negative_step_count_is_not_healthy(run):
    for name in variables(run):
        if name.endswith(".step"):
            put_variable(run, name, np.float32(-1))
    assert cli("inspect", run, "--values").status == 1


@pytest.mark.parametrize(
    ("config", "name"), [(GPT2, "transformer.embeddings.word.offset"), (BLOOM, "transformer.decoder.1.attention.alibi")]
)
def test_a_wrong_offset_or_constant_is_a_fault(convert, config, name):
    checkpoint = convert(weights(config), config=config, tp=2)
    put(checkpoint, name, 1, 3)
    (fault,) = gptmap.inspect(checkpoint, values=True).faults
    assert fault.startswith(name)


def test_a_tie_that_the_tensors_deny_is_a_fault():
    source = write_model(Path("model"), {**LLAMA, "tie_word_embeddings": True}, weights(LLAMA))
    (fault,) = gptmap.inspect(source, values=True).faults
    assert "tied" in fault
