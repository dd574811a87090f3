"""The manual and the examples run, and the manual shows their real output."""

import re
import runpy
import shutil
import warnings
from pathlib import Path

import pytest

import gptmap
from gptmap import limits

import reference_pages
import samples
from families import GPT2, GPTJ, LLAMA
from support import ROOT, RUNS, cli, write_model, write_tokenizer


@pytest.fixture
def _stand_ins():
    smol = {"hidden_size": 72, "intermediate_size": 96, "num_attention_heads": 9, "num_key_value_heads": 3}
    for name, config in {
        "openai-community/gpt2": {**GPT2, "n_embd": 48, "n_head": 12},
        "distilbert/distilgpt2": {**GPT2, "n_embd": 48, "n_head": 12, "n_positions": 64},
        "EleutherAI/gpt-j-6b": {**GPTJ, "n_embd": 256, "n_layer": 1, "n_head": 16, "vocab_size": 260},
        "HuggingFaceTB/SmolLM2-135M-Instruct": {**LLAMA, **smol, "rope_theta": 100000},
    }.items():
        write_tokenizer(write_model(Path(name), {**config, "vocab_size": max(257, config["vocab_size"])}))


@pytest.fixture(autouse=True)
def _nothing_would_fail_on_an_ipu():
    warnings.simplefilter("default", gptmap.GptmapWarning)
    warnings.filterwarnings("error", "On an IPU this would")


def in_this_process(words):
    result = cli(*words)
    return result.status, result.out, result.all_err


@pytest.mark.hub
@pytest.mark.parametrize("page", samples.RUNNABLE, ids=lambda page: page.name)
def test_a_page_shows_the_real_output(page, tmp_path, capsys):
    refreshed = samples.run_page(page, in_this_process)
    assert samples.differing_lines(page.read_text("utf-8"), refreshed) == []
    if page.name == "fine-tune.md":
        assert re.search(r"'label': '(entailment|neutral|contradiction)', 'score': 0\.", capsys.readouterr().out)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("shown", "real", "are_alike"),
    [
        ("loss  3.0601", "loss 3.0599", True),
        ("0  4.7e-07", "0  1.1e-06", True),
        ("loss 3.0601", "loss 4.0601", False),
        ("150 tensors", "151 tensors", False),
        ("PASS", "FAIL", False),
    ],
)
def test_only_rounding_may_differ_from_what_is_shown(shown, real, are_alike):
    assert samples.are_alike(shown, real) is are_alike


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


def test_the_reference_pages_are_the_codes():
    assert [path.name for path, text in reference_pages.pages().items() if path.read_text("utf-8") != text] == []


def test_the_limits_are_the_codes():
    page = (ROOT / "docs" / "inputs.md").read_text("utf-8")
    counts = (limits.LAYERS, limits.HEADS, limits.VARIABLES, limits.DIMENSION, limits.PICKLE_VALUES, limits.YAML_VALUES)
    assert [count for count in counts if f"{count:,}" not in page] == []


@pytest.mark.parametrize("page", samples.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_patch_gives_a_state_with_the_optimizer():
    class NamedTensors(dict):
        from_dict = classmethod(lambda cls, names: cls(names))
        to_dict = dict.copy

    run = RUNS / "stock-4x2-dp2"
    ids = [file.stem for file in run.with_name(f"{run.name}-memmap").iterdir()]
    namespace = {"NamedTensors": NamedTensors, "variables": NamedTensors.fromkeys(ids)}
    exec(
        re.search(r"```py\n(def branch.*?)```", (ROOT / "docs" / "sessions.md").read_text("utf-8"), re.S)[1], namespace
    )
    names = [f"{kind}.{name}" for kind, branch in namespace["state"].items() for name in branch]
    assert sorted(names) == sorted(file.stem for file in (run / "model").iterdir())
