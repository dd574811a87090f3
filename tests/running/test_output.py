"""A result is complete or absent. The faults are real: signals, and the kernel's limit on file size."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError
from gptmap.running import staging

from support import GPT2, GPTMAP, WTE, assert_refused, cli, files, succeeds, weights, write_model

# The command, paused once half of its bytes are written.
PAUSED_HALFWAY = """
import contextlib, signal, sys
from gptmap.cli import main, running

def pause(done, total):
    if done > total / 2:
        print("paused", flush=True)
        sys.stdin.readline()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
running._progress_bar = lambda wanted: contextlib.nullcontext(pause)
main()
"""


@contextmanager
def paused_run(*arguments):
    command = [sys.executable, "-c", PAUSED_HALFWAY, *map(str, arguments), "--jobs", "1"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "paused\n"
        yield process


def killed_run(*arguments):
    with paused_run(*arguments) as process:
        process.kill()


def listing():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_leaves_the_old_output_whole(gpt2, stop):
    succeeds("to-ipu", gpt2, "out", "--tp", 2)
    source, old = files(gpt2), files(Path("out"))
    with paused_run("to-ipu", gpt2, "out", "--tp", 4, "--overwrite") as process:
        process.send_signal(stop)
        _, errors = process.communicate()
    assert process.returncode == (130 if stop == signal.SIGINT else -9)
    assert "Traceback" not in errors
    assert (files(gpt2), files(Path("out"))) == (source, old)
    assert cli("inspect", ".out.gptmap-partial").status == 2
    assert not list(Path(".out.gptmap-partial").rglob("*.np?"))
    succeeds("to-ipu", gpt2, "out", "--tp", 1, "--overwrite")
    assert listing() == ["gpt2", "out"]


@pytest.mark.parametrize("command", [("to-ipu", "gpt2", "out", "--tp", "4"), ("to-hf", "ipu", "out")])
def test_a_full_disk(gpt2, command):
    for name in ("ipu", "out"):
        succeeds("to-ipu", gpt2, name, "--tp", 2)
    old = files(Path("out"))

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    run = subprocess.run([*GPTMAP, *command, "--overwrite"], preexec_fn=limit, capture_output=True, text=True)
    assert run.returncode == 2
    assert "out: File too large" in run.stderr
    assert files(Path("out")) == old
    assert listing() == ["gpt2", "ipu", "out"]


def test_free_space_is_checked_first():
    huge = {**GPT2, "n_embd": 2**22, "n_layer": 50}
    with pytest.raises(GptmapError, match="Not enough free space"):
        gptmap.init(huge, "out", tp=1)
    assert listing() == []


def test_a_bad_tensor_halfway_leaves_the_old_output_whole(gpt2):
    succeeds("to-ipu", gpt2, "out", "--tp", 2)
    old, tensors = files(Path("out")), weights(GPT2)
    tensors["transformer.ln_f.bias"][0] = np.inf
    assert cli("to-ipu", write_model(gpt2, GPT2, tensors), "out", "--tp", 4, "--overwrite").status == 2
    assert files(Path("out")) == old
    assert listing() == ["gpt2", "out"]


def test_two_runs_do_not_mix(gpt2, convert):
    with paused_run("to-ipu", gpt2, "out", "--tp", 4) as process:
        assert "Another gptmap run" in cli("to-ipu", gpt2, "out", "--tp", 2, "--overwrite").err
        process.communicate()
    assert files(Path("out")) == files(convert(gpt2, tp=4))


def test_a_source_that_changes_under_the_run_is_noticed(gpt2):
    with paused_run("to-ipu", gpt2, "out", "--tp", 4) as process:
        write_model(gpt2, GPT2, {name: -x for name, x in weights(GPT2).items()})
        assert "source changed" in process.communicate()[1]
    assert listing() == ["gpt2"]


def test_resume_redoes_only_what_is_unfinished_or_damaged(gpt2, convert):
    killed_run("to-ipu", gpt2, "out", "--tp", 4)
    finished = len(Path(".out.gptmap-partial/journal.0").read_text().splitlines())
    damaged = max(Path(".out.gptmap-partial").glob("*.part"), key=os.path.getsize)
    damaged.write_bytes(bytes(damaged.stat().st_size))  # what a power cut can leave
    result = gptmap.to_ipu(gpt2, "out", tp=4, resume=True)
    assert finished > 1
    assert result.shares[0].variables == len(result.plan) - finished + 1
    assert files(result.path) == files(convert(gpt2, tp=4))
    assert listing() == ["gpt2", "out"]


@pytest.mark.parametrize("file_format", ["safetensors", "bin"])
def test_resume_of_an_export(gpt2, convert, file_format):
    checkpoint = convert(gpt2, tp=2)
    killed_run("to-hf", checkpoint, "out", "--format", file_format)
    assert "resumed" in succeeds("to-hf", checkpoint, "out", "--format", file_format, "--resume").out
    assert files(Path("out")) == files(convert(checkpoint, gptmap.to_hf, format=file_format))


def test_resume_checks_options_and_source(gpt2):
    killed_run("to-ipu", gpt2, "out", "--tp", 4)
    assert "Cannot resume" in cli("to-ipu", gpt2, "out", "--tp", 4, "--pad-rows", "mean", "--resume").err
    write_model(gpt2, GPT2, {**weights(GPT2), WTE: -weights(GPT2)[WTE]})
    assert "Cannot resume" in cli("to-ipu", gpt2, "out", "--tp", 4, "--resume").err
    assert not Path("out").exists()


@pytest.mark.parametrize("out", ["gpt2", "gpt2/", "gpt2/inner", "link", "."])
def test_the_input_is_never_the_output(gpt2, out):
    Path("link").symlink_to(gpt2)
    before, result = files(gpt2), cli("to-ipu", gpt2, out, "--tp", 2, "--overwrite")
    assert (result.status, files(gpt2)) == (2, before)
    assert "input" in result.err


def test_overwrite_replaces_only_a_checkpoint_or_an_empty_folder(gpt2):
    Path("refused").mkdir()
    assert_refused("to-ipu", gpt2, "--tp", 2, saying="Pass --overwrite")
    Path("refused/config.json").write_text("{}")
    assert_refused("to-ipu", gpt2, "--tp", 2, "--overwrite", saying="holds no weights")
    shutil.copytree(gpt2, "refused", dirs_exist_ok=True)
    succeeds("to-ipu", gpt2, "refused", "--tp", 2, "--overwrite")
    assert not Path("refused/model.safetensors").exists()
    Path("refused/model/thesis.tex").write_text("mine")
    assert_refused("to-ipu", gpt2, "--tp", 2, "--overwrite", saying="model/thesis.tex")


def test_replacing_without_an_atomic_exchange(gpt2, convert, monkeypatch):
    monkeypatch.setattr(staging, "_exchange", lambda first, second: False)
    for tp in (2, 4):
        gptmap.to_ipu(gpt2, "out", tp=tp, overwrite=True)
    assert files(Path("out")) == files(convert(gpt2, tp=4))
    Path(".out.gptmap-partial").mkdir()
    Path("out").rename(".out.gptmap-partial/old")  # as if killed between the two renames
    assert "Pass --overwrite" in cli("to-ipu", gpt2, "out", "--tp", 1).err
    assert files(Path("out")) == files(convert(gpt2, tp=4))


@pytest.mark.parametrize("umask", [0o027, 0o002])
def test_permissions_follow_the_umask(gpt2, umask):
    previous = os.umask(umask)
    try:
        succeeds("to-ipu", gpt2, "new/ipu", "--tp", 2)
        succeeds("to-hf", "new/ipu", "new/hf")
    finally:
        os.umask(previous)
    for path in Path("new").rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask


def test_threads_and_band_size_do_not_change_the_bytes(gptj, convert, monkeypatch):
    def results(jobs):
        checkpoint = convert(gptj, tp=2, jobs=jobs, quantize_group=8)
        return files(checkpoint), files(convert(checkpoint, gptmap.to_hf, jobs=jobs))

    expected = results(1)
    monkeypatch.setattr("gptmap.running.executor.BAND_BYTES", 700)
    assert results(5) == expected
