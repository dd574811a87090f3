"""The manual and the examples run. Small local models stand in under the Hub's names, but for one walk."""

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

WALK = ROOT / "docs" / "fine-tune.md"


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
    warnings.simplefilter("ignore", gptmap.GptmapWarning)
    warnings.filterwarnings("error", "On an IPU this would")


def in_this_process(words):
    result = cli(*words)
    return result.status, result.out, result.err


@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.parametrize("page", [page for page in samples.RUNNABLE if page != WALK], ids=lambda page: page.name)
def test_commands_and_samples(page):
    refreshed = samples.run_page(page, in_this_process)
    assert refreshed.count("\n$ gptmap ") == page.read_text("utf-8").count("\n$ gptmap ")


@pytest.mark.hub
def test_the_walk_from_plan_to_pipeline_on_real_distilgpt2(capsys, tmp_path):
    refreshed = samples.run_page(WALK, in_this_process)
    assert [word for word in ("\nHEALTHY", "\nDIFFERENT") if word not in refreshed] == []
    assert gptmap.verify("start", "distilbert/distilgpt2")
    assert re.search(r"'label': '(entailment|neutral|contradiction)', 'score': 0\.", capsys.readouterr().out)
    shutil.rmtree(tmp_path)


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
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs" / "continue-a-run.md").read_text("utf-8"), re.S)[1], namespace)
    names = [f"{kind}.{name}" for kind, branch in namespace["state"].items() for name in branch]
    assert sorted(names) == sorted(file.stem for file in (run / "model").iterdir())
