"""An output shows nobody more than its inputs did, and no file of the user's is taken for a tokenizer's."""

import os
import stat
from pathlib import Path

import pytest

import gptmap

from support import cli, files, succeeds
from troubled_runs import PARTIAL

pytestmark = pytest.mark.any_stack

STRANGERS = ["churn.model", "vocab.py", "chat_template.bak", "additional_chat_templates/notes.txt"]


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(("source", "output"), [(0o700, 0o700), (0o750, 0o750), (0o555, 0o755), (0o777, 0o755)])
def test_an_output_is_no_more_open_than_its_source(gpt2, source, output):
    gpt2.chmod(source)
    (gpt2 / "model.safetensors").chmod(0o600)  # as save_pretrained leaves it
    while_written = set()
    gptmap.to_ipu(gpt2, "out", tp=2, progress=lambda done, total: while_written.add(mode(PARTIAL)))
    gptmap.to_ipu(gpt2 / "model.safetensors", "from-file", tp=2)
    gptmap.to_hf(gptmap.reshard("out", "moved", tp=4).path, "back")
    assert {*while_written, *map(mode, ("out", "from-file", "moved", "back"))} == {output}


def test_nor_than_the_folder_that_it_replaces(gpt2):
    Path("out").mkdir(0o700)
    succeeds("to-ipu", gpt2, "out", "--tp", 2, "--overwrite")
    assert mode("out") == 0o700


def test_a_partial_folder_that_was_left_open_is_closed(gpt2):
    PARTIAL.mkdir(0o755)
    gpt2.chmod(0o700)
    seen = set()
    gptmap.to_ipu(gpt2, "out", tp=2, progress=lambda done, total: seen.add(mode(PARTIAL)))
    assert seen == {0o700}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to any group")
def test_another_groups_rights_do_not_pass_to_ours(gpt2):
    os.chown(gpt2, -1, os.getegid() + 1)
    gpt2.chmod(0o750)
    assert mode(gptmap.to_ipu(gpt2, "out", tp=2).path) == 0o700


@pytest.mark.parametrize("name", STRANGERS)
def test_a_stranger_neither_travels_nor_is_replaced(gpt2, name):
    for folder in (gpt2, Path("out")):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
        if folder == gpt2:
            succeeds("to-ipu", gpt2, "out", "--tp", 2)
            assert name not in files(Path("out"))
    assert name in cli("to-ipu", gpt2, "out", "--tp", 4, "--overwrite").err
    assert Path("out", name).read_text() == "mine"
