"""A checkpoint and its application's YAML file are enough."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import gptmap

from families import BLOOM, FAMILIES, GPT2, GPTJ, GPTNEOX, LLAMA, T5
from support import assert_refused, assert_same, cli, exported, live_model, succeeds, variables, write_model

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The stock")]
OWN_FIELDS = {  # beside two layers, a hidden size of 64 and the vocabulary
    "gpt2": "{attention: {heads: 4}, embedding: {max_positional_length: 40}}",
    "gptj": "{attention: {heads: 4, rotary_dim: 8}}",
    "llama": "{intermediate_size: 88, eps: 1e-6, attention: {heads: 8, kv_heads: 4}}",
    "gpt_neox": "{attention: {heads: 4, rotary_dim: 4}}",
    "t5": "{d_ff: 88, eps: 1e-6, attention: {heads: 4, d_kv: 12}}",
    "bloom": "{attention: {heads: 4}}",
}
APP = ["--app-config", "app.yml"]


def preset(config, execution=None, **changes):
    model = {"layers": 2, "hidden_size": 64, **yaml.safe_load(OWN_FIELDS[config["model_type"]]), **changes}
    model.setdefault("embedding", {}).setdefault("vocab_size", config["vocab_size"])
    return {"model": model, "execution": execution or {"tensor_parallel": 2}}


def write_presets(**presets):
    Path("app.yml").write_text(yaml.safe_dump({"release": presets}))


def saved_by_the_application(config, **options):
    """In `run`, without gptmap.json."""
    gptmap.to_ipu(write_model(Path("model"), config), "run", **{"tp": 2, "dtype": "float32", **options})
    Path("run/gptmap.json").unlink()


def logits(model):
    ids = torch.arange(3, 27).reshape(2, 12)
    with torch.no_grad():
        return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


@pytest.mark.parametrize("named", [[], ["--preset", "mine"]])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_command_takes_it(family, named):
    config = FAMILIES[family]
    saved_by_the_application(config)
    write_presets(deeper=preset(config, layers=3), mine=preset(config), stock={"execution": {"tensor_parallel": 2}})
    assert_refused("to-hf", "run", saying="--app-config")

    assert succeeds("to-hf", "run", "hf", *APP, *named).err == ""
    assert_same(exported(Path("hf")), exported(Path("model")))
    assert json.loads(succeeds("inspect", "run", *APP, *named, "--json").out)["vocab_size"] == config["vocab_size"]
    succeeds("reshard", "run", "four", "--tp", 4, *APP, *(["--from-preset", "mine"] if named else []))
    succeeds("to-ipu", "model", "fresh", "--tp", 4, "--dtype", "float32")
    assert_same(variables(Path("four")), variables(Path("fresh")))
    succeeds("diff", "run", "run", *APP, *named)
    succeeds("diff", "model/model.safetensors", "run", *APP, *named)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_computes_the_sources_logits(family):
    config = FAMILIES[family]
    source = live_model(config)
    saved_by_the_application(config)
    write_presets(mine=preset(config))
    succeeds("verify", "run", "model", *APP)
    succeeds("to-hf", "run", "hf", *APP, "--format", "bin")
    export = type(source).from_pretrained("hf")
    torch.testing.assert_close(logits(export), logits(source), rtol=0, atol=1e-5)
    ids = {key: value for key, value in export.config.to_dict().items() if key.endswith("_token_id")}
    assert all(value is None or 0 <= value < config["vocab_size"] for value in ids.values()), ids


@pytest.mark.parametrize("named", [[], ["--preset", "mine"]])
@pytest.mark.parametrize("config", [GPT2, BLOOM])
def test_headerless_folders_take_their_degrees_from_it(config, named):
    length = {"sequence_length": 2048} if config is BLOOM else {}
    saved_by_the_application(config, tp2=2, memmap=True, graph="corrected", **length)
    named = [*named, "--graph", "corrected"]
    mesh, other_mesh = ({"tensor_parallel_1": a, "tensor_parallel_2": b} for a, b in ((2, 2), (4, 1)))
    write_presets(mine=preset(config, mesh), other=preset(config, other_mesh))
    succeeds("to-hf", "run", "hf", *APP, *named)
    assert_same(exported(Path("hf")), exported(Path("model")))
    succeeds("diff", "run", "model", *APP, *named)
    succeeds("inspect", "run", "--values", *APP, *named)


def test_reshard_goes_from_one_preset_to_another():
    saved_by_the_application(LLAMA)
    write_presets(old=preset(LLAMA), new=preset(LLAMA, {"tensor_parallel": 8, "attention_tensor_parallel": 2}))
    succeeds("reshard", "run", "out", *APP, "--from-preset", "old", "--preset", "new")
    found = gptmap.inspect("out")
    assert found.tp == 8
    assert found.attention_tp == 2
    assert found.dtype == "float16"


def test_the_name_is_needed_unless_one_preset_fits():
    saved_by_the_application(GPT2)
    write_presets(four=preset(GPT2), eight=preset(GPT2, attention={"heads": 8}), deeper=preset(GPT2, layers=3))
    assert_refused("to-hf", "run", *APP, saying=["Several presets", "--preset: eight, four."])
    assert_refused("reshard", "run", *APP, saying="--from-preset")
    assert_refused("to-hf", "run", *APP, "--preset", "deeper", saying="the model has 3")
    assert_refused("to-hf", "run", *APP, "--preset", "absent", saying="no preset 'absent'")
    write_presets(deeper=preset(GPT2, layers=3), junk=7, empty=None)
    assert_refused("to-hf", "run", *APP, saying="No preset")


def test_a_config_chooses_among_presets_of_the_same_shapes():
    saved_by_the_application(GPT2)
    write_presets(four=preset(GPT2), eight=preset(GPT2, attention={"heads": 8}))
    assert gptmap.inspect("run", config="model", app_config="app.yml").heads == 4


@pytest.mark.parametrize(
    ("config", "changes", "saying"),
    [
        (GPT2, {"embedding": {"vocab_size": 130}}, "vocab_size is 130; the model has 131"),
        (GPT2, {"embedding": {"max_positional_length": 39}}, "max_positional_length is 39"),
        (GPTJ, {"attention": {"heads": 4, "rotary_dim": None}}, "rotary_dim is None; the model has 8"),
        (LLAMA, {"attention": {"heads": 8}}, "kv_heads is 32; the model has 4"),
        (LLAMA, {"intermediate_size": 96}, "intermediate_size is 96"),
        (LLAMA, {"eps": "small"}, "model.eps"),
        (GPTNEOX, {"attention": {"heads": 4, "rotary_dim": 8}}, "rotary_dim is 8; the model has 4"),
        (T5, {"attention": {"heads": 4, "d_kv": 12, "relative_attention_max_distance": 64}}, "max_distance is 64"),
        (BLOOM, {"hidden_size": 32}, "hidden_size is 32"),
        (BLOOM, {"layers": "two"}, "model.layers"),
        (BLOOM, {"precision": ["float16"]}, "float16"),
    ],
)
def test_a_presets_fields_are_checked_against_the_model(config, changes, saying):
    write_presets(mine=preset(config, **changes))
    assert_refused("to-ipu", write_model(Path("model"), config), *APP, "--preset", "mine", saying=saying)


@pytest.mark.parametrize("config", [LLAMA, T5])
def test_another_epsilon_is_only_warned_of(config):
    write_presets(right=preset(config), other=preset(config, eps="1e-5"))
    assert "eps: 1e-5" in Path("app.yml").read_text()  # which PyYAML reads as text
    write_model(Path("model"), config)
    assert succeeds("to-ipu", "model", "a", *APP, "--preset", "right").err == ""
    advice = succeeds("to-ipu", "model", "b", *APP, "--preset", "other").err
    assert "model.eps = 1e-05" in advice
    assert "Set it to the model's, 1e-06" in advice


def test_an_impossible_rotary_dim_is_refused_unless_it_is_recorded(gptj, convert):
    shutil.copytree(convert(gptj, tp=2), "recorded")
    manifest = json.loads(Path("recorded/gptmap.json").read_text())
    manifest["config"]["rotary_dim"] = 18
    Path("recorded/gptmap.json").write_text(json.dumps(manifest))
    succeeds("to-hf", "recorded", "hf")
    succeeds("reshard", "recorded", "four", "--tp", 4)

    saved_by_the_application(GPTJ)
    write_presets(**{f"r{n}": preset(GPTJ, attention={"heads": 4, "rotary_dim": n}) for n in (16, 18)})
    succeeds("to-hf", "run", "whole-head", *APP, "--preset", "r16")
    succeeds("to-hf", "run", "the-possible-one", *APP)
    for way in ([*APP, "--preset", "r18"], ["--config", "hf"]):
        assert_refused("to-hf", "run", *way, "--allow-config-mismatch", saying="at most the head size, 16")
        assert "rotary_dim" in cli("inspect", "run", *way).err
    assert_refused("to-ipu", "hf", "--tp", 2, saying="rotary_dim")


def test_bfloat16_is_rounded_as_torch_rounds(gpt2, convert):
    succeeds("to-hf", convert(gpt2, tp=2, dtype="float32"), "hf", "--dtype", "bfloat16")
    export = transformers.GPT2LMHeadModel.from_pretrained("hf", torch_dtype=torch.bfloat16).state_dict()
    for name, expected in live_model(GPT2).bfloat16().state_dict().items():
        assert torch.equal(export[name], expected), name
    assert gptmap.inspect("hf").dtype == "bfloat16"
