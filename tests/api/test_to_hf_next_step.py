"""What a command writes by default serves the step that its user takes next."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

import gptmap
import gptmap.training
from gptmap import HostSession

from families import BLOOM, FAMILIES, GPT2, GPTJ, LLAMA, T5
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


def planned(config, **options):
    return yaml.safe_load(gptmap.plan(config, tp=2, yaml=True, name="mine", **options).yaml)["release"]["mine"]


def as_preset(entry):
    Path("app.yml").write_text(yaml.safe_dump({"release": {"mine": entry}}))
    return {"app_config": "app.yml", "preset": "mine"}


@pytest.mark.parametrize(
    ("config", "options", "rate", "loss_scaling", "dropout"),
    [
        (GPT2, {"training": True}, {"maximum": 1e-5, "warmup_proportion": 0.00625}, 2048, 0.1),
        ({**GPT2, "resid_pdrop": 0}, {"layout": "gpt2-classification"}, {"maximum": 6e-5}, 1, 0),
        (GPT2, {"tp2": 2}, {"maximum": 5e-6, "warmup_proportion": 0.005995}, 4096, 0.1),
        (GPTJ, {"training": True}, {"maximum": 5e-6, "warmup_proportion": 0.005995}, 4096, 0),
        ({**T5, "dropout_rate": 0.05}, {"training": True}, {"maximum": 5e-6, "warmup_steps": 10}, 1, 0.05),
    ],
)
def test_a_training_preset_has_graphcores_settings_and_the_models_dropout(config, options, rate, loss_scaling, dropout):
    entry = planned(config, **options)
    assert entry["training"]["optimizer"]["learning_rate"] == rate
    assert entry["execution"]["loss_scaling"] == loss_scaling
    assert entry["model"]["dropout_prob"] == dropout


@pytest.mark.parametrize("family", FAMILIES)
def test_only_an_application_that_trains_gets_eval(family):
    assert planned(FAMILIES[family])["model"].get("eval") is (True if family in ("gpt2", "gptj", "t5") else None)


def training_preset(**optimizer):
    return as_preset({**planned(GPTJ, training=True), "training": {"optimizer": optimizer}})


@pytest.mark.parametrize("has_record", [False, True])
def test_an_exported_optimizer_has_the_presets_betas_and_decay(convert, has_record):
    model = live_model(GPTJ)
    checkpoint = convert(model, tp=2, optimizer=stepped(model))
    if not has_record:
        (checkpoint / "gptmap.json").unlink()
    preset = training_preset(beta2=0.95, weight_decay=0.1)
    export = convert(checkpoint, gptmap.to_hf, optimizer=True, lr=1e-3, **preset)
    groups = torch.load(export / "optimizer.pt")["param_groups"]
    assert [group["betas"] for group in groups] == [(0.9, 0.95)] * 2
    assert groups[0]["weight_decay"] == 0.1


def test_a_preset_must_have_the_runs_betas_and_another_decay_is_named(convert):
    model = live_model(GPTJ)
    optimizer = stepped(model, betas=(0.9, 0.95), weight_decay=0.1)
    checkpoint = convert(model, optimizer=optimizer, **training_preset(beta2=0.95, weight_decay=0.1))
    with pytest.warns(gptmap.GptmapWarning, match="weight_decay of 0.01, and the run had 0.1"):
        convert(model, optimizer=optimizer, **training_preset(beta2=0.95))
    with pytest.raises(gptmap.GptmapError, match="beta2"):
        convert(model, optimizer=optimizer, **training_preset())
    with pytest.raises(gptmap.GptmapError, match="beta2"):
        convert(checkpoint, gptmap.reshard, **training_preset())


@pytest.mark.parametrize(
    ("config", "options", "in_graph", "trains"),
    [
        (GPT2, {}, None, True),
        (GPT2, {"layout": "gpt2-generation"}, None, False),
        (GPT2, {"layout": "gpt2-classification"}, "head.optim.score.weight.first_order", True),
        (GPT2, {"layout": "gpt2-classification"}, "head.score.weight", False),
        (T5, {"optimizer": True}, None, True),
        (T5, {}, "lm_head.optim.head.weight.first_order", True),
    ],
)
def test_a_session_that_trained_and_was_left_without_a_fetch_is_refused(config, options, in_graph, trains):
    session = HostSession(config, **options)
    session._pb_session = SimpleNamespace(areHostWeightsInSync=lambda: False)
    if in_graph:
        session.ir = SimpleNamespace(main_graph=SimpleNamespace(variables=[SimpleNamespace(name=in_graph)]))
    with pytest.raises(gptmap.GptmapError, match="weights_to_host") if trains else nullcontext():
        gptmap.to_state_dict(session)
    with session:
        assert gptmap.to_state_dict(session)
    session._pb_session.areHostWeightsInSync = lambda: True
    assert gptmap.to_state_dict(session)


@pytest.mark.parametrize("wrapper", [None, "__bnb_optimizer_quant_state__"])
def test_the_32_bit_adam_of_bitsandbytes_goes_in_and_comes_back_under_its_own_names(convert, wrapper):
    model = live_model(GPTJ)
    plain = stepped(model).state_dict()
    moments = {key: {"state1": own["exp_avg"], "state2": own["exp_avg_sq"]} for key, own in plain["state"].items()}
    state = {key: {"step": 1, **({wrapper: own} if wrapper else own)} for key, own in moments.items()}
    torch.save({**plain, "state": state}, "optimizer.pt")
    checkpoint = convert(model, tp=2, dtype="float32", optimizer="optimizer.pt")
    assert gptmap.verify(checkpoint, model, optimizer=plain).passed
    back = torch.load(convert(checkpoint, gptmap.to_hf, like="optimizer.pt") / "optimizer.pt")["state"]
    assert all(torch.equal(back[key][name], moment) for key, own in moments.items() for name, moment in own.items())
    state[0]["qmap1"] = torch.ones(256)
    with pytest.raises(gptmap.GptmapError, match="qmap1"):
        convert(model, tp=2, optimizer={**plain, "state": state})


@pytest.mark.parametrize("lists_frozen", [False, True])
def test_frozen_parameters_are_named_as_the_cause(convert, lists_frozen):
    model = live_model(GPTJ)
    model.transformer.h[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if lists_frozen or weight.requires_grad)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    with pytest.raises(gptmap.GptmapError, match=r'frozen.*optimizer="fresh"'):
        convert(model, tp=2, optimizer=optimizer)
