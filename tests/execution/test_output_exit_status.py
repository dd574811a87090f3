"""Status 0 means that the new output is in place. After any other status, or an exception, the old one is."""

import errno
import os
import signal
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import gptmap
from gptmap import GptmapError, GptmapWarning
from gptmap.execution import ranks, staging

from support import cli, files, succeeds
from troubled_runs import PARTIAL, failing, listing, troubled_run

pytestmark = pytest.mark.any_stack

REPLACE = ("to-ipu", "gpt2", "out", "--tp", 4, "--overwrite")
OUT = Path("out")

# Sends the signal between the two renames, or when the old output is deleted.
SIGNAL_AT = """
def hook(event, arguments):
    is_between = event == "os.rename" and os.path.basename(arguments[1]) == "out"
    if {{"between": is_between, "after": event == "shutil.rmtree"}}["{moment}"]:
        os.write(1, b"signalled")
        os.kill(os.getpid(), signal.{name})

sys.addaudithook(hook)
"""


@pytest.fixture
def outputs(gpt2, convert):
    """The old output is in place."""
    gptmap.to_ipu(gpt2, "out", tp=2)
    return SimpleNamespace(old=files(OUT), new=files(convert(gpt2, tp=4)))


@pytest.fixture
def two_renames(monkeypatch):
    monkeypatch.setattr(staging, "_exchange", lambda first, second: False)


@pytest.fixture
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def replace():
    return gptmap.to_ipu("gpt2", "out", tp=4, overwrite=True)


def on_renames(monkeypatch, rename):
    """Have `rename(count, perform)` stand in for each rename from or to the output."""
    real = Path.rename
    seen = []

    def patched(source, target):
        if "out" not in (source.name, Path(target).name):
            return real(source, target)
        seen.append(source)
        return rename(len(seen), lambda: real(source, target))

    monkeypatch.setattr(Path, "rename", patched)


def fail(code):
    raise OSError(code, os.strerror(code))


def make_busy(monkeypatch, name):
    real = os.unlink
    monkeypatch.setattr(os, "unlink", lambda path, **kw: fail(errno.EBUSY) if path == name else real(path, **kw))


def test_an_old_output_that_cannot_be_deleted(outputs, monkeypatch):
    make_busy(monkeypatch, "gptmap.json")
    warning = succeeds(*REPLACE).err
    (left,) = PARTIAL.glob("*/gptmap.json")
    assert f"warning: {left.parent.resolve()} could not be deleted" in warning
    assert files(OUT) == outputs.new
    assert len(files(PARTIAL)) == 1
    succeeds("to-ipu", "gpt2", "out", "--tp", 2, "--overwrite")  # what is left is not in the way
    assert files(OUT) == outputs.old


def test_what_is_left_of_an_old_output_is_never_put_back(outputs, two_renames, monkeypatch):
    with monkeypatch.context() as patch:
        make_busy(patch, "gptmap.json")
        succeeds(*REPLACE)
    OUT.rename("moved")
    succeeds("to-ipu", "gpt2", "out", "--tp", 2)
    assert listing() == ["gpt2", "moved", "out"]


def test_no_filter_makes_an_exception_of_a_warning_after_the_commit(outputs, monkeypatch, recwarn):
    make_busy(monkeypatch, "gptmap.json")
    warnings.simplefilter("error")
    replace()
    assert "could not be deleted" in str(recwarn.pop(GptmapWarning).message)
    assert files(OUT) == outputs.new


@pytest.mark.parametrize(
    ("name", "moment"), [("SIGINT", "between"), ("SIGINT", "after"), ("SIGTERM", "between"), ("SIGHUP", "after")]
)
def test_a_signal_during_the_commit(outputs, name, moment):
    nfs = failing("renameat2", errno.EINVAL) if moment == "between" else ""
    run = troubled_run(nfs + SIGNAL_AT.format(name=name, moment=moment), *REPLACE)
    assert "signalled" in run.stdout
    assert run.returncode == 0
    assert run.stderr == ""
    assert files(OUT) == outputs.new
    assert listing() == ["gpt2", "out"]


def test_signals_as_the_process_exits(outputs):
    trouble = "import atexit\nfor number in (1, 2, 15): atexit.register(os.kill, os.getpid(), number)"
    run = troubled_run(trouble, *REPLACE)
    assert run.returncode == 0
    assert run.stderr == ""
    assert files(OUT) == outputs.new


def test_a_kill_between_the_renames_is_undone_by_the_next_run(outputs):
    run = troubled_run(
        failing("renameat2", errno.EINVAL) + SIGNAL_AT.format(name="SIGKILL", moment="between"), *REPLACE
    )
    assert run.returncode == -signal.SIGKILL
    assert not OUT.exists()
    assert "Pass --overwrite" in cli("to-ipu", "gpt2", "out", "--tp", 1).err
    assert files(OUT) == outputs.old


