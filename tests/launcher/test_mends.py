"""Each mend removes a fault that the doubles show without it, and first checks the code."""

import io
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError
from gptmap.launcher.application import name_of
from gptmap.launcher.script import APPLICATIONS

from launching import END_OF_TEXT, STEP_SIZE, Application, assert_trained
from support import ROOT, exported, manifest, variables

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:Hugging Face's classifier has no score bias")]


@pytest.fixture(autouse=True)
def _two_prompts(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\nHello {there}\n"))


@pytest.mark.parametrize(
    ("name", "script", "mend", "failure"),
    [
        ("gpt2", "run_pretraining.py", "hidden-pretraining", TypeError),
        ("gpt2", "run_generative_inference.py", "no-comparison", GptmapError),
        ("gptj", "run_finetuning.py", "attach", ValueError),
        ("t5", "run_validation.py", "optional-load", AssertionError),
        ("llama", "run-inference.py", "adapt-graph", GptmapError),
        ("llama", "run-inference.py", "empty-answer", ZeroDivisionError),
        ("dolly", "run-inference.py", "end-token", ValueError),
        ("bloom", "run_inference.py", "end-of-input", EOFError),
    ],
)
def test_a_script_fails_without_its_mend(name, script, mend, failure):
    app = Application(name)
    with pytest.raises(failure):
        app.launch(script, skip_mend=mend, trial=True)
    assert mend in app.launch(script, trial=True).mends


@pytest.mark.parametrize(
    ("name", "script", "mend", "what", "faulty", "mended"),
    [
        ("gpt3", "run_pretraining.py", "layer-norm-gradient", "weight in the distributed operation", [3], [1]),
        ("gptj", "run_finetuning.py", "gradient-norm", "in the norm", [2, 64], [2]),
        ("llama", "run-inference.py", "plain-prompts", "prompt", "[INST] Hello {there} [/INST]", "Hello {there}"),
        ("llama", "run-inference.py", "pad-token", "pad", 0, END_OF_TEXT),
        ("dolly", "run-inference.py", "plain-prompts", "prompt", "### Hello {there}", "Hello {there}"),
    ],
)
def test_a_script_is_silently_wrong_without_its_mend(name, script, mend, what, faulty, mended, probe):
    app = Application(name)
    app.launch(script, skip_mend=[mend], trial=True)
    assert probe.seen[what] == faulty
    sys.stdin.seek(0)
    app.launch(script, trial=True)
    assert probe.seen[what] == mended


def test_the_mended_layer_norm_computes_the_same(probe):
    Application("gpt3").train(trial=True)
    assert probe.seen["norm"] == [2 * 3 + 4]


def test_llamas_graph_gets_the_models_rotary_base(probe):
    Application("llama").launch("run-inference.py")
    assert probe.seen["rotary base"] == 500


def test_dolly_keeps_the_sequence_length_and_stops_at_the_end_of_text(probe):
    Application("dolly").launch("run-inference.py")
    assert probe.seen["config"].model.sequence_length == 16
    assert probe.seen["end"] == END_OF_TEXT


@pytest.mark.parametrize(
    ("name", "script"), [("llama", "run-inference.py"), ("dolly", "run-inference.py"), ("bloom", "run_inference.py")]
)
def test_a_prompt_format_may_have_other_braces(name, script, probe):
    Application(name).launch(script, prompt_format='{"text": "{prompt}"}')
    assert probe.seen["prompt"] == '{"text": "Hello {there}"}'


def test_the_two_dimensional_graph_is_corrected_and_so_needs_no_fold():
    app = Application("gpt3")
    (saved,) = app.train("--save", "run").checkpoints
    assert manifest(saved)["options"]["graph"] == "corrected"
    with pytest.warns(gptmap.GptmapWarning, match="folded"):
        (saved,) = app.train("--save", "stock", skip_mend="qkv-bias-grouping").checkpoints
    assert manifest(saved)["options"]["graph"] == "stock"


def test_gpt2_saves_adams_state():
    app = Application("gpt2")
    (saved,) = app.train("--save", "run").checkpoints
    assert variables(saved)["optim.head.lm_head.ln_f.bias.step"] == 2
    (saved,) = app.train("--save", "bare", skip_mend="optimizer-state").checkpoints
    assert not gptmap.inspect(saved).has_optimizer


def test_t5_is_not_left_to_lose_its_export(probe):
    with pytest.raises(GptmapError, match="does not fetch"):
        Application("t5").train(export="tuned", skip_mend="fetch-on-exit")
    assert "compile" not in probe.events


def test_mnli_saves_its_training_session_and_validates_the_trained_weights():
    app = Application("gpt2")
    of_training, of_validation = app.launch("run_mnli_finetuning.py", "--save", "run", export="tuned").checkpoints
    assert of_training.name == "run_train_step_2"
    assert gptmap.inspect(of_training).has_optimizer
    assert gptmap.diff(of_training, of_validation).equal
    name = "transformer.h.1.mlp.c_fc.weight"
    np.testing.assert_allclose(exported(Path("tuned"))[name], exported(app.model)[name] + 2 * STEP_SIZE, atol=1e-6)
    assert manifest(of_validation)["config"]["id2label"]["2"] == "contradiction"


def test_an_exported_classifier_is_validated_with_one_cls(probe):
    app = Application("gpt2")
    app.launch("run_mnli_finetuning.py", export="tuned")
    app.launch("run_mnli_validation.py", model="tuned")
    assert probe.seen["ids"] == [0, 258, 0, 259]
    app.launch("run_mnli_validation.py", model="tuned", skip_mend="single-cls")
    assert probe.seen["ids"] == [0, 258, 0, 259, 259]


@pytest.mark.parametrize(
    ("name", "mend", "file", "old", "new"),
    [
        ("gpt3", "qkv-bias-grouping", "modelling/attention.py", "=self.rg_tp2.", "=self.rg_tp1."),
        ("t5", "fetch-on-exit", "finetuning.py", ", weights_to_host_on_exit=False", ""),
        (
            "gptj",
            "gradient-norm",
            "finetuning.py",
            "in grads.tensors",
            "in [g for n, g in grads.to_dict().items() if n != 'mean_accum_counter']",
        ),
        (
            "gpt2",
            "optimizer-state",
            "pretraining.py",
            "    return TaskSession((), (), fwd_vars,",
            "    from popxl_addons import NamedTensors\n"
            "    return TaskSession((), (), NamedTensors(fwd=fwd_vars, optim=_),",
        ),
    ],
)
def test_code_that_is_mended_already_is_left_alone(name, mend, file, old, new):
    app = Application(name)
    app.edit(file, old, new)
    result = app.train("--save", "run", export="tuned")
    assert mend not in result.mends
    assert gptmap.inspect(result.checkpoints[0]).has_optimizer
    assert_trained("tuned", app.model, steps=2)


def test_code_that_is_not_understood_is_refused_unless_the_mend_is_skipped():
    app = Application("gptj")
    app.edit("finetuning.py", "ops.add_(grad_norm, g)", "grad_norm.append(g)")
    with pytest.raises(GptmapError, match=r'(?s)finetuning.py is not as gptmap knows it.*skip_mend="gradient-norm"'):
        app.train(trial=True)
    assert list(app.train(trial=True, skip_mend="gradient-norm").mends) == ["attach"]


def test_a_comment_does_not_count_as_a_mend():
    app = Application("gptj")
    app.edit("run_finetuning.py", "def main():", "# with session:\ndef main():")
    assert "attach" in app.train(trial=True).mends


def test_an_unknown_mend_is_refused():
    with pytest.raises(GptmapError, match="Its mends: attach, gradient-norm"):
        Application("gptj").train(trial=True, skip_mend="atach")


def test_the_manual_lists_every_mend():
    mends = {name_of(mend) for application in APPLICATIONS for job in application.jobs for mend in job.mends}
    listed = re.findall(r"^\| [^|]+ \| `([a-z-]+)` \|", (ROOT / "docs" / "launch.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(mends)
