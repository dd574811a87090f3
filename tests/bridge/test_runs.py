"""The folder of a whole training run."""

import json
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError
from gptmap.formats.run_listing import list_checkpoints

from families import GPT2, weights
from support import ROOT, assert_refused, cli, succeeds, write_model, write_tokenizer

pytestmark = pytest.mark.any_stack
CONFIG = {**GPT2, "vocab_size": 257}
SCALES = {20: 3, 100: 0.1, 1000: 2}  # of the final norm, whose smallest gives the lowest loss


def save(folder, scale):
    tensors = weights(CONFIG)
    tensors["transformer.ln_f.weight"] *= scale
    return write_tokenizer(write_model(Path(folder), CONFIG, tensors))


@pytest.fixture(params=["checkpoint-{}", "gpt2_train_step_{}"])
def run(request):
    """Return each checkpoint's folder by its step. They are a Trainer's, or an IPU script's."""
    Path("text.txt").write_text("The ferry left the harbour.")
    folders = {step: Path("run", request.param.format(step)) for step in SCALES}
    for step, folder in folders.items():
        if "train_step" in folder.name:
            gptmap.to_ipu(save(f"source{step}", SCALES[step]), folder, tp=2, sync=False)
        else:
            save(folder, SCALES[step])
    return folders


def test_run_gives_a_row_for_each_checkpoint_and_marks_the_best(run):
    header, *rows = succeeds("run", "run", "--text", "text.txt").out.splitlines()
    assert header.split() == ["step", "checkpoint", "loss"]
    assert [row.split()[0] for row in rows] == ["20", "100", "1000"]
    assert [row.endswith("best") for row in rows] == [False, True, False]
    assert rows[0].count("█") > rows[2].count("█") > rows[1].count("█") > 0


def test_each_entry_is_what_the_command_gives_for_that_checkpoint(run):
    for command in (["run", "--text", "text.txt"], ["inspect", "--values"]):
        entries = json.loads(succeeds(*command, "run", "--json").out)["checkpoints"]
        for entry, (step, folder) in zip(entries, run.items()):
            alone = json.loads(succeeds(*command, folder, "--json").out)
            assert entry == {**alone, "step": step, "path": str(folder)}
        assert len(entries) == 3


@pytest.mark.parametrize("command", [["run", "--text", "text.txt"], ["inspect", "--values"]])
def test_a_bad_checkpoint_hides_no_other_and_the_status_is_the_worst(command):
    Path("text.txt").write_text("The ferry left the harbour.")
    save("run/checkpoint-1", np.nan)
    save("run/checkpoint-2", 1)
    result = cli(*command, "run")
    assert result.status == 1
    assert "NaN" in result.out
    Path("run/checkpoint-3").mkdir()
    result = cli(*command, "run", "--json")
    assert result.status == 2
    _, sound, empty = json.loads(result.out)["checkpoints"]
    assert "error" not in sound
    assert "holds no weights" in empty["error"]
    assert_refused("to-hf", "run", "--step", "latest", saying="checkpoint-3 holds no weights")


def test_step_chooses_a_checkpoint(run):
    assert gptmap.diff(gptmap.to_hf("run", "last", step="latest").path, run[1000]).equal
    assert succeeds("diff", "run", run[100], "--step", 100)
    assert not gptmap.diff("run", run[100], step=20).equal
    assert gptmap.run("run", text="text.txt", step=20).loss == gptmap.run(run[20], text="text.txt").loss
    assert gptmap.inspect("run", step=20).layers == 2
    session = gptmap.HostSession(CONFIG, tp=2)
    gptmap.load_into(session, "run", step=100)
    assert gptmap.diff(session, run[100]).equal


def test_several_checkpoints_need_a_step_that_they_have(run):
    assert_refused("to-hf", "run", saying=["steps 20, 100, 1000", "--step latest"])
    assert_refused("to-hf", "run", "--step", 7, saying="no checkpoint of step 7")
    assert_refused("to-hf", "run", "--step", "best", saying="a step's number, or latest")
    assert_refused("to-hf", run[20], "--step", 20, saying="there is no such folder")
    assert "--step" in cli("run", "run", "--prompt", "A").err


def test_a_final_model_beside_the_checkpoints_is_the_model_unless_a_step_is_given():
    early = save("run/checkpoint-5", 2)
    final = save("run", 3) / "model.safetensors"
    assert gptmap.diff("run", final).equal
    assert gptmap.diff("run", early, step=5).equal


def test_two_starts_with_one_step_are_not_guessed_between():
    for start in ("Run_01_01_2026_10_00", "Run_02_01_2026_10_00"):
        save(f"run/{start}/train_step_5", 1)
    assert len(gptmap.inspect("run").checkpoints) == 2
    with pytest.raises(GptmapError, match="several checkpoints of step 5"):
        gptmap.plan("run", step="latest")


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-500", 500),
        ("gpt2_1.5_train_step_30", 30),
        ("ckpt2_train_step_30.v2", 30),
        ("tuned_rescued_step_7_again_1", 7),
        ("global_step3", 3),
        ("epoch_2", 2),
        ("12", 12),
        ("gpt2", None),
        ("llama-7b", None),
        ("tmp-checkpoint-500", None),
        ("run_rescued_step_7.partial", None),
    ],
)
def test_a_step_is_the_number_in_a_folders_name(name, step):
    save(Path("run", name), 1)
    assert [saved.step for saved in list_checkpoints(Path("run"))] == ([] if step is None else [step])


def test_memory_does_not_grow_with_the_checkpoints_and_progress_is_reported():
    def peak(folder, count):
        for step in range(count):
            save(f"{folder}/checkpoint-{step}", 1)
        shares = []
        tracemalloc.start()
        gptmap.run(folder, text=["A text."], progress=lambda done, total: shares.append(done / total))
        largest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert shares == sorted(shares)
        assert shares[-1] == 1
        return largest

    peak("warm-up", 1)
    one_model = sum(values.nbytes for values in weights(CONFIG).values())
    assert peak("many", 6) - peak("few", 2) < one_model


def test_the_example_exports_the_best_checkpoint(run, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", "run", "text.txt", "best"])
    runpy.run_path(str(ROOT / "examples" / "export_the_best_checkpoint.py"))
    assert gptmap.diff("best", run[100]).equal
