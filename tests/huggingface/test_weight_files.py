"""Shards, buffers, ties and objects, in each family."""

import argparse
import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
from gptmap import GptmapError, GptmapWarning

from families import FAMILIES, GPT2, LLAMA, T5, weights
from sources import (
    ATTENTIONS,
    EMBEDDINGS,
    HEADS,
    assert_clean,
    each_family,
    logical,
    lora_pair,
    save_tensors,
    save_torch,
    under,
    write_adapter,
    write_shards,
)
from support import assert_refused, assert_same, succeeds, torch_weights, variables, write_config, write_model

pytestmark = pytest.mark.any_stack
INDEX = "model.safetensors.index.json"
NUMBERED = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
SHARDINGS = {
    "indexed": (NUMBERED, INDEX, save_tensors),
    "no index": (NUMBERED, None, save_tensors),
    "from zero": (["w-0-of-2.safetensors", "w-1-of-2.safetensors"], None, save_tensors),
    "variant": (["a.fp16.safetensors", "b.fp16.safetensors"], "model.safetensors.index.fp16.json", save_tensors),
    "subfolder": (["parts/a", "parts/b"], INDEX, save_tensors),
    "torch": (["a.bin", "b.bin"], "pytorch_model.bin.index.json", save_torch),
    "torch as safetensors": (["model.safetensors"], None, save_torch),
    "safetensors as torch": (["pytorch_model.bin"], None, save_tensors),
}
MASKS = ["transformer.h.0.attn.bias", "transformer.h.1.attn.masked_bias"]
BUFFERS = {
    "gpt2": MASKS,
    "gptj": MASKS,
    "llama": ["model.layers.1.self_attn.rotary_emb.inv_freq"],
    "gptneox": [f"gpt_neox.layers.1.attention.{name}" for name in ("bias", "masked_bias", "rotary_emb.inv_freq")],
    "t5": ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"],
    "bloom": [],
}


@each_family
@pytest.mark.parametrize("form", SHARDINGS)
def test_shards(family, form):
    assert_clean(family, write_shards(Path("model"), FAMILIES[family], *SHARDINGS[form]))


def test_an_index_only_names_files():
    folder = write_shards(Path("model"), GPT2, NUMBERED, INDEX)
    places = {"lm_head.weight": NUMBERED[0], "anything": NUMBERED[1], "else": NUMBERED[2]}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    assert_clean("gpt2", folder)
    assert_clean("gpt2", folder / INDEX)


def test_one_file_wins_over_an_index():
    folder = write_model(write_shards(Path("model"), GPT2, NUMBERED, INDEX), LLAMA)
    with pytest.warns(GptmapWarning, match=INDEX):
        assert_clean("llama", folder)


@pytest.mark.parametrize("index", [INDEX, None])
def test_shards_that_are_mixed_or_absent(index):
    folder = write_shards(Path("model"), LLAMA, NUMBERED, index)
    (folder / NUMBERED[1]).write_bytes((folder / NUMBERED[0]).read_bytes())
    assert_refused("to-ipu", folder, "--tp", 2, saying=["is in both", *NUMBERED[:2]])
    (folder / NUMBERED[1]).unlink()
    assert_refused("to-ipu", folder, "--tp", 2, saying=f"absent: {NUMBERED[1] if index else 2}.")


def test_the_file_that_the_config_names_wins():
    folder = write_model(Path("model"), {**LLAMA, "transformers_weights": "own.safetensors"}, weights(GPT2))
    assert_refused("to-ipu", folder, "--tp", 2, saying=["transformers_weights", "own.safetensors"])
    save_tensors(weights(LLAMA), folder / "own.safetensors")
    assert_clean("llama", folder)
    write_config(folder, {**LLAMA, "transformers_weights": "../model/own.safetensors"})
    assert_refused("to-ipu", folder, "--tp", 2, saying="transformers_weights")