@pytest.mark.parametrize("after", [1, 2])
def test_ctrl_c_during_the_commit_raises_nothing(outputs, two_renames, ctrl_c_raises, monkeypatch, after):
    on_renames(monkeypatch, lambda count, perform: (perform(), count == after and signal.raise_signal(signal.SIGINT)))
    before = [signal.getsignal(number) for number in ranks.ENDING]
    try:
        replace()
    except KeyboardInterrupt:
        pytest.fail("interrupted")
    assert files(OUT) == outputs.new
    assert [signal.getsignal(number) for number in ranks.ENDING] == before


def test_a_programs_own_handler_gets_its_signal_after_the_commit(outputs, two_renames, monkeypatch):
    seen = []
    on_renames(monkeypatch, lambda count, perform: (perform(), signal.raise_signal(signal.SIGTERM)))
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(listing()))
    try:
        replace()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [["gpt2", "out"]]


def test_ctrl_c_is_not_lost_if_the_commit_fails(outputs, two_renames, ctrl_c_raises, monkeypatch):
    on_renames(monkeypatch, lambda count, perform: (signal.raise_signal(signal.SIGINT), fail(errno.EIO)))
    with pytest.raises(KeyboardInterrupt):
        replace()
    assert files(OUT) == outputs.old


def test_from_another_thread(outputs):
    with ThreadPoolExecutor() as pool:
        pool.submit(replace).result()
    assert files(OUT) == outputs.new


@pytest.mark.parametrize("which", [1, 2])
def test_a_rename_that_fails(outputs, two_renames, monkeypatch, which):
    on_renames(monkeypatch, lambda count, perform: fail(errno.EIO) if count == which else perform())
    with pytest.raises(GptmapError, match="Input/output error"):
        replace()
    assert files(OUT) == outputs.old
    assert listing() == ["gpt2", "out"]


@pytest.mark.parametrize(("which", "status", "in_place"), [(1, 2, "old"), (2, 0, "new")])
def test_a_rename_that_nfs_makes_and_reports_as_failed(outputs, two_renames, monkeypatch, which, status, in_place):
    on_renames(monkeypatch, lambda count, perform: (perform(), count == which and fail(errno.ENOENT)))
    assert cli(*REPLACE).status == status
    assert files(OUT) == getattr(outputs, in_place)


def test_an_old_output_that_cannot_be_moved_back_is_kept_and_named(outputs, two_renames, monkeypatch):
    on_renames(monkeypatch, lambda count, perform: fail(errno.EIO) if count > 1 else perform())
    result = cli(*REPLACE)
    (kept,) = PARTIAL.glob("old.*")
    assert result.status == 2
    assert files(kept) == outputs.old
    assert f"The old output is in {kept.resolve()}" in result.err


@pytest.fixture(params=["closed pipe", "full disk"])
def broken_stream(request):
    if request.param == "closed pipe":
        reading, descriptor = os.pipe()
        os.close(reading)
    elif os.path.exists("/dev/full"):
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        pytest.skip("needs /dev/full")
    yield SimpleNamespace(kind=request.param, descriptor=descriptor)
    os.close(descriptor)


@pytest.mark.parametrize("both", [False, True])
def test_a_broken_standard_output_after_the_commit(outputs, broken_stream, both):
    errors = broken_stream.descriptor if both else subprocess.PIPE
    run = troubled_run("", *REPLACE, stdout=broken_stream.descriptor, stderr=errors)
    assert run.returncode == 0
    assert both or run.stderr in ("", "warning: Standard output: No space left on device.\n")
    assert files(OUT) == outputs.new


def test_a_command_that_only_reads_fails_if_its_result_is_lost(gpt2, broken_stream):
    run = troubled_run("", "inspect", gpt2, stdout=broken_stream.descriptor)
    expected = {"closed pipe": (0, ""), "full disk": (2, "error: Standard output: No space left on device.\n")}
    assert (run.returncode, run.stderr) == expected[broken_stream.kind]


def test_streams_that_were_closed_before_the_start(outputs):
    assert troubled_run("", *REPLACE, preexec_fn=lambda: os.closerange(1, 3)).returncode == 0
    assert files(OUT) == outputs.new


def test_a_path_that_standard_output_cannot_encode(gpt2):
    run = troubled_run("", "to-ipu", gpt2, "größe", "--tp", 2, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert run.returncode == 0
    assert run.stderr == ""
    assert r"gr\xf6\xdfe" in run.stdout
