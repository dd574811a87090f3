"""Checkpoints as people really have them, which must convert to the clean one's bytes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gptmap
from gptmap import GptmapWarning, HostSession

from support import (
    GPT2,
    GPTJ,
    WTE,
    application,
    assert_refused,
    assert_same,
    files,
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
MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


@pytest.fixture
def is_clean(convert):
    """Through the command and through the function."""

    def check(source, *options, config=GPT2, tensors=None):
        clean = files(convert(tensors or weights(config), config=config, tp=2))
        succeeds("to-ipu", source, "out", "--tp", 2, "--overwrite", *options)
        return files(Path("out")) == clean and (options or files(convert(source, tp=2)) == clean)

    return check


def saved(state, name="pytorch_model.bin", config=GPT2, **options):
    torch.save(state, write_config(Path("saved"), config) / name, **options)
    return Path("saved")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "w.pt", "w.pth", "w.ckpt", "w.pkl"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files(is_clean, name, is_zip):
    folder = saved(torch_weights(GPT2), name, _use_new_zipfile_serialization=is_zip)
    assert is_clean(folder)
    assert is_clean(folder / name)


@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors", safetensors.torch.save_file), ("pytorch_model.bin", torch.save)]
)
def test_shards_with_an_index(is_clean, name, save):
    folder = write_config(Path("sharded"), GPT2)
    state = torch_weights(GPT2)
    index = {key: f"{number % 3}-{name}" for number, key in enumerate(state)}
    for shard in set(index.values()):
        save({key: state[key] for key in state if index[key] == shard}, str(folder / shard))
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": index}))
    assert is_clean(folder)


@pytest.mark.parametrize("prefix", ["", "module.transformer.", "_orig_mod.module.", "model._orig_mod.transformer."])
def test_prefixes(is_clean, prefix):
    assert is_clean(saved({name.replace("transformer.", prefix): x for name, x in torch_weights(GPT2).items()}))


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict", "module"])
def test_weights_inside_a_training_checkpoint(is_clean, key):
    assert is_clean(saved({key: torch_weights(GPT2), "epoch": 3, "optimizer": {"state": {0: torch.ones(2)}}}))


@pytest.mark.parametrize("config", [GPT2, GPTJ], ids=["gpt2", "gptj"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_masks(is_clean, config, dtype):
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 40, 40).tril().to(dtype)}
    masks["transformer.h.1.attn.masked_bias"] = torch.tensor(-1e9)
    assert is_clean(saved({**torch_weights(config), **masks}, config=config), config=config)
    safetensors.torch.save_file({**torch_weights(config), **masks}, "saved/model.safetensors")
    assert is_clean("saved", config=config)


@pytest.mark.parametrize("names", [["lm_head.weight"], [WTE, "lm_head.weight"], [WTE, "lm_head.decoder.weight"]])
def test_tied_gpt2(is_clean, names):
    state = torch_weights(GPT2)
    embedding = state.pop(WTE)
    assert is_clean(saved({**state, **{name: embedding.clone() for name in names}}))


def test_tied_gptj(is_clean):
    tensors = weights(GPTJ)
    del tensors["lm_head.weight"]
    expected = {**tensors, "lm_head.weight": tensors[WTE]}
    assert is_clean(write_model(Path("tied"), GPTJ, tensors), config=GPTJ, tensors=expected)
    untied = write_model(Path("untied"), {**GPTJ, "tie_word_embeddings": False}, tensors)
    assert_refused("to-ipu", untied, "--tp", 2, saying="lm_head.weight")


@pytest.mark.every_stack
def test_views_and_shared_storage(is_clean):
    state = torch_weights(GPT2)
    pieces = torch.cat([x.t().flatten() for x in state.values()]).repeat_interleave(2)[::2]
    pieces = pieces.split([x.numel() for x in state.values()])
    views = {name: piece.view(x.t().shape).t() for (name, x), piece in zip(state.items(), pieces)}
    assert not any(view.is_contiguous() for view in views.values())
    assert is_clean(saved(views))


@pytest.mark.parametrize(
    "dtypes", [[torch.bfloat16], [torch.float16], [torch.float64], [torch.bfloat16, torch.float32]]
)
def test_dtypes_convert_as_their_float32_values(is_clean, dtypes):
    state = {name: x.to(dtypes[n % len(dtypes)]) for n, (name, x) in enumerate(torch_weights(GPTJ).items())}
    expected = {name: x.float().numpy() for name, x in state.items()}
    assert is_clean(saved(state, config=GPTJ), config=GPTJ, tensors=expected)
    safetensors.torch.save_file(state, "saved/model.safetensors")
    assert is_clean("saved", config=GPTJ, tensors=expected)


@pytest.mark.every_stack
def test_float64_rounds_through_float32(convert):
    tensors = {name: x.astype(np.float64) for name, x in weights(GPT2).items()}
    tensors["transformer.ln_f.bias"][0] = 1 + 2**-11 + 2**-40  # a tie only once it is float32
    assert variables(convert(tensors, config=GPT2, tp=2))["head.lm_head.ln_f.bias"][0] == 1


@pytest.mark.every_stack
def test_a_live_bfloat16_model_in_a_wrapper(convert):
    model = live_model(GPT2).bfloat16()
    session = HostSession(GPT2, tp=4)
    mapping = gptmap.gpt2.hf_mapping_lm_tp(application(GPT2), session, torch.nn.DataParallel(model))
    assert_same({v.name: array for v, array in mapping.items()}, variables(convert(model.float(), tp=4)))


@pytest.mark.parametrize("bias", [True, False])
def test_nanogpt(convert, bias):
    tensors = {name: x * (bias or not name.endswith("bias")) + 0 for name, x in weights(GPT2).items()}
    state = {name: torch.from_numpy(x.T.copy() if name.endswith(MATRICES) else x) for name, x in tensors.items()}
    state = {f"_orig_mod.{name}": x for name, x in state.items() if bias or not name.endswith("bias")}
    state["_orig_mod.lm_head.weight"] = state[f"_orig_mod.{WTE}"]
    arguments = {"n_layer": 2, "n_head": 4, "n_embd": 64, "block_size": 40, "vocab_size": 131, "bias": bias}
    own = {
        name: state[f"_orig_mod.{name}"]
        for name, _ in live_model(GPT2).named_parameters()
        if bias or not name.endswith("bias")
    }
    adam = torch.optim.AdamW([{"params": [x for x in own.values() if x.ndim == rank]} for rank in (2, 1)])
    adam.state.update({x: {"step": torch.tensor(9.0), "exp_avg": x, "exp_avg_sq": x} for x in own.values()})
    torch.save({"model": state, "model_args": arguments, "optimizer": adam.state_dict(), "iter_num": 9}, "ckpt.pt")
    succeeds("to-ipu", "ckpt.pt", "run", "--tp", 2, "--dtype", "float32", "--optimizer", "ckpt.pt", "--patched-script")
    assert "optimizer state  yes" in succeeds("inspect", "ckpt.pt").out
    run = variables(Path("run"))
    run["fwd.transformer.embeddings.word.weight"].reshape(-1, 64)[131:] = 0  # the padding of a moment is zero
    assert all(np.array_equal(x, run[f"fwd.{name[6:-12]}"]) for name, x in run.items() if name.endswith("first_order"))
    assert "geluerf" in succeeds("to-ipu", "ckpt.pt", "out", "--tp", 2).err
    assert_same(variables(Path("out")), variables(convert(tensors, config=GPT2, tp=2)))


ALIASED = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "n_ctx": 40, "vocab_size": 131}
TANH_SPELLINGS = ("gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", **ALIASED, "bos_token_id": 0, "eos_token_id": 0, "torch_dtype": "float32"},
        {**GPT2, "dtype": "float32", "n_inner": None, "pruned_heads": {}, "_name_or_path": "somewhere"},
        {name: value for name, value in GPT2.items() if name != "model_type"},
        {name: value if name == "model_type" else float(value) for name, value in GPT2.items()},
        *({**GPT2, "activation_function": name} for name in TANH_SPELLINGS),
    ],
)
def test_config_spellings(is_clean, config):
    assert is_clean(write_model(Path("spelled"), config, weights(GPT2)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(is_clean, convert, gpt2, encoding):
    (gpt2 / "config.json").write_bytes(json.dumps(GPT2, indent=1).replace("\n", "\r\n").encode(encoding))
    assert is_clean(gpt2)
    expected = files(convert("out", gptmap.to_hf))
    manifest = Path("out/gptmap.json")
    manifest.write_bytes(manifest.read_text().encode(encoding))
    assert files(convert("out", gptmap.to_hf)) == expected


def test_an_epoch_folder_without_a_config(is_clean, gpt2):
    folder = Path("epoch_3")
    folder.mkdir()
    for name, state in {"student": torch_weights(GPT2), "optimizer": {"state": {}}, "scheduler": {"n": 1}}.items():
        torch.save(state, folder / f"latest_{name}.pt")
    assert is_clean(folder, "--config", gpt2)
    shutil.copy(folder / "latest_student.pt", folder / "pytorch_model.bin")
    assert is_clean(folder, "--config", gpt2 / "config.json")
    assert_refused("to-ipu", folder, "--tp", 2, saying="--config")


def test_awkward_paths(is_clean, gpt2, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = Path("mon modèle [v2] 模型")
    folder.mkdir()
    for number, file in enumerate(list(gpt2.iterdir())):  # as in the Hub's cache
        (folder / file.name).symlink_to(file.rename(f"blob{number}").resolve())
    assert is_clean(f"~/{folder}/")
    succeeds("to-hf", "~/out/", "~/sortie é/")
    assert Path("sortie é/config.json").exists()


def test_popxl_checkpoints_as_they_come(gptj, convert):
    clean = convert(gptj, tp=2)
    expected = files(convert(clean, gptmap.to_hf))
    arrays = variables(clean)
    assert files(convert(clean / "model", gptmap.to_hf)) == expected
    for name, array in arrays.items():
        (clean / "model" / f"{name}.npz").unlink()
        np.savez_compressed(clean / "model" / f"{name[4:]}.npz", **{name[4:]: array})
    (clean / "model" / "._lm_head.head.bias.npz").write_bytes(b"what macOS adds to an archive")
    assert files(convert(clean, gptmap.to_hf)) == expected
    put_variable(clean, "lm_head.head.weight", np.asfortranarray(arrays["fwd.lm_head.head.weight"]))
    assert files(convert(clean, gptmap.to_hf)) == expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"activation_function": "gelu"}, "geluerf"),
        ({"activation_function": "gelu_python"}, "geluerf"),
        ({"n_inner": 96}, "n_inner is 96"),
    ],
)
def test_converts_with_a_warning(convert, changes, words):
    config = {**GPT2, **changes}
    with pytest.warns(GptmapWarning, match=words):
        checkpoint = convert(weights(config), config=config, tp=2)
    with pytest.warns(GptmapWarning, match=words):
        assert gptmap.verify(checkpoint, weights(config), config=config).passed


def test_the_tensors_know_the_vocabulary_better_than_the_config(convert):
    with pytest.warns(GptmapWarning, match="vocab_size = 100.*132 rows"):
        checkpoint = convert(weights(GPTJ), config={**GPTJ, "vocab_size": 100}, tp=2)
    assert files(checkpoint) == files(convert(weights(GPTJ), config=GPTJ, tp=2))
