"""There and back with transformers' Trainer, and with bare optimizers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmap
from gptmap.huggingface import folder_writer

from families import GPT2, GPTJ, LLAMA, T5
from support import (
    PATCHED,
    assert_refused,
    files,
    live_model,
    put_variable,
    succeeds,
    variables,
    write_model,
    write_tokenizer,
)

LAYOUTS = {"gpt2": "gpt2-pretraining", "gptj": "gptj-lm", "t5": "t5-lm"}
TINY = {**GPT2, "n_layer": 1, "n_embd": 8}
DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(14 * 6).reshape(14, 6) * 7 % 131]


def train(config, folder, resume=None, data=DATA, **settings):
    """Ten steps, of seven to an epoch. Returns the loss of each."""
    usual = {"max_steps": 10, "save_steps": 3, "logging_steps": 1, "learning_rate": 3e-3, "weight_decay": 0.1}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, report_to=[], disable_tqdm=True, **{**usual, **settings}
    )
    losses = []

    class Trainer(transformers.Trainer):
        def training_step(self, *arguments, **options):
            loss = super().training_step(*arguments, **options)
            losses.append(loss.item())
            return loss

    Trainer(model=live_model(config), args=arguments, train_dataset=data).train(resume_from_checkpoint=resume)
    return losses


def to_ipu(folder, config, out="ipu"):
    layout = LAYOUTS[config["model_type"]]
    gptmap.to_ipu(folder, out, optimizer=folder, tp=2, dtype="float32", layout=layout, **PATCHED)


def load(file):
    return torch.load(file, weights_only=True)


def state(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())


@pytest.mark.parametrize("config", [GPT2, GPTJ, T5], ids=LAYOUTS)
def test_the_losses_equal_an_uninterrupted_runs(config):
    losses = train(config, "run", warmup_steps=2)
    to_ipu("run/checkpoint-3", config)
    assert json.loads(Path("ipu/session_info.json").read_text())["steps"] == 3
    succeeds("reshard", "ipu", "four", "--tp", 4)
    assert succeeds("to-hf", "four", "back", "--like", "run/checkpoint-3").err == ""
    assert load("back/optimizer.pt")["param_groups"] == load("run/checkpoint-3/optimizer.pt")["param_groups"]
    assert train(config, "resumed", resume="back", warmup_steps=2) == losses[3:]


def test_a_sessions_own_save_needs_no_config_and_may_come_back_in_several_files(monkeypatch):
    losses = train(TINY, "run")
    to_ipu("run/checkpoint-3", TINY)
    session = gptmap.HostSession(TINY, tp=2, layout="gpt2-pretraining", dtype="float32", optimizer=True)
    session.load_checkpoint("ipu")
    assert session.session_state["steps"] == 3
    session.save_checkpoint("saved")
    assert not Path("saved/gptmap.json").exists()
    monkeypatch.setattr(folder_writer, "SHARD_BYTES", 5000)
    succeeds("to-hf", "saved", "back", "--like", "run/checkpoint-3")
    assert list(Path("back").glob("*.index.json"))
    assert train(TINY, "resumed", resume="back") == losses[3:]


@pytest.mark.parametrize(
    ("schedule", "warm_up"),
    [
        *((schedule, steps) for schedule in ("linear", "cosine", "constant_with_warmup") for steps in (0, 4)),
        ("constant", 4),  # which ignores the warm-up
        ("linear", 3),
    ],
)
def test_steps_on_the_ipu_move_the_run_on_as_its_own_would(schedule, warm_up):
    """The run's own later checkpoint stands for the IPU's work."""
    train(TINY, "run", lr_scheduler_type=schedule, warmup_steps=warm_up, logging_steps=500)
    to_ipu("run/checkpoint-9", TINY)
    for start in (3, 6):
        assert succeeds("to-hf", "ipu", f"from-{start}", "--like", f"run/checkpoint-{start}").err == ""
        back = Path(f"from-{start}")
        real = Path("run/checkpoint-9")
        assert load(back / "scheduler.pt") == load(real / "scheduler.pt")
        assert load(back / "optimizer.pt")["param_groups"] == load(real / "optimizer.pt")["param_groups"]
        assert [state(back)[key] for key in ("global_step", "epoch")] == [9, state(real)["epoch"]]


def test_a_run_that_was_moved_on_continues_with_the_right_data_and_rate():
    config = {**TINY, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    losses = train(config, "run")
    to_ipu("run/checkpoint-6", config)
    succeeds("to-hf", "ipu", "back", "--like", "run/checkpoint-3")
    assert train(config, "resumed", resume="back") == losses[6:]


def test_a_rate_that_cannot_be_known_is_refused_and_so_is_an_earlier_checkpoint():
    train(TINY, "run", lr_scheduler_type="polynomial", warmup_steps=4)
    to_ipu("run/checkpoint-6", TINY)
    file = "run/checkpoint-3/optimizer.pt"
    assert_refused("to-hf", "ipu", "--like", "run/checkpoint-3", saying=["cannot be known", f"--like {file}"])
    assert_refused("to-hf", "ipu", "--like", file, saying=["schedule", "--lr"])
    succeeds("to-hf", "ipu", "bare", "--like", file, "--lr", 0.5)
    assert {group["lr"] for group in load("bare/optimizer.pt")["param_groups"]} == {0.5}
    succeeds("to-hf", "ipu", "same-step", "--like", "run/checkpoint-6")
    assert_refused("to-hf", "ipu", "--like", "run/checkpoint-9", saying="3 before the run")
    torch.save([1], "run/checkpoint-3/scheduler.pt")
    assert_refused("to-hf", "ipu", "--like", "run/checkpoint-3", saying="scheduler")


@pytest.mark.parametrize("changes", [{"last_epoch": 6}, {"lr_lambdas": None}], ids=["for each process", "recursive"])
def test_a_scheduler_that_is_not_the_trainers_own_is_refused(changes):
    train(TINY, "run", lr_scheduler_type="constant")
    to_ipu("run/checkpoint-6", TINY)
    changed = {**load("run/checkpoint-3/scheduler.pt"), **changes}
    torch.save({key: value for key, value in changed.items() if value is not None}, "run/checkpoint-3/scheduler.pt")
    assert_refused("to-hf", "ipu", "--like", "run/checkpoint-3", saying="cannot be known")


def test_the_runs_hub_token_stays_behind():
    train(TINY, "run", hub_token="hf_placeholder")
    to_ipu("run/checkpoint-3", TINY)
    succeeds("to-hf", "ipu", "back", "--like", "run/checkpoint-3")
    assert [name for name, content in files(Path("back")).items() if b"hf_placeholder" in content] == []
    to_ipu("run/checkpoint-6", TINY, "later")
    assert_refused("to-hf", "later", "--like", "back", saying="the original run")


def test_arguments_that_do_not_explain_the_old_rate_are_not_believed():
    train(TINY, "run", lr_scheduler_type="cosine")
    train(TINY, "other", max_steps=3)
    to_ipu("run/checkpoint-6", TINY)
    arguments = Path("run/checkpoint-3/training_args.bin")
    for content in (Path("other/checkpoint-3/training_args.bin").read_bytes(), b"damaged"):
        arguments.write_bytes(content)
        assert_refused("to-hf", "ipu", "--like", arguments.parent, saying="cannot be known")


def test_a_warm_up_may_be_a_share_of_the_run():
    has_ratio = int(transformers.__version__.split(".")[0]) < 5
    train(TINY, "run", **{"warmup_ratio" if has_ratio else "warmup_steps": 0.35})
    to_ipu("run/checkpoint-6", TINY)
    succeeds("to-hf", "ipu", "back", "--like", "run/checkpoint-3")
    assert load("back/scheduler.pt") == load("run/checkpoint-6/scheduler.pt")


def test_given_hyperparameters_replace_the_runs():
    train(TINY, "run", weight_decay=0.0)
    to_ipu("run/checkpoint-6", TINY)
    succeeds("to-hf", "ipu", "back", "--like", "run/checkpoint-3", "--lr", 1, "--weight-decay", 0.5)
    groups = load("back/optimizer.pt")["param_groups"]
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.4, 0.5), (0.4, 0)]
    assert load("back/scheduler.pt")["base_lrs"] == [1, 1]


@pytest.mark.parametrize("wrap", [lambda saved: saved, lambda saved: {"epoch": 1, "optimizer_states": [saved]}])
@pytest.mark.parametrize("config", [GPT2, GPTJ, T5], ids=LAYOUTS)
def test_a_one_group_adamw_loads_again(config, wrap):
    model = live_model(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, betas=(0.8, 0.9))
    model(**{key: ids[None] for key, ids in DATA[1].items()}).loss.backward()
    optimizer.step()
    torch.save(wrap(optimizer.state_dict()), "last.ckpt")
    layout = LAYOUTS[config["model_type"]]
    gptmap.to_ipu(model, "ipu", tp=2, dtype="float32", optimizer="last.ckpt", layout=layout, **PATCHED)
    assert succeeds("to-hf", "ipu", "back", "--like", "last.ckpt").err == ""
    again = torch.optim.AdamW(live_model(config).parameters())
    again.load_state_dict(load("back/optimizer.pt"))
    assert again.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(again.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_refusals(gpt2, convert):
    model = live_model(TINY)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.save(optimizer.state_dict(), "tiny.pt")
    run = convert(gpt2, tp=2, optimizer="fresh", **PATCHED)
    assert_refused("to-hf", run, "--like", "tiny.pt", saying="parameters")
    assert_refused("to-hf", run, "--like", gpt2, saying="holds no optimizer")
    assert_refused("to-hf", run, "--like", "absent.pt", saying="absent.pt")
    assert_refused("to-hf", run, "--lr", 1, saying="need --optimizer")
    assert_refused("to-hf", run, "--optimizer", "--betas", 0.9, 1, saying="--betas")
    assert_refused("to-hf", convert(gpt2, tp=2), "--like", "tiny.pt", saying="no optimizer state")
    assert_refused("to-hf", convert(write_model(Path("llama"), LLAMA), tp=2), "--optimizer", saying="does not train")
    put_variable(run, next(name for name in variables(run) if name.endswith(".step")), np.float32("nan"))
    assert_refused("to-hf", run, "--optimizer", saying="step")


@pytest.mark.parametrize(("earlier", "later"), [(1, 6), (4, 5), (5, 8)])
def test_the_epoch_is_the_trainers_with_gradient_accumulation(earlier, later):
    if int(transformers.__version__.split(".")[0]) < 5:
        pytest.skip("older Trainers drop an epoch's last batches")
    train(GPTJ, "run", gradient_accumulation_steps=2, save_steps=1, max_steps=8)
    to_ipu(f"run/checkpoint-{later}", GPTJ)
    succeeds("to-hf", "ipu", "back", "--like", f"run/checkpoint-{earlier}")
    assert state("back")["epoch"] == pytest.approx(state(f"run/checkpoint-{later}")["epoch"])


def test_a_long_log_converts_and_other_files_are_named():
    train(GPTJ, "run", max_steps=3)
    run = Path("run/checkpoint-3")
    long = {**state(run), "log_history": [{"loss": 1 / 3, "note": "x" * 170}] * 50_000}
    (run / "trainer_state.json").write_text(json.dumps(long))
    for name in ("custom_checkpoint_0.pkl", "pytorch_model_fsdp.bin"):
        (run / name).write_text("old")
    to_ipu(run, GPTJ)
    assert "custom_checkpoint_0.pkl, pytorch_model_fsdp.bin" in succeeds("to-hf", "ipu", "back", "--like", run).err
    assert not Path("back/pytorch_model_fsdp.bin").exists()


def stepped(model):
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=0.25)
    model(**{name: ids[None] for name, ids in DATA[0].items()}).loss.backward()
    optimizer.step()
    return optimizer.state_dict()


def test_an_adam_that_counts_steps_in_its_groups(convert):
    model = live_model(GPTJ)
    plain = stepped(model)
    moments = {key: {kind: own[kind] for kind in ("exp_avg", "exp_avg_sq")} for key, own in plain["state"].items()}
    fused = {"state": moments, "param_groups": [{**group, "step": 1} for group in plain["param_groups"]]}
    assert files(convert(model, tp=2, optimizer=fused)) == files(convert(model, tp=2, optimizer=plain))


@pytest.mark.filterwarnings("ignore:The model uses the exact GELU")
def test_like_takes_a_nanogpt_file(convert):
    model = live_model(GPT2)
    sizes = {"n_layer": 2, "n_head": 4, "n_embd": 64, "block_size": 40, "vocab_size": 131}
    saved = stepped(model)
    for own in list(saved["state"].values())[2:10]:  # the layers' matrices, which follow the two embeddings
        own.update(exp_avg=own["exp_avg"].T, exp_avg_sq=own["exp_avg_sq"].T)
    tensors = {name: x.T if ".c_" in name else x.clone() for name, x in model.named_parameters() if x.ndim == 2}
    tensors.update({name: x for name, x in model.named_parameters() if x.ndim == 1})
    torch.save(
        {"model": {n: x.detach() for n, x in tensors.items()}, "optimizer": saved, "model_args": sizes}, "ckpt.pt"
    )
    export = convert(convert("ckpt.pt", tp=2, optimizer="ckpt.pt", **PATCHED), gptmap.to_hf, like="ckpt.pt")
    written = load(export / "optimizer.pt")
    assert [group["lr"] for group in written["param_groups"]] == [0.25, 0.25]
    assert torch.equal(written["state"][2]["exp_avg"], saved["state"][2]["exp_avg"].T)


OWN_CLASSIFIER = {**TINY, "vocab_size": 257, "pad_token_id": 0, "architectures": ["GPT2ForSequenceClassification"]}
LABELLED = [{**row, "labels": number % 3} for number, row in enumerate(DATA)]


@pytest.fixture
def classifier_losses():
    losses = train(OWN_CLASSIFIER, "run", data=LABELLED)
    start = write_tokenizer(Path("run/checkpoint-3"))
    gptmap.to_ipu(start, "ipu", optimizer=start, tp=2, dtype="float32", **PATCHED)
    return losses


@pytest.mark.parametrize("has_record", [True, False])
def test_a_classifier_resumes_without_the_rows_that_it_never_used(classifier_losses, has_record):
    if not has_record:
        Path("ipu/gptmap.json").unlink()
    assert succeeds("to-hf", "ipu", "back", "--like", "run/checkpoint-3").err == ""
    assert gptmap.diff("run/checkpoint-3", "back").equal
    assert train(OWN_CLASSIFIER, "resumed", resume="back", data=LABELLED) == classifier_losses[3:]


@pytest.mark.usefixtures("classifier_losses")
def test_a_classifier_keeps_the_rows_that_training_used():
    name = "optim.transformer.embeddings.word.weight.second_order"
    moment = variables(Path("ipu"))[name]
    moment.reshape(-1, 8)[259] = 0.25
    put_variable(Path("ipu"), name, moment)
    assert "keeps their rows" in succeeds("to-hf", "ipu", "back", "--like", "run/checkpoint-3").err
    assert load("back/optimizer.pt")["state"][0]["exp_avg_sq"][259].tolist() == [0.25] * 8
    assert transformers.AutoTokenizer.from_pretrained("back").cls_token_id == 259
    assert len(train({**OWN_CLASSIFIER, "vocab_size": 260}, "resumed", resume="back", data=LABELLED)) == 7
