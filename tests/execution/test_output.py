"""A result is complete or absent. The faults are real: signals, and the kernel's limit on file size."""

import errno
import inspect
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError
from gptmap.bridge.overwrite import output_of
from gptmap.execution.steps import FolderPlan
from gptmap.execution.writer import Fingerprint

from support import GPT2, GPTMAP, WTE, assert_refused, cli, files, succeeds, weights, write_model, write_tokenizer
from troubled_runs import failing, killed_run, listing, paused_run, troubled_run

pytestmark = pytest.mark.any_stack


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_leaves_the_old_output_whole(gpt2, stop):
    succeeds("to-ipu", gpt2, "out", "--tp", 2)
    source = files(gpt2)
    old = files(Path("out"))
    with paused_run("to-ipu", gpt2, "out", "--tp", 4, "--overwrite") as process:
        process.send_signal(stop)
        _, errors = process.communicate()
    assert process.returncode == (130 if stop == signal.SIGINT else -9)
    assert "Traceback" not in errors
    assert files(gpt2) == source
    assert files(Path("out")) == old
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


@pytest.mark.parametrize(("blocks", "fits"), [(0, True), (1, False)])
def test_a_mount_that_gives_only_zeros_is_not_a_full_one(gpt2, monkeypatch, blocks, fits):
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((blocks, blocks, blocks, *[0] * 7)))
    assert ("Not enough free space" not in cli("to-ipu", gpt2, "out", "--tp", 2).err) == fits
    assert Path("out").exists() == fits


def test_a_mount_that_cannot_tell_its_free_space(gpt2, convert):
    assert troubled_run(failing("statfs", errno.ENOSYS), "to-ipu", gpt2, "out", "--tp", 2).returncode == 0
    assert files(Path("out")) == files(convert(gpt2, tp=2))


def test_a_bad_tensor_halfway_leaves_the_old_output_whole(gpt2):
    succeeds("to-ipu", gpt2, "out", "--tp", 2)
    old = files(Path("out"))
    tensors = weights(GPT2)
    tensors["transformer.ln_f.bias"][0] = np.inf
    assert cli("to-ipu", write_model(gpt2, GPT2, tensors), "out", "--tp", 4, "--overwrite").status == 2
    assert files(Path("out")) == old
    assert listing() == ["gpt2", "out"]


def test_a_source_that_changes_under_the_run_is_noticed(gpt2):
    with paused_run("to-ipu", gpt2, "out", "--tp", 4) as process:
        write_model(gpt2, GPT2, {name: -x for name, x in weights(GPT2).items()})
        assert "source changed" in process.communicate()[1]
    assert listing() == ["gpt2"]


def test_a_file_that_is_only_copied_must_not_change_either(gpt2):
    merges = write_tokenizer(gpt2) / "merges.txt"
    with pytest.raises(GptmapError, match=r"source changed.*merges\.txt"):
        gptmap.to_ipu(gpt2, "out", tp=2, progress=lambda done, total: merges.write_text("#version: 0.2\na b\n"))
    assert listing() == ["gpt2"]


@pytest.mark.every_stack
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


def interrupt(done, total):
    raise KeyboardInterrupt


def test_resume_checks_the_files_that_are_only_copied(gpt2):
    write_tokenizer(gpt2)
    with pytest.raises(KeyboardInterrupt):
        gptmap.to_ipu(gpt2, "out", tp=2, progress=interrupt)
    (gpt2 / "merges.txt").write_text("#version: 0.2\na b\n")
    with pytest.raises(GptmapError, match="leave out resume=True"):
        gptmap.to_ipu(gpt2, "out", tp=2, resume=True)


def test_resume_tells_apart_files_of_equal_size_and_times(gpt2, monkeypatch):
    """Where times are kept in whole seconds, two saves can differ in nothing but the inode."""
    monkeypatch.setattr("gptmap.formats.source_file._signature", lambda status: (status.st_ino, status.st_size))
    other = write_model(Path("other"), GPT2, {**weights(GPT2), WTE: -weights(GPT2)[WTE]})
    with pytest.raises(KeyboardInterrupt):
        gptmap.to_ipu(gpt2, "out", tp=2, progress=interrupt)
    (other / "model.safetensors").replace(gpt2 / "model.safetensors")
    with pytest.raises(GptmapError, match="Cannot resume"):
        gptmap.to_ipu(gpt2, "out", tp=2, resume=True)


@pytest.mark.parametrize("out", ["gpt2", "gpt2/", "gpt2/inner", "link", "."])
def test_the_input_is_never_the_output(gpt2, out):
    Path("link").symlink_to(gpt2)
    before = files(gpt2)
    result = cli("to-ipu", gpt2, out, "--tp", 2, "--overwrite")
    assert result.status == 2
    assert files(gpt2) == before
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


@pytest.mark.parametrize("umask", [0o027, 0o002])
def test_permissions_follow_the_umask(gpt2, umask):
    gpt2.chmod(0o777)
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
    monkeypatch.setattr("gptmap.execution.executor.BAND_BYTES", 700)
    assert results(5) == expected


@pytest.mark.parametrize("function", [gptmap.to_ipu, gptmap.to_hf, gptmap.reshard, gptmap.init, gptmap.widen])
def test_the_fingerprint_covers_every_option_that_is_not_about_the_running(function):
    running = {"out", "overwrite", "dry_run", "resume", "sync", "jobs", "mpi", "progress"}
    arguments = dict.fromkeys(inspect.signature(function).parameters)
    plan = FolderPlan("", [], [])
    usual = Fingerprint.of(plan, output_of(arguments).request)
    noticed = {name for name in arguments if Fingerprint.of(plan, output_of({**arguments, name: 7}).request) != usual}
    assert noticed == set(arguments) - running
