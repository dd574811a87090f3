"""Padding, new tokens, default layouts, and what a written folder holds."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmap
from gptmap.huggingface import folder_writer

from support import (
    GPT2,
    GPTJ,
    LAYOUTS,
    WTE,
    assert_refused,
    assert_same,
    exported,
    files,
    live_model,
    parameters,
    rounded,
    succeeds,
    variables,
    weights,
    write_model,
    write_tokenizer,
)

pytestmark = pytest.mark.any_stack
WORD = "transformer.embeddings.word.weight"


@pytest.mark.parametrize(
    ("layout", "pad_rows", "is_mean"),
    [
        ("gpt2-pretraining", None, True),
        ("gpt2-pretraining", "zero", False),
        ("gpt2-generation", None, True),
        ("gpt2-model", None, False),
        ("gpt2-model", "mean", True),
    ],
)
def test_padding_rows(gpt2, convert, layout, pad_rows, is_mean):
    found = variables(convert(gpt2, tp=4, layout=layout, pad_rows=pad_rows))
    mean = weights(GPT2)[WTE].astype(np.float16).astype(np.float64).mean(axis=0).astype(np.float16)
    found = {name.replace("transformer.", ""): array for name, array in found.items()}
    assert np.array_equal(found["embeddings.word.weight"].reshape(-1, 64)[131:], np.tile(mean * is_mean, (61, 1)))
    assert not found["embeddings.positional.weight"].reshape(-1, 64)[40:].any()


def test_gptj_head_is_padded_so_that_padding_is_never_chosen(convert):
    config = {**GPTJ, "vocab_size": 129}
    found = variables(convert(weights(config), config=config, tp=4))
    assert found["fwd.lm_head.head.bias"].shape == (4, 33)
    assert found["fwd.lm_head.head.bias"][3, 30:].tolist() == [-1e4] * 3
    assert not found["fwd.lm_head.head.weight"][3, :, 30:].any()


def test_one_shard_has_no_leading_axis_and_scalar_offsets(gpt2, convert):
    found = variables(convert(gpt2, tp=1, layout="gpt2-pretraining"))
    assert found[WORD].shape == (144, 64)
    assert found["head.loss.fwd.word_offset"].shape == ()


def test_new_tokens_follow_the_seed_and_not_the_degree(gpt2, convert):
    def new_rows(**options):
        return variables(convert(gpt2, layout="gpt2-classification", **options))[WORD].reshape(-1, 64)[131:134]

    assert np.array_equal(new_rows(tp=1), new_rows(tp=4, seed=42))
    assert not np.array_equal(new_rows(tp=4), new_rows(tp=4, seed=0))


@pytest.mark.parametrize(
    ("config", "architecture", "layout"),
    [
        (GPT2, "GPT2LMHeadModel", "gpt2-pretraining"),
        (GPT2, "GPT2Model", "gpt2-model"),
        (GPT2, "GPT2ForSequenceClassification", "gpt2-classification"),
        (GPTJ, "GPTJForCausalLM", "gptj-lm"),
        (GPTJ, "GPTJModel", "gptj-model"),
    ],
)
@pytest.mark.filterwarnings("ignore:The config is a classifier")
def test_default_layout_follows_the_config(convert, config, architecture, layout):
    tensors = {name: array for name, array in weights(config).items() if "LM" in architecture or "lm_head" not in name}
    checkpoint = convert(tensors, config={**config, "architectures": [architecture]}, tp=2)
    manifest = json.loads((checkpoint / "gptmap.json").read_text())
    assert manifest["layout"] == layout
    assert manifest["tp"] == 2
    assert manifest["dtype"] == "float16"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stock_session_loads_the_checkpoint_and_its_own_save_exports(convert, layout):
    config = LAYOUTS[layout]
    checkpoint = convert(weights(config), config=config, layout=layout, tp=2)
    session = gptmap.HostSession(config, layout=layout, tp=2)
    if "pretraining" in layout:
        session.add_session_state_info({"total_steps": 100})
    session.load_checkpoint(str(checkpoint), report_missing="error")
    assert session.session_state == ({"steps": 0, "total_steps": 0} if "pretraining" in layout else {"steps": 0})
    session.save_checkpoint("saved")
    assert_refused("to-hf", "saved", saying="--config")
    assert files(convert("saved", gptmap.to_hf, config=config)) == files(convert(checkpoint, gptmap.to_hf))


@pytest.mark.every_stack
@pytest.mark.parametrize("config", [GPT2, GPTJ], ids=["gpt2", "gptj"])
@pytest.mark.parametrize("file_format", ["safetensors", "bin"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_from_pretrained_loads_the_export(convert, monkeypatch, config, file_format, is_sharded):
    if is_sharded:
        monkeypatch.setattr(folder_writer, "SHARD_BYTES", 100_000)
    checkpoint = convert(weights(config), config=config, tp=4, dtype="float32")
    folder = convert(checkpoint, gptmap.to_hf, format=file_format)
    assert any(folder.glob("*.index.json")) == is_sharded
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_same(parameters(model), weights(config))
    ids = torch.arange(20)[None]
    assert torch.allclose(model.eval()(ids).logits, live_model(config)(ids).logits, atol=1e-6)
    assert files(convert(folder, tp=4, dtype="float32")) == files(checkpoint)


def test_export_keeps_the_dtype_unless_told(gpt2, convert):
    checkpoint = convert(gpt2, tp=2)
    halves = rounded(weights(GPT2))
    assert_same(exported(convert(checkpoint, gptmap.to_hf)), halves)
    assert_same(exported(convert(checkpoint, gptmap.to_hf, dtype="float32")), rounded(halves, "float32"))


def test_tokenizer_files_travel_both_ways(gpt2):
    succeeds("to-ipu", write_tokenizer(gpt2), "ipu", "--tp", 2)
    succeeds("reshard", "ipu", "ipu4", "--tp", 4)
    succeeds("to-hf", "ipu4", "hf")
    for name in ("vocab.json", "merges.txt"):
        assert Path("hf", name).read_bytes() == (gpt2 / name).read_bytes()


def test_layers_are_ordered_as_numbers(convert):
    config = {**GPT2, "n_layer": 12, "n_embd": 8}
    found = variables(convert(write_model(Path("deep"), config), tp=2, dtype="float32"))
    for layer in (2, 10):
        expected = weights(config)[f"transformer.h.{layer}.ln_2.bias"]
        assert np.array_equal(found[f"transformer.decoder.{layer}.feed_forward.ln_2.bias"], expected)
