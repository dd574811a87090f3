"""Loading, saving and rescuing the sessions of a launched script."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError

from launching import CONFIGS, TRAINING_SCRIPTS, Application, assert_trained, holds
from support import cli, variables, write_model


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
def test_a_save_describes_itself_and_resumes_at_another_degree(name, probe):
    app = Application(name)
    (saved,) = app.train("--save", "run", "--beta2", 0.95).checkpoints
    assert gptmap.inspect(saved, values=True).faults == ()
    gptmap.to_hf(saved, "with-optimizer", optimizer=True)
    assert Path("with-optimizer/vocab.json").is_file()
    (resumed,) = app.train("--load", saved, "--training.steps", 3, "--beta2", 0.95, "--save", "more", tp=4).checkpoints
    assert_trained(resumed, app.model, steps=4)
    assert {float(count) for key, count in variables(resumed).items() if key.endswith(".step")} == {4}
    assert probe.seen["position"] == "after 2 batches"


@pytest.mark.filterwarnings("ignore:The session has no optimizer variables", "ignore:The checkpoint has no optimizer")
@pytest.mark.parametrize(("saving", "loading"), [("optimizer-state", ()), ((), "optimizer-state")])
def test_load_takes_a_save_from_with_or_without_the_mends(saving, loading):
    app = Application("gpt2")
    (saved,) = app.train("--save", "run", skip_mend=saving).checkpoints
    (saved / "gptmap.json").unlink()
    app.train("--load", saved, "--training.steps", 2, export="tuned", skip_mend=loading)
    assert_trained("tuned", app.model, steps=3)


@pytest.mark.filterwarnings("ignore:The QKV bias")
def test_load_takes_a_checkpoint_of_the_stock_graph(probe):
    app = Application("gpt3")
    stock = gptmap.to_ipu(app.model, "stock", tp=2, tp2=2, dtype="float32").path
    app.train("--load", stock, "--training.steps", 0, export="tuned")
    assert_trained("tuned", gptmap.to_hf(stock, "folded").path, steps=1)


def test_a_checkpoint_that_lacks_a_weight_is_refused(probe):
    app = Application("gptj")
    checkpoint = gptmap.to_ipu(app.model, "checkpoint", tp=2).path
    next((checkpoint / "model").glob("*decoder.1.*qkv*")).unlink()
    with pytest.raises(gptmap.MissingKeysError):
        app.launch("run_validation.py", "--load", checkpoint)
    assert probe.events == []


def test_each_checkpoint_of_a_pattern_is_validated(probe):
    app = Application("t5")
    for steps in (0, 1):
        app.train("--training.steps", steps, "--save", "run", overwrite=True)
    app.launch("run_validation.py", "--load", "run_train_step_*")
    first, second = (gptmap.HostSession.from_arrays(arrays) for arrays in probe.seen["validated"])
    assert holds(first, gptmap.to_hf("run_train_step_0", "first").path)
    assert holds(second, gptmap.to_hf("run_train_step_1", "second").path)


@pytest.mark.filterwarnings("ignore:The session has no optimizer variables")
def test_a_save_over_an_older_one_leaves_none_of_its_files():
    app = Application("gpt2")
    app.train("--save", "run")
    bare = write_model(Path("bare"), CONFIGS["gpt2"])
    (saved,) = app.train("--save", "run", model=bare, skip_mend="optimizer-state", overwrite=True).checkpoints
    assert not gptmap.inspect(saved).has_optimizer
    assert not (saved / "vocab.json").exists()


@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
@pytest.mark.parametrize(
    ("trouble", "error", "steps"), [(RuntimeError(), RuntimeError, 2), (interrupt, KeyboardInterrupt, 3)]
)
@pytest.mark.any_stack
def test_a_run_that_ends_early_is_rescued_and_keeps_its_earlier_save(name, trouble, error, steps, probe, capsys):
    app = Application(name)
    probe.trouble[3] = trouble
    with pytest.raises(error):
        app.train("--training.steps", 9, "--save", "run", "--checkpoint.steps", 5, export="tuned")
    rescued = Path(f"run_rescued_step_{steps}")
    assert rescued.name in capsys.readouterr().err
    assert_trained("run_train_step_0", app.model, steps=1)
    assert_trained(rescued, app.model, steps=steps)
    assert not Path("tuned").exists()
    app.train("--training.steps", 3, "--load", rescued, export="tuned")
    assert_trained("tuned", app.model, steps=4)


def test_a_failed_export_leaves_a_checkpoint_and_overwrites_no_earlier_rescue(probe):
    app = Application("gptj")
    Path("tuned_rescued_step_2").mkdir()
    probe.trouble[2] = lambda: Path("tuned").write_text("in the way")
    with pytest.raises(GptmapError, match="is a file"):
        app.train(export="tuned")
    assert_trained("tuned_rescued_step_2_again_1", app.model, steps=2)


def test_diverged_weights_are_rescued_although_they_cannot_be_exported(probe):
    app = Application("gpt2")

    def diverge():
        next(iter(probe.sessions[0]._device.values()))[...] = np.nan

    probe.trouble[1] = diverge
    with pytest.raises(GptmapError, match="NaN"):
        app.train(export="tuned")
    assert gptmap.inspect("tuned_rescued_step_2", values=True).faults


def test_stale_weights_are_not_passed_off_as_a_rescue(probe, capsys):
    app = Application("gpt2")

    def lose_the_device():
        probe.sessions[0].weights_to_host = lambda: 1 / 0
        raise RuntimeError

    probe.trouble[2] = lose_the_device
    with pytest.raises(RuntimeError):
        app.train(export="tuned")
    assert "are lost" in capsys.readouterr().err
    assert not list(Path().glob("tuned*"))


def test_a_script_that_ignores_its_save_path_is_saved_all_the_same():
    app = Application("gptj")
    app.edit("graphs.py", "if config.checkpoint.save and", "if False and")
    (saved,) = app.train("--save", "run").checkpoints
    assert_trained(saved, app.model, steps=2)


def test_an_export_is_as_private_as_its_model():
    app = Application("gpt2")
    app.model.chmod(0o700)
    assert app.train(export="private").export.stat().st_mode & 0o077 == 0
    app.model.chmod(0o755)
    assert app.train(export="public").export.stat().st_mode & 0o005


@pytest.mark.parametrize("index", [0, 1])
def test_under_poprun_every_instance_fills_and_fetches_and_only_the_first_writes(index, probe, monkeypatch):
    monkeypatch.setattr("popdist.COUNT", 2)
    monkeypatch.setattr("popdist.INDEX", index)
    app = Application("gptj")
    app.train("--save", "run", export="tuned")
    assert probe.events == ["compile", "run", "run", "fetch", "fetch"]
    assert not any(np.isnan(variable.data).any() for variable in probe.sessions[0].state.tensors)
    written = {path.name for path in Path().iterdir()} - {"model", "popxl"}
    assert written == (set() if index else {"run_train_step_1", "tuned"})


def test_under_poprun_a_failed_instance_does_not_fetch_alone(probe, monkeypatch):
    monkeypatch.setattr("popdist.COUNT", 2)
    probe.trouble[2] = RuntimeError()
    with pytest.raises(RuntimeError):
        Application("gpt2").train(export="tuned")
    assert "fetch" not in probe.events


@pytest.mark.parametrize("name", ["gpt2", "gptj"])
@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_a_trainers_run_goes_in_with_its_optimizer_and_resumes_afterwards(name, probe):
    import transformers

    def trainer(start, folder):
        settings = {"max_steps": 8, "save_steps": 3, "learning_rate": 1e-3, "adam_beta2": 0.95, "weight_decay": 0.1}
        arguments = transformers.TrainingArguments(folder, optim="adamw_torch", report_to=[], **settings)
        rows = [{"input_ids": ids, "labels": ids} for ids in np.arange(64 * 4).reshape(64, 4).tolist()]
        return transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(start), arguments, train_dataset=rows
        )

    app = Application(name)
    trainer(app.model, "gpu").train()
    run = {"model": "gpu/checkpoint-3", "optimizer": "gpu/checkpoint-3", "tokenizer": app.model}
    assert "steps: 7" in app.train(**run, trial=True, dry_run=True).preset
    with pytest.raises(GptmapError, match="betas"):
        app.train("--beta2", 0.999, **run, trial=True)

    app.train("--training.steps", 4, **run, export="back")
    settings = probe.seen["config"].training.optimizer
    assert settings.beta2 == 0.95
    assert settings.weight_decay == 0.1
    assert settings.learning_rate.maximum == 1e-3
    assert probe.seen["epsilon"] == 1e-8
    assert json.loads(Path("back/trainer_state.json").read_text())["global_step"] == 5

    resumed = trainer("back", "again")
    resumed.train("back")
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {8}


def test_a_checkpoint_as_the_model_resumes_its_data_unless_the_optimizer_is_fresh(probe):
    app = Application("gptj")
    (saved,) = app.train("--save", "run").checkpoints
    app.train(model=saved, optimizer="fresh", trial=True)
    assert "position" not in probe.seen
    app.train("--training.steps", 2, model=saved, trial=True)
    assert probe.seen["position"] == "after 2 batches"


def test_a_second_training_session_and_a_change_of_directory_lose_nothing():
    app = Application("gptj")
    twice = "    train(config, finetuning(config), pretrained)()\n"
    app.edit(
        "run_finetuning.py",
        twice,
        f"{twice}    import os\n    os.chdir('popxl')\n    config.training.steps = 2\n{twice}",
    )
    start = app.model.resolve()
    here = Path.cwd()
    (first,) = app.train(model=start, export="tuned").checkpoints
    assert_trained(first, start, steps=2)
    assert_trained(here / "tuned", start, steps=3)


def test_signals_are_obeyed_after_a_mapped_folder_is_written(probe, monkeypatch):
    monkeypatch.setattr("gptmap.execution.ranks._exits_when_done", True)  # as the command line has it
    probe.trouble[1] = interrupt
    script = Application("gpt3").folder / "run_pretraining.py"
    assert cli("launch", script, "--model", "model", "--tp", 2, "--trial", "--", "--memmap_dir", "mapped").status == 130
