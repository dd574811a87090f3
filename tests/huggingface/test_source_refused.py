"""Input that must be refused: exit status 2, a message that names the cause, and nothing written."""

import json
import os
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
from gptmap import GptmapError, HostSession, limits

from support import (
    GPT2,
    GPTJ,
    WTE,
    application,
    assert_refused,
    cli,
    live_model,
    put_variable,
    succeeds,
    torch_weights,
    variables,
    weights,
    write_config,
    write_model,
)

pytestmark = pytest.mark.any_stack
FC = "transformer.h.1.mlp.c_fc.weight"


def refuses(saying, *options, config=GPT2, base=None, drop=(), add=None):
    tensors = {name: x for name, x in {**weights(base or config), **(add or {})}.items() if name not in drop}
    assert_refused("to-ipu", write_model(Path("model"), config, tensors), "--tp", 2, *options, saying=saying)


def test_one_report_has_every_problem(convert):
    tensors = {**weights(GPT2), "h.0.attn.c_attn.bias.extra": np.ones(3), FC: np.ones((64, 8), np.float32)}
    del tensors["transformer.h.0.attn.c_attn.bias"]  # its name contains that of the mask
    with pytest.raises(KeyError) as caught:
        convert(tensors, config=GPT2, tp=2)
    assert isinstance(caught.value, GptmapError)
    assert caught.value.missing == ("transformer.h.0.attn.c_attn.bias",)
    assert caught.value.unknown == ("h.0.attn.c_attn.bias.extra",)
    assert f"{FC} is (64, 8), expected (64, 256)" in str(caught.value)


def test_a_long_report_is_folded():
    empty = {name: np.zeros(0, np.float32) for name in weights(GPT2)}
    refuses(["ZeRO-3", "h.{0-1}.mlp.c_fc.weight is (0,)"], add=empty)


@pytest.mark.parametrize("layers", [1, 3])
def test_another_number_of_layers(layers):
    refuses(f"config has {layers} layers and the weights have 2", config={**GPT2, "n_layer": layers}, base=GPT2)


def test_a_degree_that_does_not_divide_the_heads(gpt2):
    assert_refused("to-ipu", gpt2, "--tp", 3, saying="Degrees that fit: 1, 2, 4.")


def test_embedding_and_head_of_different_heights():
    refuses("132 rows and the head has 140", config=GPTJ, add={"lm_head.weight": np.ones((140, 64), np.float32)})


def test_an_untied_gpt2_head_goes_only_into_a_headless_layout():
    refuses("tied", add={"lm_head.weight": weights(GPT2)[WTE] + np.float32(1e-6)})
    succeeds("to-ipu", "model", "out", "--tp", 2, "--layout", "gpt2-model")
    model = live_model(GPT2)
    model.lm_head.weight = torch.nn.Parameter(torch.ones(131, 64))
    with pytest.raises(GptmapError, match="tied"):
        gptmap.gpt2.hf_mapping_lm_tp(application(GPT2), HostSession(GPT2, tp=4), model)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("scale_attn_by_inverse_layer_idx", True),
        ("scale_attn_weights", False),
        ("add_cross_attention", True),
        ("pruned_heads", {"0": [1]}),
        ("activation_function", "relu"),
        ("layer_norm_epsilon", 1e-6),
    ],
)
def test_other_arithmetic(field, value):
    refuses([field, "--allow-config-mismatch"], config={**GPT2, field: value})
    assert field in succeeds("to-ipu", "model", "out", "--tp", 2, "--allow-config-mismatch").err
    model = live_model(GPT2)
    setattr(model.config, field, value)
    with pytest.raises(GptmapError, match=field):
        gptmap.gpt2.hf_mapping_lm_tp(application(GPT2), HostSession(GPT2, tp=4), model)


@pytest.mark.parametrize(("value", "words"), [(np.nan, "NaN"), (-np.inf, "infinity"), (65520, "--dtype float32")])
def test_values_that_the_dtype_cannot_hold(value, words):
    matrix = weights(GPT2)[FC]
    matrix[-1, -1] = value
    refuses([FC, words], add={FC: matrix})
    assert cli("to-ipu", "model", "out", "--tp", 2, "--dtype", "float32").status == (0 if value == 65520 else 2)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git-LFS"),
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>502</html>", "HTML"),
    ],
)
def test_failed_downloads(gpt2, name, content, words):
    if name != "config.json":
        (gpt2 / "model.safetensors").unlink()
    (gpt2 / name).write_bytes(content)
    assert_refused("to-ipu", gpt2, "--tp", 2, saying=[name, words])


