"""Real GPT-2 and DistilGPT2, from the Hub."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import gptmap
from gptmap import training

from support import assert_same, exported, put_variable, succeeds, variables

pytestmark = pytest.mark.hub
REAL = "openai-community/gpt2"


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def test_float32_comes_back_bit_for_bit():
    succeeds("to-ipu", REAL, "ipu", "--tp", 4, "--dtype", "float32", "--revision", "main")
    succeeds("to-hf", "ipu", "hf")
    original = load_file(hf_hub_download(REAL, "model.safetensors"))
    expected = {f"transformer.{name}": x for name, x in original.items() if not name.endswith(".attn.bias")}
    assert_same(exported(Path("hf")), expected)
    assert Path("hf/merges.txt").exists()


def test_pretraining_passes_by_default_and_fails_with_zero_rows_or_a_swapped_bias():
    checkpoint = gptmap.to_ipu(REAL, "mean", tp=4, layout="gpt2-pretraining").path
    result = gptmap.verify(checkpoint, REAL)
    assert result.passed
    assert result.padded_loss == pytest.approx(result.source_loss, abs=0.01)

    checkpoint = gptmap.reshard(checkpoint, "zero", tp=4, pad_rows="zero").path
    name = "transformer.decoder.11.feed_forward.intermediate.bias"
    put_variable(checkpoint, name, variables(checkpoint)[name][[1, 0, 2, 3]])
    result = gptmap.verify(checkpoint, REAL)
    assert result.first_divergent_layer == 11
    assert result.padded_loss > 50
    assert "softmax over the padding" in result.failures[1]


def test_inspect_and_dry_run_fetch_no_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    found = gptmap.inspect(REAL)
    assert (found.parameters, list(found.bytes_per_ipu)) == (124_439_808, [1, 2, 3, 4, 6, 12])
    assert len(gptmap.to_ipu(REAL, "out", tp=4, dry_run=True).plan) == 150
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_short_fine_tune_lowers_the_validation_loss():
    Path("train.txt").write_text(
        "".join(f"Ferry {n} left pier {n % 7} at {n % 12} with {3 * n} people.\n" for n in range(40))
    )
    Path("held.txt").write_text(
        "".join(f"Ferry {n} left pier {n % 7} at {n % 12} with {3 * n} people.\n" for n in range(50, 60))
    )
    Path("r.yaml").write_text(
        "model: {source: distilbert/distilgpt2}\ndataset: {train: train.txt, validation: held.txt, max_length: 32}"
    )
    finetuner = training.get_finetuner(training.prepare_finetune_configs("r"))
    before = finetuner.evaluate()["validation_loss"]
    finetuner.train()
    assert finetuner.evaluate()["validation_loss"] < before - 0.2