def test_a_file_that_is_passed_over_is_mentioned():
    save_torch(weights(LLAMA), write_config(Path("model"), LLAMA) / "with_optimizer.pt")
    assert_refused("to-ipu", "model", "--tp", 2, saying="with_optimizer.pt, name that file")


def test_another_format_beside_the_weights_does_not_hide_them():
    folder = write_config(Path("model"), LLAMA)
    (folder / "model.onnx").write_text("an export")
    assert_refused("to-ipu", folder, "--tp", 2, saying="ONNX")
    save_tensors(weights(LLAMA), folder / "consolidated.00.pth")
    assert_clean("llama", folder)
    (folder / "params.json").write_text("{}")
    assert_refused("to-ipu", folder, "--tp", 2, saying="Meta's own format")


def test_another_scripts_model_args_are_no_config():
    content = {"model": weights(LLAMA), "model_args": {"dim": 64, "vocab_size": 131}}
    assert_clean("llama", save_torch(content, write_config(Path("model"), LLAMA) / "ckpt.pt"))


@each_family
def test_buffers_are_ignored_by_their_exact_names(family):
    config = FAMILIES[family]
    buffers = dict.fromkeys(BUFFERS[family], np.ones(3, bool))
    assert_clean(family, {**weights(config), **buffers}, config=config)
    near_misses = [name + "2" for name in buffers] + ([] if family.startswith("gpt") else ["transformer.h.0.attn.bias"])
    with pytest.raises(gptmap.MismatchError) as caught:
        logical({**weights(config), **dict.fromkeys(near_misses, np.ones(3))}, config)
    assert caught.value.unknown == tuple(near_misses)


@pytest.mark.parametrize("family", ["gpt2", "gptj", "llama", "gptneox", "bloom"])
def test_a_tied_pair_as_either_half_or_both(family):
    config = FAMILIES[family]
    names = [f"{EMBEDDINGS[family]}.weight", f"{HEADS[family]}.weight"]
    tied = {**config, "tie_word_embeddings": True}
    embedding = weights(config)[names[0]]
    rest = {name: x for name, x in weights(config).items() if name not in names}
    expected = logical({**rest, **dict.fromkeys(names, embedding)}, config)
    for present in (names[:1], names[1:], names):
        assert_same(logical({**rest, **{name: embedding.copy() for name in present}}, tied), expected)
    with pytest.raises(gptmap.MismatchError, match=names[0]):
        logical({**rest, names[1]: embedding}, {**config, "tie_word_embeddings": False})
    if family != "gptj":  # whose head is a variable in any case
        with pytest.raises(GptmapError, match=f"{names[1]} differs"):
            logical({**rest, names[0]: embedding, names[1]: -embedding}, tied)


def test_the_names_of_t5s_embedding():
    rest = weights(T5)
    names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    embedding = rest.pop(names[0])
    for present in (names[1:2], names[2:], names[1:], names):
        assert_clean("t5", {**rest, **{name: embedding.copy() for name in present}}, config=T5)
    with pytest.raises(GptmapError, match="differs"):
        logical({**rest, names[1]: embedding, names[2]: -embedding}, T5)
    with pytest.raises(gptmap.MismatchError, match=names[0]):
        logical(rest, {**T5, "tie_word_embeddings": True, "scale_decoder_outputs": False})


def test_objects_get_one_warning_for_all_shards():
    def save(tensors, path):
        save_torch({**tensors, f"{path.stem} args": argparse.Namespace(), path.stem: Fraction(1, 3)}, path)

    folder = write_shards(Path("model"), LLAMA, ["a.bin", "b.bin"], "pytorch_model.bin.index.json", save)
    with pytest.warns(GptmapWarning, match=r"argparse\.Namespace, fractions\.Fraction\.") as caught:
        assert_clean("llama", folder)
    assert len(caught) == 1


