"""What is flushed, and when. No power is cut: these tests watch the calls."""

import errno
import os
import stat
from pathlib import Path

import pytest

import gptmap
from gptmap import GptmapError, GptmapWarning
from gptmap.execution.staging import Staging

from support import cli, files, succeeds
from troubled_runs import failing, listing, troubled_run

pytestmark = pytest.mark.any_stack


def watch_flushes(monkeypatch, output):
    """Each flushed inode's last flush: its size and time then, and whether the output was in place."""
    flushes = {}

    def record(descriptor):
        status = os.fstat(descriptor)
        flushes[status.st_ino] = (status.st_size, status.st_mtime_ns, output.exists())

    monkeypatch.setattr(os, "fsync", record)
    return flushes


def assert_flushed(flushes, output):
    for path in (output, *output.rglob("*")):
        status = path.stat()
        assert flushes[status.st_ino] == (status.st_size, status.st_mtime_ns, False), path
    assert flushes[output.parent.stat().st_ino][-1]


@pytest.mark.parametrize("command", ["to-ipu", "to-hf", "reshard", "init"])
def test_each_finished_file_and_folder_before_the_rename_and_the_parent_after(gpt2, convert, monkeypatch, command):
    source = gpt2 if command in ("to-ipu", "init") else convert(gpt2, tp=4)
    degree = [] if command == "to-hf" else ["--tp", 2]
    output = Path("made/for/out")
    flushes = watch_flushes(monkeypatch, output)
    succeeds(command, source, "unflushed/out", *degree, "--no-sync")
    assert flushes == {}
    succeeds(command, source, output, *degree)
    assert_flushed(flushes, output)
    assert {Path("made").stat().st_ino, Path().stat().st_ino} <= set(flushes)
    assert files(output) == files(Path("unflushed/out"))


def test_a_folder_that_its_caller_fills(monkeypatch):
    staging = Staging(Path("run/epoch_1").absolute())
    flushes = watch_flushes(monkeypatch, staging.destination)
    staging.lock()
    (staging.folder / "0.part").write_text("weights")
    (staging.folder / "files").mkdir()
    (staging.folder / "files/chat.jinja").write_text("a template")
    staging.commit({"a/b/weights": staging.folder / "0.part", "templates": staging.folder / "files"})
    staging.remove()
    assert_flushed(flushes, staging.destination)


def fail_flushes(monkeypatch, is_failing):
    def flush(descriptor):
        if is_failing(os.fstat(descriptor)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", flush)


@pytest.mark.parametrize("kind", [stat.S_ISREG, stat.S_ISDIR])
def test_an_error_before_the_rename_fails_the_run(gpt2, monkeypatch, kind):
    old = files(gptmap.to_ipu(gpt2, "out", tp=2).path)
    fail_flushes(monkeypatch, lambda status: kind(status.st_mode))
    result = cli("to-ipu", gpt2, "out", "--tp", 4, "--overwrite")
    assert result.status == 2
    assert files(Path("out")) == old
    assert "out: Input/output error" in result.err
    assert listing() == ["gpt2", "out"]


def test_an_error_that_only_an_early_flush_gets_fails_the_run(gpt2, monkeypatch):
    """Linux reports a failed write to one flush, and the next succeeds."""
    monkeypatch.setattr("gptmap.execution.writer.EARLY_FLUSH_BYTES", 0)
    errors = iter([True])
    fail_flushes(monkeypatch, lambda status: next(errors, False))
    with pytest.raises(GptmapError, match="Input/output error"):
        gptmap.to_ipu(gpt2, "out", tp=2)
    assert listing() == ["gpt2"]


def test_an_error_after_the_rename_warns(gpt2, convert, monkeypatch):
    fail_flushes(monkeypatch, lambda status: os.path.samestat(status, Path().stat()))
    with pytest.warns(GptmapWarning, match="in place, but a power cut"):
        gptmap.to_ipu(gpt2, "out", tp=2)
    assert files(Path("out")) == files(convert(gpt2, tp=2))


def test_a_file_system_that_cannot_flush(gpt2, convert):
    run = troubled_run(failing("fsync", errno.EINVAL), "to-ipu", gpt2, "out", "--tp", 2)
    assert run.returncode == 0
    assert run.stderr == ""
    assert files(Path("out")) == files(convert(gpt2, tp=2))
