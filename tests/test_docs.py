"""The manual and the examples run, with small local models standing in under the Hub's names."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import gptmap
from gptmap import limits

import layout_tables
from support import GPT2, GPTJ, ROOT, flags, succeeds, write_model, write_tokenizer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNABLE = [page for page in PAGES if re.search(r"^```(python|sh\ngptmap )", page.read_text(), re.MULTILINE)]


@pytest.fixture
def _stand_ins():
    for name, config in {
        "openai-community/gpt2": {**GPT2, "n_embd": 48, "n_head": 12},
        "distilbert/distilgpt2": GPT2,
        "EleutherAI/gpt-j-6b": {**GPTJ, "n_embd": 256, "n_layer": 1, "n_head": 16},
    }.items():
        write_tokenizer(write_model(Path(name), {**config, "vocab_size": 257}))
    Path("corpus.txt").write_text("Some text to train on. " * 20)


@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.filterwarnings("ignore::gptmap.GptmapWarning")
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_commands_and_samples(page):
    namespace, ran = {}, 0
    for language, code in BLOCK.findall(page.read_text()):
        if language == "yaml":
            Path(code.split()[1]).write_text(code)  # its first line is "# name"
        elif language == "python":
            exec(code, namespace)
            ran += 1
        for line in code.replace("\\\n", "").splitlines():
            if language == "sh" and line.startswith("gptmap "):
                succeeds(*shlex.split(line, comments=True)[1:])
                ran += 1
    assert ran


@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("load_for_pretraining", "Verified"),
        ("classifier_round_trip", "(2, 3)"),
        ("convert_gptj", "Verified"),
        ("move_to_another_pod", "step 1000"),
    ],
)
def test_examples(capsys, name, words):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert words in capsys.readouterr().out


def test_the_variable_tables_are_the_codes():
    assert layout_tables.PAGE.read_text().partition(layout_tables.MARK)[2] == layout_tables.tables()


def test_every_flag_name_and_limit_is_documented():
    commands, api, inputs = ((ROOT / "docs" / f"{name}.md").read_text() for name in ("commands", "api", "inputs"))
    assert [
        flag for own in flags().values() for flag in own if flag.startswith("--") and f"`{flag}" not in commands
    ] == []
    assert [name for name in gptmap.__all__ if name not in api] == []
    assert [
        n for n in (limits.LAYERS, limits.HEADS, limits.VARIABLES, limits.DIMENSION) if f"{n:,}" not in inputs
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^):#]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
