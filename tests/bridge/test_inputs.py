"""Every command on every form of a model that it takes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import gptmap
from gptmap import GptmapError

from families import CLASSIFIER, FAMILIES, GPT2, GPTNEOX, weights
from shard_writers import write_deepspeed, write_distributed
from support import (
    assert_refused,
    assert_same,
    cli,
    exported,
    files,
    live_model,
    logits,
    rounded,
    succeeds,
    torch_weights,
    write_config,
    write_model,
    write_tokenizer,
)

CONFIG = {**GPT2, "vocab_size": 257}
TEXT = "The ferry left the harbour."
pytestmark = pytest.mark.filterwarnings("ignore:The QKV bias")


def described(folder):
    return write_tokenizer(write_config(Path(folder), CONFIG))


def as_torch_file(model):
    torch.save({"model": torch_weights(CONFIG)}, described("form") / "weights.pt")
    return "form/weights.pt"


def as_adapter(model):
    """Its update is zero, so it is the same model."""
    settings = {
        "peft_type": "LORA",
        "r": 1,
        "lora_alpha": 1,
        "target_modules": ["h.0.mlp.c_fc"],
        "fan_in_fan_out": True,
    }
    Path("form").mkdir()
    Path("form/adapter_config.json").write_text(json.dumps({**settings, "base_model_name_or_path": str(model)}))
    name = "base_model.model.transformer.h.0.mlp.c_fc"
    matrices = {f"{name}.lora_A.weight": np.ones((1, 64), "f"), f"{name}.lora_B.weight": np.zeros((256, 1), "f")}
    save_file(matrices, "form/adapter_model.safetensors")
    return "form"


def as_checkpoint(model, out="form", **options):
    return gptmap.to_ipu(model, out, tp=2, dtype="float32", sync=False, **options).path


HUGGING_FACE_FORMS = {
    "folder": lambda model: model,
    "torch file": as_torch_file,
    "adapter": as_adapter,
    "FSDP": lambda model: described(write_distributed("form", torch_weights(CONFIG), ranks=2)),
    "DeepSpeed": lambda model: described(write_deepspeed("form", torch_weights(CONFIG), ranks=2, stage=2)),
    "Trainer's run": lambda model: write_tokenizer(write_model(Path("form/checkpoint-5"), CONFIG)).parent,
}
POPXL_FORMS = {
    "checkpoint": as_checkpoint,
    "mapped folder": lambda model: as_checkpoint(model, tp2=2, graph="corrected", memmap=True),
    "IPU run": lambda model: as_checkpoint(model, "form/Run_31_12_2026_05_29/train_step_5").parents[1],
}
FORMS = {**HUGGING_FACE_FORMS, **POPXL_FORMS}


@pytest.fixture
def model():
    Path("text.txt").write_text(TEXT)
    return write_tokenizer(write_model(Path("model"), CONFIG))


def as_json(*arguments):
    return json.loads(succeeds(*arguments, "--json").out)


def only(result):
    (entry,) = result.get("checkpoints", [result])
    return entry


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.any_stack
def test_the_commands_that_take_any_model(form, model):
    source = FORMS[form](model)
    assert only(as_json("inspect", source, "--values"))["parameters"] == gptmap.inspect(model).parameters
    assert as_json("diff", model, source)["equal"]
    assert [degree["tp"] for degree in as_json("plan", source)["degrees"]] == [1, 2, 4]
    loss = only(as_json("run", source, "--text", "text.txt"))["loss"]
    assert loss == pytest.approx(gptmap.run(model, text=[TEXT]).loss, abs=1e-5)
    assert (
        as_json("run", source, "--prompt", "A", "--max-new-tokens", 2)["text"]
        == gptmap.run(model, prompt="A", max_new_tokens=2).text
    )
    assert as_json("to-hf", source, "clean")["path"] == str(Path("clean").resolve())
    assert_same(exported(Path("clean")), weights(CONFIG))
    assert Path("clean/vocab.json").is_file()
    assert_same(
        exported(Path(as_json("widen", source, "wide", "--tp", 3)["path"])),
        exported(gptmap.widen(model, "own", tp=3).path),
    )
    assert_refused("rescale", source, saying="needs no rescaling")


@pytest.mark.parametrize("form", HUGGING_FACE_FORMS)
def test_the_commands_that_take_a_hugging_face_model(form, model):
    source = FORMS[form](model)
    assert files(Path(as_json("to-ipu", source, "out", "--tp", 2)["path"])) == files(
        gptmap.to_ipu(model, "own", tp=2).path
    )
    assert as_json("verify", "out", source)["passed"]


@pytest.mark.parametrize("form", POPXL_FORMS)
def test_the_commands_that_take_a_checkpoint(form, model):
    source = FORMS[form](model)
    assert gptmap.diff(as_json("reshard", source, "out", "--tp", 4)["path"], model).equal
    assert as_json("verify", source, model)["passed"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hugging_face_model_runs_as_its_float32_checkpoint_does(family):
    model = write_tokenizer(write_model(Path("model"), {**FAMILIES[family], "vocab_size": 288}))
    task = {"prompt": TEXT, "max_new_tokens": 3} if family == "t5" else {"text": [TEXT]}
    own = gptmap.run(model, **task)
    converted = gptmap.run(as_checkpoint(model), **task)
    assert own.text == converted.text
    assert own.loss == pytest.approx(converted.loss, abs=1e-5)


def test_a_baseline_has_transformers_loss_even_where_the_stock_graph_differs():
    config = {**CONFIG, "layer_norm_epsilon": 1e-2}
    model = write_tokenizer(write_model(Path("model"), config))
    ids = torch.tensor([[0, 1, 2, 3]])
    assert gptmap.run(model, text=['!"#$']).loss == pytest.approx(
        live_model(config)(ids, labels=ids).loss.item(), abs=1e-5
    )


def test_a_live_model_and_a_state_dict_run_and_export(model):
    loss = gptmap.run(model, text=[TEXT]).loss
    assert gptmap.run(live_model(CONFIG), text=[TEXT], tokenizer=model).loss == pytest.approx(loss, abs=1e-6)
    assert_same(exported(gptmap.to_hf(weights(CONFIG), "out", config=CONFIG).path), weights(CONFIG))


def test_a_classifier_scores_the_same_in_both_forms_and_is_exported_as_it_is():
    config = {**CLASSIFIER, "vocab_size": 257, "pad_token_id": 256}
    model = write_tokenizer(write_model(Path("model"), config))
    assert gptmap.run(model, text=[TEXT]).scores[0] == pytest.approx(
        gptmap.run(as_checkpoint(model), text=[TEXT]).scores[0], abs=1e-5
    )
    assert_same(exported(gptmap.to_hf(model, "clean").path), weights(config))
    assert gptmap.plan("form", tp=2).layout == "gpt2-classification"


def test_a_checkpoint_is_rescaled_as_its_model_is():
    tensors = weights(GPTNEOX)
    tensors["embed_out.weight"] += 30
    tensors["gpt_neox.final_layer_norm.bias"] += 1
    model = write_model(Path("model"), GPTNEOX, tensors)
    assert_same(exported(gptmap.rescale(as_checkpoint(model), "out").path), exported(gptmap.rescale(model, "own").path))


def test_to_hf_keeps_the_dtype_unless_it_is_mixed_or_there_is_an_optimizer():
    halves = rounded(weights(GPT2))
    model = write_model(Path("model"), GPT2, halves)
    assert_same(exported(gptmap.to_hf(model, "same").path), halves)
    mixed = {**halves, "transformer.ln_f.bias": weights(GPT2)["transformer.ln_f.bias"]}
    assert_same(exported(gptmap.to_hf(mixed, "mixed", config=GPT2).path), rounded(mixed, "float32"))
    assert_refused("to-hf", model, "--optimizer", saying="no optimizer state")

    tensors = {name: tensor.half() for name, tensor in torch_weights(GPT2).items()}
    adam = {name: {"exp_avg": tensor.float(), "exp_avg_sq": tensor.float() ** 2} for name, tensor in tensors.items()}
    run = write_config(write_distributed("run", tensors, 2, adam), GPT2)
    assert_same(exported(gptmap.to_hf(run, "resumable", optimizer=True).path), rounded(halves, "float32"))
    state = torch.load("resumable/optimizer.pt")["state"][0]
    assert torch.equal(state["exp_avg"], adam["transformer.wte.weight"]["exp_avg"])


def test_nanogpts_file_becomes_a_folder_that_transformers_loads():
    model = live_model({**GPT2, "activation_function": "gelu"})
    tensors = {
        name: value.T if ".c_" in name and value.ndim == 2 else value for name, value in torch_weights(GPT2).items()
    }
    arguments = {"block_size": 40, "n_layer": 2, "n_head": 4, "n_embd": 64, "vocab_size": 131}
    torch.save({"model": tensors, "model_args": arguments}, "ckpt.pt")
    np.testing.assert_allclose(logits(gptmap.to_hf("ckpt.pt", "out", format="bin").path), logits(model), atol=1e-6)


def test_to_ipu_takes_a_tokenizer(model):
    bare = write_model(Path("bare"), CONFIG)
    succeeds("to-ipu", bare, "out", "--tp", 2, "--tokenizer", model)
    assert files(Path("out")) == files(gptmap.to_ipu(model, "own", tp=2).path)


def test_chat_puts_the_prompt_into_the_template(model):
    import transformers

    with pytest.raises(GptmapError, match="no chat template"):
        gptmap.run(model, prompt="Hi", chat=True)
    template = (
        "<|endoftext|>{{ messages[0].role }}: {{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}"
    )
    (model / "chat_template.jinja").write_text(template)
    if hasattr(transformers.PreTrainedTokenizerBase, "apply_chat_template"):
        assert gptmap.run(model, prompt="Hi", chat=True) == gptmap.run(model, prompt="<|endoftext|>user: Hi A:")
    else:
        assert "transformers 4.35" in cli("run", model, "--prompt", "Hi", "--chat").err


def test_a_model_that_stops_at_once_says_so(model):
    assert not gptmap.run(model, prompt="A").stopped_at_once
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(257))}))
    assert "stopped at once" in succeeds("run", model, "--prompt", "A").out


def test_diff_gives_one_figure_for_the_whole_model(model):
    before = weights(CONFIG)
    after = {**before, "transformer.ln_f.bias": before["transformer.ln_f.bias"] + 1}
    result = gptmap.diff(model, write_model(Path("after"), CONFIG, after))
    assert result.relative == pytest.approx(
        np.sqrt(64 / sum(np.square(values).sum() for values in before.values())), rel=1e-5
    )
    assert f"The whole model has changed by {result.relative:.1e}" in str(result)
    assert gptmap.diff(model, model).relative == 0


@pytest.mark.parametrize(
    "words",
    [
        "to-ipu model out",
        "to-ipu model",
        "to-hf ./absent out",
        "plan model --tp x",
        "run model",
        "init nothing_known out --tp 1",
    ],
)
def test_a_refusal_prints_one_object_with_the_error(words, model):
    result = cli(*words.split(), "--json")
    assert result.status == 2
    assert json.loads(result.out)["error"].splitlines()[0] in result.err


def test_nan_fails_a_check_with_status_1_and_a_conversion_with_2(model):
    tensors = weights(CONFIG)
    tensors["transformer.wpe.weight"][-1, 0] = np.nan  # at a position that the text does not reach
    broken = write_tokenizer(write_model(Path("broken"), CONFIG, tensors))
    result = cli("run", broken, "--text", "text.txt", "--json")
    assert result.status == 1
    assert "NaN" in json.loads(result.out)["error"]
    assert_refused("to-ipu", broken, "--tp", 2, saying="NaN")
    assert_refused("to-hf", broken, saying="NaN")


@pytest.mark.parametrize("command", ["to-ipu", "to-hf", "reshard", "run", "verify", "launch"])
def test_rare_options_come_last_in_the_help(command):
    usual, _, rare = succeeds(command, "--help").out.partition("Rarely needed:")
    assert "--allow-config-mismatch" in rare
    assert all(line.startswith("  ") for line in rare.splitlines() if line)
    assert "--salvage" not in usual
    assert "--from-tp" not in usual