@pytest.mark.parametrize(
    ("shard", "words"),
    [("absent.safetensors", "absent"), ("../gpt2/model.safetensors", "outside"), ("/x.bin", "outside")],
)
def test_an_index_with_a_bad_shard(gpt2, shard, words):
    folder = write_config(Path("indexed"), GPT2)
    index = {"weight_map": dict.fromkeys(weights(GPT2), shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused("to-ipu", folder, "--tp", 2, saying=[shard, words])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("h.0.attn.c_attn.lora_A.weight", "Merge"),
        ("h.0.mlp.c_fc.qweight", "Dequantise"),
        ("h.0.mlp.c_fc.SCB", "Dequantise"),
    ],
)
def test_adapters_and_quantised_weights(name, words):
    refuses([name, words], add={name: np.ones(4, np.float32)})


@pytest.mark.parametrize("damage", [lambda whole: whole[:-500], lambda whole: whole[:-26] + b"\2" + whole[-25:]])
def test_a_damaged_torch_archive_is_called_that(damage):
    path = write_config(Path("model"), GPT2) / "pytorch_model.bin"
    torch.save(torch_weights(GPT2), path)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused("to-ipu", "model", "--tp", 2, saying="pytorch_model.bin is truncated or corrupt")


def test_an_adapter_alone(gpt2):
    (gpt2 / "model.safetensors").rename(gpt2 / "adapter_model.safetensors")
    assert_refused("to-ipu", gpt2, "--tp", 2, saying=["PEFT", "adapter_config.json"])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_is_never_run(is_zip):
    path = write_config(Path("model"), GPT2) / "pytorch_model.bin"
    torch.save({"model": torch_weights(GPT2), "args": MakesAFolder()}, path, _use_new_zipfile_serialization=is_zip)
    with pytest.warns(gptmap.GptmapWarning, match="mkdir"):
        gptmap.to_ipu("model", "ipu", tp=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize("model_type", ["gpt_neo", "qwen3"])
def test_another_architecture(model_type):
    refuses([model_type, "GPT-2", "GPT-J"], config={**GPT2, "model_type": model_type}, base=GPT2)


@pytest.mark.parametrize(
    ("field", "value"), [("n_layer", "2"), ("n_head", 2.5), ("vocab_size", np.nan), ("attn_pdrop", "n/a")]
)
def test_a_config_value_of_the_wrong_kind(field, value):
    refuses(f"{field} in model/config.json is {value!r}", config={**GPT2, field: value}, base=GPT2)


def test_ambiguous_sources():
    refuses("are both wte.weight", add={"wte.weight": weights(GPT2)[WTE]})
    folder = write_config(Path("two"), GPT2)
    for name in ("best.pt", "last.pt"):
        torch.save({"model": torch_weights(GPT2), "state_dict": {}}, folder / name)
    assert_refused("to-ipu", folder, "--tp", 2, saying="best.pt, last.pt")
    assert_refused("to-ipu", folder / "best.pt", "--tp", 2, saying="both model and state_dict")


def test_a_lone_transposed_matrix_is_not_guessed_at():
    refuses(f"{FC} is (256, 64)", add={FC: weights(GPT2)[FC].T})


def test_names_are_printed_as_plain_text():
    refuses(["[bold red]x[/]", "\\x1b[2J"], add={"[bold red]x[/]\x1b[2J": np.ones(1, np.float32)})


@pytest.fixture
def checkpoint(gpt2):
    return gptmap.to_ipu(gpt2, "ipu", tp=4).path


def test_an_npz_of_objects_is_never_run(checkpoint):
    put_variable(checkpoint, "lm_head.ln_f.bias", np.array([MakesAFolder()], object))
    assert_refused("to-hf", checkpoint, saying=["lm_head.ln_f.bias", "never runs"])


def test_an_npz_whose_member_points_outside(checkpoint):
    np.savez(checkpoint / "model" / "lm_head.ln_f.bias.npz", **{"../../escape": np.ones(64, np.float16)})
    assert_refused("to-hf", checkpoint, saying="../../escape")


def test_a_corrupt_npz(checkpoint):
    path = checkpoint / "model" / "transformer.embeddings.word.weight.npz"
    content = bytearray(path.read_bytes())
    content[9000] ^= 1
    path.write_bytes(content)
    assert_refused("to-hf", checkpoint, saying=["embeddings.word.weight", "CRC"])


def test_shards_of_mixed_degrees(checkpoint, gpt2, convert):
    name = "transformer.decoder.0.attention.heads.qkv.weight"
    put_variable(checkpoint, name, variables(convert(gpt2, tp=2))[name])
    assert_refused("to-hf", checkpoint, saying=["(1)", f"{name} is float16 (2, 64, 96)"])


def test_offsets_that_disagree_with_the_shapes(checkpoint):
    put_variable(checkpoint, "transformer.embeddings.word.offset", np.int32([0, 33, 66, 99]))
    assert_refused("reshard", checkpoint, "--tp", 2, saying=["word.offset", "[0, 48, 96, 144]"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": 3}, "Upgrade"),
        ({"tp": 2}, "degree 4"),
        ({"options": 3}, "damaged"),
        ({"optimizer": {"step": 0, "groups": [{"betas": 3}, {}]}}, "damaged"),
        ({"tp": "4"}, "whole number"),
    ],
)
def test_a_manifest_that_is_not_the_checkpoints(checkpoint, changes, words):
    path = checkpoint / "gptmap.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    assert_refused("to-hf", checkpoint, saying=["gptmap.json", words])


def test_a_config_with_another_head_count(checkpoint):
    other = write_config(Path("other"), {**GPT2, "n_head": 8})
    assert_refused("to-hf", checkpoint, "--config", other, saying=["n_head = 8", "records 4"])


def test_the_wrong_command_for_the_input(checkpoint, gpt2):
    assert_refused("to-ipu", checkpoint, "--tp", 2, saying="reshard")
    assert_refused("reshard", gpt2, "--tp", 2, saying="to-ipu")
    assert_refused("to-ipu", "./nowhere", "--tp", 2, saying="does not exist")


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--tp", 0],
        ["--tp", 2, "--dtype", "bfloat16"],
        ["--tp", 2, "--layout", "gptj-lm"],
        ["--tp", 2, "--seed", -1],
        ["--tp", 2, "--pad-rows", "x"],
        ["--tp", 2, "--jobs", 0],
        ["--tp", 2, "--classes", 3],
        ["--tp", 2, "--revision", "x"],
    ],
)
def test_bad_options(gpt2, options):
    assert_refused("to-ipu", gpt2, *options, saying="error: ")


