"""inspect, --dry-run, and the command as a process."""

import inspect
import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import gptmap
from gptmap.cli import app

from support import GPT2, GPTMAP, assert_refused, cli, succeeds, weights, write_model

pytestmark = pytest.mark.any_stack


def test_inspect_a_hugging_face_model(gpt2):
    found = json.loads(succeeds("inspect", gpt2, "--json").out)
    count = sum(array.size for array in weights(GPT2).values())
    assert found["kind"] == "huggingface"
    assert found["dtype"] == "float32"
    assert found["parameters"] == count
    assert found["bytes"] == 4 * count
    block = (12 * 64 * 64 + 7 * 64) // 4 + 6 * 64
    embeddings = (48 + 16) * 64
    assert list(found["bytes_per_ipu"]) == ["1", "2", "4"]
    assert found["bytes_per_ipu"]["4"] == 2 * (2 * block + embeddings + 2 * 64)


def test_inspect_a_checkpoint_that_an_ipu_saved():
    session = gptmap.HostSession("gptj_micro", tp=2, optimizer=True)
    session.add_session_state_info({"steps": 7})
    session.save_checkpoint("saved")
    found = gptmap.inspect("saved")
    assert found.layout == "gptj-lm"
    assert found.tp == 2
    assert found.steps == 7
    assert found.has_optimizer
    assert found.heads is None
    assert "not recorded" in succeeds("inspect", "saved").out


def test_dry_run_checks_and_prints_but_reads_no_weight():
    source = write_model(Path("nan"), GPT2, {name: x * np.nan for name, x in weights(GPT2).items()})
    plan = succeeds("to-ipu", source, "out", "--tp", 4, "--dry-run").out
    assert "transformer.h.{0-1}.attn.c_attn.weight\n  -> transformer.decoder.{0-1}.attention.heads.qkv.weight" in plan
    assert "float16 (4, 64, 48), Q, K, V each / 4" in plan
    assert os.listdir() == ["nan"]
    assert_refused("to-ipu", source, "--tp", 3, "--dry-run", saying="Degrees")


@pytest.mark.parametrize("command", [["to-hf"], ["reshard", "--tp", 1]])
def test_dry_run_of_a_checkpoint(gptj, convert, command):
    assert "fwd.transformer.decoder.{0-1}.ln_1.bias" in succeeds(*command, convert(gptj, tp=2), "out", "--dry-run").out
    assert os.listdir() == ["gptj"]


def test_version():
    assert succeeds("--version").out == f"gptmap {gptmap.__version__}\n"


def imports_of(*arguments):
    run = subprocess.run([sys.executable, "-X", "importtime", *GPTMAP[1:], *arguments], capture_output=True, text=True)
    assert run.returncode == 0
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def test_commands_import_only_what_they_need(gpt2):
    heavy = {"torch", "transformers", "scipy", "huggingface_hub", "popxl", "mpi4py"}
    assert not imports_of("--help") & {*heavy, "numpy"}
    assert imports_of("to-ipu", "gpt2", "ipu", "--tp", "2") & {*heavy, "numpy"} == {"numpy"}
    assert not (imports_of("to-hf", "ipu", "hf") | imports_of("inspect", "ipu")) & heavy


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [("torch", "verify a b", "torch"), ("omegaconf", "finetune r", "train"), ("mpi4py", "to-hf a b --mpi", "mpi")],
)
def test_a_missing_extra_is_named(module, command, extra):
    script = f"import sys; sys.modules[{module!r}] = None; from gptmap.cli import main; main()"
    run = subprocess.run([sys.executable, "-c", script, *command.split()], capture_output=True, text=True)
    assert run.returncode == 2
    assert f"gptmap[{extra}]" in run.stderr


def test_a_progress_bar_only_on_a_terminal(gpt2):
    controller, terminal = pty.openpty()
    command = [*GPTMAP, "to-ipu", "gpt2", "out", "--tp", "2", "--overwrite"]
    shown = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"}):
        os.close(terminal)
        with suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(controller, 4096):
                shown += chunk
    assert b"0:00:00" in shown
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("gptmap to-ipu a b --layout gptj", ["plain,gptj-lm", "plain,gptj-model"]),
        ("gptmap to-hf check", ["file,check"]),
        ("gptmap run a --text held", ["file,held"]),
    ],
)
def test_shell_completion(line, offered):
    words = {"_GPTMAP_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    run = subprocess.run(GPTMAP, env={**os.environ, **words}, capture_output=True, text=True)
    assert run.stdout.split() == offered


def test_no_command_is_a_usage_error():
    assert cli("--").status == 2


@pytest.mark.parametrize("name", ["plan", "to-ipu", "to-hf", "reshard", "verify", "inspect", "diff", "widen", "init"])
def test_every_option_reaches_the_function_under_its_own_name(monkeypatch, name):
    calls = []
    function = name.replace("-", "_")
    signature = inspect.signature(getattr(gptmap, function))

    def record(*arguments, **options):
        calls.append(signature.bind(*arguments, **options).arguments)
        raise gptmap.GptmapError("recorded")

    monkeypatch.setattr(gptmap, function, record)
    words = []
    expected = {}
    for number, parameter in enumerate(app.commands[name].params):
        flag = parameter.opts[0]
        if getattr(parameter, "is_flag", False):
            words += [flag] * (flag != "--mpi")
            expected[parameter.name] = flag != "--mpi"
        else:
            words += [flag] * flag.startswith("--") + [number] * parameter.nargs
            expected[parameter.name] = number
    assert "recorded" in cli(name, *words).err
    found = {key: value if isinstance(value, bool) else np.float32(value).min() for key, value in calls[0].items()}
    found.pop("progress", None)
    expected.pop("json", None)
    if expected.pop("no_sync", False):
        expected["sync"] = False
    assert found == expected


def test_an_error_names_an_option_as_its_caller_spells_it():
    source = write_model(Path("large"), GPT2, {name: x * 1e6 for name, x in weights(GPT2).items()})
    assert_refused("to-ipu", source, "--tp", 2, saying="Use --dtype float32.")
    with pytest.raises(gptmap.GptmapError, match=r'Use dtype="float32"\.'):
        gptmap.to_ipu(source, "out", tp=2)


@pytest.mark.parametrize("failure", [MemoryError(), RuntimeError("can't start new thread")])
def test_a_lack_of_memory_or_threads_is_a_refusal(gpt2, monkeypatch, failure):
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=failure))
    assert_refused("to-ipu", gpt2, "--tp", 2, saying=["out of memory or threads", "--jobs"])


def test_status_one_is_never_for_a_bug():
    script = "import gptmap; gptmap.inspect = lambda **_: 1 / 0; from gptmap.cli import main; main()"
    finished = subprocess.run([sys.executable, "-c", script, "inspect", "."], capture_output=True, text=True)
    assert finished.returncode == 2
    assert "did not expect this ZeroDivisionError" in finished.stderr