@pytest.mark.parametrize("key", [None, "model", "net"])
def test_a_whole_pickled_model(key):
    model = torch.nn.Linear(2, 2)
    torch.save({key: model, "epoch": 3} if key else model, write_config(Path("model"), GPT2) / "model.pt")
    assert_refused(
        "to-ipu", "model", "--tp", 2, saying=["whole pickled torch.nn.modules.linear.Linear", "state_dict()"]
    )


@each_family
def test_a_weight_that_is_a_placeholder(family):
    name = f"{ATTENTIONS[family]}.weight"
    state = torch_weights(FAMILIES[family])
    torch.save({**state, name: state[name].to("meta")}, write_config(Path("model"), FAMILIES[family]) / "model.pt")
    assert_refused("to-ipu", "model", "--tp", 2, saying=[name, "no dense tensor"])


def test_megatron():
    content = {"model": {"language_model": {"embedding": {"word_embeddings": {"weight": np.ones(2)}}}}}
    assert_refused(
        "to-ipu", save_torch(content, "model_optim_rng.pt"), "--tp", 2, saying=["Megatron", "transformers 4"]
    )


WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "peft", "safetensors"]))
import gptmap
gptmap.to_ipu("model", "trained", tp=2, optimizer="optimizer.pt", sync=False)
gptmap.to_ipu("model", "adapted", tp=2, adapter="lora", sync=False)
gptmap.to_hf("trained", "exported", format="bin", optimizer=True, sync=False)
gptmap.to_ipu("exported", "again", tp=2, optimizer="exported/optimizer.pt", sync=False)
"""


def test_torch_files_need_no_torch():
    state = torch_weights(T5)
    torch.save(state, write_config(Path("model"), T5) / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    adam = {name: {"step": torch.tensor(3.0), "exp_avg": x, "exp_avg_sq": x * x} for name, x in state.items()}
    group = {"params": list(state), "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    torch.save({"state": adam, "param_groups": [group]}, "optimizer.pt")
    pair = lora_pair("t5", ATTENTIONS["t5"])
    save_torch(under("base_model.model.", pair), write_adapter(pair) / "adapter_model.bin")
    Path("lora/adapter_model.safetensors").unlink()
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)

    succeeds("to-ipu", "model", "expected", "--tp", 2, "--adapter", "lora")
    assert_same(variables(Path("adapted")), variables(Path("expected")))
    assert_same(variables(Path("again")), variables(Path("trained")))
    assert torch.equal(torch.load("exported/pytorch_model.bin")["shared.weight"], state["shared.weight"].half())


@pytest.mark.parametrize("has_config", [False, True])
def test_mistrals_own_files(has_config):
    folder = write_model(Path("model"), LLAMA, {"tok_embeddings.weight": np.ones((2, 2), np.float32)})
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")
    if not has_config:
        (folder / "config.json").unlink()
    for source in (folder, folder / "consolidated.safetensors"):
        assert_refused("to-ipu", source, "--tp", 2, saying="Mistral's own format")


def test_an_adapter_of_mlx():
    Path("adapter").mkdir()
    Path("adapter/adapters.safetensors").write_text("weights")
    Path("adapter/adapter_config.json").write_text('{"fine_tune_type": "lora"}')
    assert_refused("to-ipu", "adapter", "--tp", 2, saying="mlx_lm.fuse")
    assert_refused("to-ipu", write_model(Path("base"), LLAMA), "--tp", 2, "--adapter", "adapter", saying="mlx_lm.fuse")


def test_the_advice_to_a_classifier_of_another_family_works():
    tensors = {name: array for name, array in weights(LLAMA).items() if name != "lm_head.weight"}
    source = write_model(Path("model"), LLAMA, {**tensors, "score.weight": np.ones((1, 64), np.float32)})
    assert_refused("to-ipu", source, "--tp", 2, saying=["classifier", "--ignore 'score.*' and --layout llama-model"])
    succeeds("to-ipu", source, "out", "--tp", 2, "--ignore", "score.*", "--layout", "llama-model")
