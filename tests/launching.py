"""Launching the doubles of Graphcore's applications, which are in tests/doubles."""

import shutil
import sys
from pathlib import Path

import numpy as np

import gptmap

from families import BLOOM, GPT2, GPTJ, GPTNEOX, LLAMA, T5
from support import ROOT, exported, write_model, write_tokenizer

DOUBLES = ROOT / "tests" / "doubles"
SDK_MODULES = ("popxl", "popdist", "probe", "popxl_addons")
STEP_SIZE = 1 / 64
END_OF_TEXT = 256
CONFIGS = {
    "gpt2": {**GPT2, "vocab_size": 257},
    "gpt3": {**GPT2, "vocab_size": 257},
    "gptj": {**GPTJ, "vocab_size": 264},
    "t5": {**T5, "vocab_size": 264},
    "llama": {**LLAMA, "vocab_size": 264, "rope_theta": 500.0},
    "dolly": {**GPTNEOX, "vocab_size": 264},
    "bloom": {**BLOOM, "vocab_size": 264},
}
TRAINING_SCRIPTS = {
    "gpt2": "run_pretraining.py",
    "gpt3": "run_pretraining.py",
    "gptj": "run_finetuning.py",
    "t5": "run_finetuning.py",
}


def forget_sdk():
    for name in [name for name in sys.modules if name.partition(".")[0] in SDK_MODULES]:
        del sys.modules[name]


class Application:
    """A copy of one double in the current folder, beside a model for it that has a tokenizer."""

    def __init__(self, name):
        self.name = name
        self.folder = Path("popxl")
        shutil.copytree(DOUBLES / "common", self.folder)
        shutil.copytree(DOUBLES / name, self.folder, dirs_exist_ok=True)
        self.model = write_tokenizer(write_model(Path("model"), CONFIGS[name]))

    def launch(self, script, *arguments, **options):
        degrees = {"tp": 2, "tp2": 2} if self.name in ("gpt3", "bloom") else {"tp": 2}
        defaults = {"model": self.model, "dtype": "float32", "sequence_length": 16, **degrees}
        return gptmap.launch(self.folder / script, arguments, **{**defaults, **options})

    def train(self, *arguments, **options):
        return self.launch(TRAINING_SCRIPTS[self.name], *arguments, **options)

    def edit(self, file, old, new):
        code = (self.folder / file).read_text()
        assert old in code
        (self.folder / file).write_text(code.replace(old, new))


def assert_trained(result, start, steps):
    """Check that a folder, of either kind, holds the starting model after this many of the doubles' steps."""
    if not (Path(result) / "config.json").exists():
        result = gptmap.to_hf(result, "as-exported", overwrite=True, sync=False).path
    found = exported(Path(result))
    expected = exported(start)
    assert sorted(found) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values + steps * STEP_SIZE, atol=1e-6, err_msg=name)


def holds(session, model):
    return gptmap.diff(session, model, config=model).equal
