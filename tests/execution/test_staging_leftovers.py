"""gptmap deletes its own scratch files and the checkpoint that it replaces, and nothing else."""

import shutil
from pathlib import Path

import pytest

import gptmap
from gptmap import GptmapError
from gptmap.execution.staging import Staging

from support import cli, files, succeeds
from troubled_runs import PARTIAL, listing

pytestmark = pytest.mark.any_stack


def assert_untouched(source, saying):
    before = files(Path())
    for flags in ([], ["--overwrite"], ["--resume"], ["--dry-run"]):
        result = cli("to-ipu", source, "out", "--tp", 2, *flags)
        assert result.status == 2
        assert saying in result.err
        assert files(Path()) == before


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def test_a_link_to_a_folder(gpt2):
    PARTIAL.symlink_to(put(Path("mine/0.part")).parent)
    assert_untouched(gpt2, "is a symbolic link")


def test_a_file(gpt2):
    put(PARTIAL)
    assert_untouched(gpt2, "is a file")


@pytest.mark.parametrize("place", [".", "model", "new", "old"])
def test_the_source_in_it(gpt2, place):
    put(PARTIAL / "fingerprint")
    assert_untouched(shutil.copytree(gpt2, PARTIAL / place, dirs_exist_ok=True), "holds the input")


@pytest.mark.parametrize(
    "name", ["thesis.tex", "notes/0.part", "new/thesis.tex", "old/thesis.tex", "files/a", "0.part/a"]
)
@pytest.mark.parametrize("beside", [[], ["fingerprint", "1.part"]])
def test_a_users_file_in_it(gpt2, name, beside):
    for each in [name, *beside]:
        put(PARTIAL / each)
    assert_untouched(gpt2, f"holds {Path(name).parts[0]}, which is not gptmap's")


def test_a_users_checkpoint_in_it(gpt2):
    shutil.copytree(gpt2, PARTIAL / "new")
    assert_untouched(gpt2, "holds new")


def test_a_link_under_a_scratch_name(gpt2):
    PARTIAL.mkdir()
    (PARTIAL / "0.part").symlink_to(put(Path("thesis.tex")).resolve())
    assert_untouched(gpt2, "holds 0.part")


def test_a_file_that_is_put_there_during_the_run_stays(gpt2):
    gptmap.to_ipu(gpt2, "out", tp=2, progress=lambda done, total: put(PARTIAL / "thesis.tex"))
    assert files(PARTIAL) == {"thesis.tex": b"mine"}


def test_a_file_that_is_put_into_the_output_during_the_run_stays(gpt2):
    succeeds("to-ipu", gpt2, "out", "--tp", 2)
    expected = {**files(Path("out")), "thesis.tex": b"mine"}
    with pytest.raises(GptmapError, match=r"thesis\.tex"):
        gptmap.to_ipu(gpt2, "out", tp=4, overwrite=True, progress=lambda done, total: put(Path("out/thesis.tex")))
    assert files(Path("out")) == expected


def test_scratch_files_are_cleared(gpt2, convert):
    for name in ("fingerprint", "stop", "journal.0", "journal.11", "7.part", "7.sealed", "document-0.part"):
        put(PARTIAL / name)
    succeeds("to-ipu", gpt2, "out", "--tp", 2)
    assert files(Path("out")) == files(convert(gpt2, tp=2))
    assert listing() == ["gpt2", "out"]


def test_files_may_lie_in_subfolders():
    staging = Staging(Path("out").absolute())
    staging.lock()
    staging.commit({"templates/chat/a.jinja": put(staging.new_scratch_folder() / "a")})
    staging.remove()
    assert files(Path()) == {"out/templates/chat/a.jinja": b"mine"}
    assert listing() == ["out"]
