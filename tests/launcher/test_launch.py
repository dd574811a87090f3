"""What `launch` does for every script: the preset, the model, the tokenizer and the command line."""

import io
import json
import sys
from pathlib import Path

import pytest
import yaml

import gptmap
from gptmap import GptmapError

from families import GPTJ
from launching import CONFIGS, DOUBLES, TRAINING_SCRIPTS, Application, assert_trained, forget_sdk, holds
from support import cli, files, write_model

OWN_SCRIPT = """
import sys
from pretraining import pretraining
from utils.setup import gpt_config_setup

config, *_ = gpt_config_setup("config/pretraining.yml", "release", "pod16", CLI_args=[])
session = pretraining(config)
with session:
    for _ in range(int(sys.argv[2])):
        session.run()
sys.exit(0)
"""


@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
def test_a_training_script_runs_unedited_and_its_model_comes_back(name):
    app = Application(name)
    before = files(app.folder)
    result = app.train("--training.steps", 2, export="tuned")
    assert result.export == Path("tuned").resolve()
    assert_trained("tuned", app.model, steps=3)
    assert (result.export / "vocab.json").read_bytes() == (app.model / "vocab.json").read_bytes()
    assert {name: code for name, code in files(app.folder).items() if "__pycache__" not in name} == before


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("gpt2", "run_generative_inference.py"),
        ("gptj", "run_validation.py"),
        ("t5", "run_validation.py"),
        ("llama", "run-inference.py"),
        ("dolly", "run-inference.py"),
        ("bloom", "run_inference.py"),
    ],
)
@pytest.mark.any_stack
def test_an_inference_script_gets_the_model(name, script, probe, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    app = Application(name)
    app.launch(script)
    assert holds(probe.sessions[0], app.model)


def test_a_checkpoint_brings_its_degree_and_dtype(probe):
    app = Application("gptj")
    checkpoint = gptmap.to_ipu(app.model, "checkpoint", tp=4, dtype="float32").path
    gptmap.launch(app.folder / "run_validation.py", model=checkpoint)
    assert probe.seen["config"].execution.tensor_parallel == 4
    assert probe.seen["config"].model.precision == "float32"
    assert holds(probe.sessions[0], app.model)


def test_a_config_alone_gives_the_weights_of_init(capsys):
    app = Application("gpt2")
    app.train("--training.steps", 0, model=app.model / "config.json", export="tuned")
    start = gptmap.to_hf(gptmap.init(app.model, "new", tp=2, dtype="float32").path, "start").path
    assert_trained("tuned", start, steps=1)
    assert "random weights" in capsys.readouterr().err


def test_a_folder_whose_weights_are_missing_does_not_start_from_scratch():
    app = Application("gpt2")
    (app.model / "model.safetensors").unlink()
    with pytest.raises(GptmapError, match="weights"):
        app.train(trial=True)


def test_the_tokenizer_may_come_from_elsewhere(probe):
    app = Application("t5")
    bare = write_model(Path("bare"), CONFIGS["t5"])
    app.train(model=bare, tokenizer=app.model, export="tuned")
    assert Path("tuned/vocab.json").is_file()
    assert probe.seen["ids"] == [0] + [256] * 15


def test_settings_come_from_the_recipe_then_the_named_preset_and_last_the_scripts_arguments(probe):
    app = Application("gpt2")
    app.train("--training.steps", 0, preset="pod16", tp=None, trial=True)
    config = probe.seen["config"]
    assert config.model.layers == 2
    assert config.training.optimizer.learning_rate.maximum == 1e-5
    assert config.execution.tensor_parallel == 4
    assert config.execution.data_parallel == 4
    assert config.training.global_batch_size == 64
    assert config.training.steps == 0


def test_a_given_degree_wins_over_the_named_preset():
    result = Application("gpt2").train(preset="pod16", tp=2, trial=True, dry_run=True)
    assert yaml.safe_load(result.preset)["release"]["pod16"]["execution"]["tensor_parallel"] == 2


def test_a_script_of_ones_own_runs_in_the_applications_folder():
    app = Application("gpt2")
    (app.folder / "mine.py").write_text(OWN_SCRIPT)
    app.launch("mine.py", "--count", 4, export="tuned", dry_run=True)
    app.launch("mine.py", "--count", 4, export="tuned")
    assert_trained("tuned", app.model, steps=4)


def test_a_script_that_imports_gptmaps_own_mapping_runs_too(probe):
    app = Application("gptj")
    app.edit("run_validation.py", "from modelling.hf_mapping", "from gptmap.gptj")
    app.launch("run_validation.py")
    assert holds(probe.sessions[0], app.model)


def test_the_process_is_left_as_it_was(monkeypatch):
    import popxl_addons
    import transformers

    monkeypatch.setitem(sys.modules, "config", json)
    before = list(sys.path), list(sys.argv), sys.modules["__main__"], dict(vars(popxl_addons.TaskSession))
    Application("gpt2").train(trial=True)
    assert (sys.path, sys.argv, sys.modules["__main__"], dict(vars(popxl_addons.TaskSession))) == before
    assert sys.modules["config"] is json
    assert "pretraining" not in sys.modules
    assert transformers.AutoTokenizer.from_pretrained.__name__ == "from_pretrained"


def test_the_command_prints_a_line_for_each_mend():
    app = Application("gpt3")
    flags = "--model model --tp 2 --tp2 2 --export tuned --skip-mend layer-norm-gradient -- --training.steps 0"
    result = cli("launch", app.folder / "run_pretraining.py", *flags.split())
    assert result.status == 0
    mends = [line.split(":")[1] for line in result.err.splitlines() if line.startswith("gptmap: mend")]
    assert mends == [" mend qkv-bias-grouping", " mend optimizer-state"]


def test_the_exit_status_tells_a_failed_script_from_a_refusal(probe):
    script = Application("gpt2").folder / "run_pretraining.py"
    probe.trouble[1] = OSError("The link is down.")
    failed = cli("launch", script, "--model", "model", "--tp", 2, "--trial")
    assert failed.status == 1
    assert "OSError: The link is down." in failed.err
    refused = cli("launch", script, "--model", "model", "--tp", 2)
    assert refused.status == 2
    assert "--trial" in refused.err
    assert "Traceback" not in refused.err


def test_a_dry_run_needs_no_sdk_and_writes_nothing():
    script = Application("gpt3").folder / "run_pretraining.py"
    sys.path.remove(str(DOUBLES / "sdk"))
    forget_sdk()
    command = ["launch", script, "--model", "model", "--tp", 2, "--tp2", 2, "--export", "tuned"]
    result = cli(*command, "--dry-run", "--", "--memmap_dir", "mapped")
    assert result.status == 0
    assert "tensor_parallel_2: 2" in result.out
    assert "mend layer-norm-gradient" in result.out
    assert sorted(path.name for path in Path().iterdir()) == ["model", "popxl"]
    assert "Poplar SDK" in cli(*command).err


@pytest.mark.parametrize("flag", ["--config", "--conf", "--config=tiny", "--hf_model", "--hf"])
def test_the_options_that_launch_takes_over_are_refused(flag):
    with pytest.raises(GptmapError, match="itself"):
        Application("gpt2").train(flag, "tiny", trial=True)


def test_a_model_of_another_application_is_refused():
    with pytest.raises(GptmapError, match="runs in Graphcore's GPT-J application"):
        Application("gpt2").train(model=write_model(Path("other"), GPTJ), trial=True)


def test_a_script_that_cannot_be_placed_is_refused():
    app = Application("gpt2")
    for folder, saying in ((app.folder, "imports none of pretraining"), (Path(), "not the popxl folder")):
        (folder / "mine.py").write_text("print(1)")
        with pytest.raises(GptmapError, match=saying):
            gptmap.launch(folder / "mine.py", model=app.model, tp=2)