def peak_of_refusal(folder):
    tracemalloc.start()
    assert_refused("to-ipu", folder, "--tp", 2, saying="limit")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_limits_are_enforced_in_little_memory(gpt2, checkpoint):
    assert peak_of_refusal(write_model(Path("deep"), {**GPT2, "n_layer": 10**9}, weights(GPT2))) < 2**22
    with open(gpt2 / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", 2**30) + b"{")
        file.truncate(2**30 + 8)
    assert peak_of_refusal(gpt2) < 2**22
    os.truncate(gpt2 / "config.json", 2**30)
    assert peak_of_refusal(gpt2) < 2**22
    put_variable(checkpoint, "transformer.decoder.999999999.attention.bias", np.ones(64, np.float16))
    assert_refused("to-hf", checkpoint, saying="limit of 1,024")


def test_the_limit_on_tensors(convert):
    with pytest.raises(GptmapError, match="limit of 65,536"):
        convert(dict.fromkeys(map(str, range(70_000)), np.ones(1)), config=GPT2, tp=2)


def test_too_many_tensors_are_refused_before_the_header_is_parsed(gpt2):
    entry = {"dtype": "F16", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps(dict.fromkeys(map(str, range(70_000)), entry)).encode()
    (gpt2 / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    assert peak_of_refusal(gpt2) < 3 * len(header)


def test_the_limit_on_variable_files(checkpoint, monkeypatch):
    count = len(list((checkpoint / "model").iterdir()))
    monkeypatch.setattr(limits, "VARIABLES", count - 1)
    assert_refused("to-hf", checkpoint, saying=f"is {count}, beyond")
