"""The steps of building a folder beside its destination, one at a time."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

from gptmap import GptmapError, GptmapWarning
from gptmap.execution import staging as staging_module
from gptmap.execution.staging import Staging

from support import files
from troubled_runs import PARTIAL, listing

pytestmark = pytest.mark.any_stack

TOKEN = "0123456789abcdef"


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def locked(name="out", **options):
    staging = Staging(Path(name).absolute(), **{"sync": False, **options})
    staging.lock()
    return staging


def commit(staging):
    staging.commit({"weights": put(staging.folder / "0.part", "new")})
    staging.remove()


def denied(path, *_, **__):
    raise PermissionError(errno.EACCES, "Permission denied", str(path))


@pytest.mark.parametrize(("length", "is_spelled_out"), [(200, True), (201, False), (255, False)])
def test_a_name_of_any_length_has_a_partial_folder(length, is_spelled_out):
    name = "n" * length
    staging = locked(name)
    assert (name in staging.folder.name) == is_spelled_out
    commit(staging)
    assert files(Path()) == {f"{name}/weights": b"new"}


def test_locking_refuses_a_folder_with_somebody_elses_file():
    put(PARTIAL / "thesis.tex", "mine")
    with pytest.raises(GptmapError, match=r"holds thesis\.tex"):
        locked()
    assert files(PARTIAL) == {"thesis.tex": b"mine"}


def test_a_second_run_is_refused_and_disturbs_nothing():
    first = locked()
    put(PARTIAL / f"new.{TOKEN}" / "weights", "half")
    before = files(PARTIAL)
    second = Staging(first.destination)
    assert not second.is_locked
    with pytest.raises(GptmapError, match="Another gptmap run is writing"):
        second.lock()
    assert not second.is_locked
    second.remove()
    assert files(PARTIAL) == before
    first.remove()
    assert listing() == []


def test_each_folder_made_on_the_way_is_flushed_into_its_parent(monkeypatch):
    flushed = []
    monkeypatch.setattr(staging_module, "flush_folder", flushed.append)
    staging = Staging(Path("made/for/out").absolute())
    staging.lock()
    staging.unlock()
    assert sorted(flushed) == [Path.cwd(), Path.cwd() / "made"]
    assert not staging.is_locked


def test_clearing_keeps_the_lock():
    staging = locked()
    before = files(PARTIAL)
    for name in ("0.part", "stop", f"{'0' * 16}.lock"):
        put(PARTIAL / name, "half")
    staging.clear()
    assert files(PARTIAL) == before
    put(PARTIAL / "0.part", "half")
    staging.remove()
    assert listing() == []


def test_a_run_that_has_lost_its_claim_neither_commits_nor_deletes():
    staging = locked()
    next(PARTIAL.glob("*.claim")).unlink()
    with pytest.raises(GptmapError, match="has taken"):
        commit(staging)
    staging.remove()
    assert files(Path()) == {f"{PARTIAL}/0.part": b"new"}


@pytest.mark.parametrize(
    ("left", "has_output", "expected"),
    [
        (["new", "old"], False, {"out/weights": b"old"}),  # stopped between the two renames
        (["new", "old"], True, {"out/weights": b"output"}),
        (["old"], False, {}),  # stopped while deleting it, so it may not be whole
        (["new"], False, {}),
    ],
)
def test_what_the_next_run_makes_of_a_stopped_commit(left, has_output, expected):
    for age in left:
        put(PARTIAL / f"{age}.{TOKEN}" / "weights", age)
    if has_output:
        put(Path("out/weights"), "output")
    locked().unlock()
    assert files(Path()) == expected


def test_an_old_output_that_cannot_be_put_back_is_kept_for_the_next_run(monkeypatch):
    for age in ("new", "old"):
        put(PARTIAL / f"{age}.{TOKEN}" / "weights", age)
    before = files(Path())
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", denied)
        with pytest.raises(GptmapError, match="cannot be moved back"):
            locked()
    assert files(Path()) == before


def test_what_can_be_deleted_goes_though_one_file_cannot(monkeypatch):
    staging = locked()
    unlink = os.unlink
    refused = []
    for name in "abc":
        put(PARTIAL / f"old.{TOKEN}" / name, "old")

    def refuse_the_first(path, **options):
        refused.append(path)
        return denied(path) if path == refused[0] else unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refuse_the_first)
    with pytest.warns(GptmapWarning, match=f"old.{TOKEN} could not be deleted"):
        staging.remove()
    assert list(files(PARTIAL)) == [f"old.{TOKEN}/{refused[0]}"]


def test_a_deletion_that_succeeds_at_the_second_attempt_is_no_failure(monkeypatch):
    staging = locked()
    rmtree = shutil.rmtree
    put(PARTIAL / f"old.{TOKEN}" / "weights", "old")
    monkeypatch.setattr(shutil, "rmtree", lambda path, ignore_errors=False: (rmtree if ignore_errors else denied)(path))
    staging.remove()
    assert listing() == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps two folders")
def test_an_output_is_replaced_without_being_moved_aside(monkeypatch):
    put(Path("out/stale"), "old")
    staging = Staging(Path("out"), sync=False)
    staging.lock()
    staging.arrange({"weights": put(PARTIAL / "0.part", "new")})
    monkeypatch.setattr(Path, "rename", denied)
    staging.swap()
    staging.remove()
    assert files(Path()) == {"out/weights": b"new"}


def test_an_output_is_replaced_where_the_c_library_cannot_swap(monkeypatch):
    put(Path("out/stale"), "old")
    monkeypatch.setattr(staging_module.ctypes, "CDLL", lambda name: object())
    commit(locked())
    assert files(Path()) == {"out/weights": b"new"}


def test_an_output_is_replaced_where_the_file_system_cannot_swap(monkeypatch):
    put(Path("out/stale"), "old")
    monkeypatch.setattr(staging_module, "RENAME_EXCHANGE", 2**30)  # the kernel refuses a flag that it does not know
    commit(locked())
    assert files(Path()) == {"out/weights": b"new"}


@pytest.mark.parametrize("failing", ["old", "out"])
def test_a_rename_that_fails_leaves_the_old_output_in_place(monkeypatch, failing):
    put(Path("out/weights"), "old")
    staging = locked()
    rename = Path.rename
    staging.arrange({"weights": put(PARTIAL / "0.part", "new")})

    def fail(path, target):
        is_refused = target.name.startswith(failing) and not path.name.startswith("old")
        return denied(path) if is_refused else rename(path, target)

    monkeypatch.setattr(staging_module, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", fail)
    with pytest.raises(PermissionError):
        staging.swap()
    staging.remove()
    assert files(Path()) == {"out/weights": b"old"}
