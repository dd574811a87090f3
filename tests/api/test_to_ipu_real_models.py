"""Real models, from the Hub."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file

import gptmap

from support import assert_same, exported, logits, put_variable, succeeds, variables

pytestmark = pytest.mark.hub
REAL = "openai-community/gpt2"


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(autouse=True)
def _short_passage(monkeypatch):
    """The manual's pages verify real models on the whole passage."""
    monkeypatch.setattr("gptmap.graphs.stages.MOST_TOKENS", 64)


@pytest.mark.every_stack
def test_float32_comes_back_bit_for_bit():
    succeeds("to-ipu", REAL, "ipu", "--tp", 4, "--dtype", "float32", "--revision", "main")
    succeeds("to-hf", "ipu", "hf")
    original = load_file(hf_hub_download(REAL, "model.safetensors"))
    expected = {f"transformer.{name}": x.numpy() for name, x in original.items() if not name.endswith(".attn.bias")}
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


@pytest.mark.filterwarnings("ignore:The QKV bias")
def test_gpt2_passes_on_the_stock_graph():
    session = gptmap.HostSession(REAL, tp=4, tp2=2, graph="stock")
    gptmap.load_into(session, REAL, graph="stock")
    result = gptmap.verify(session, REAL, graph="stock")
    assert result.passed, result.failures
    assert result.checkpoint_loss == pytest.approx(result.source_loss, abs=0.01)


def test_gpt2_widened_for_degree_8_keeps_its_logits():
    wider = gptmap.widen(REAL, "wider", tp=8, sync=False).path
    assert gptmap.inspect(wider).heads == 16
    source = transformers.AutoModelForCausalLM.from_pretrained(REAL)
    assert np.abs(logits(wider, 128) - logits(source, 128)).max() < 2e-3


def generated(name, class_name):
    model = getattr(transformers, class_name).from_pretrained(name).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("Translate to German: The ferry leaves the harbour at six.", return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=10, do_sample=False)[0])


@pytest.mark.filterwarnings("ignore:The stock graph would compute", "ignore:The model uses the exact GELU")
@pytest.mark.filterwarnings("ignore:The stock T5 graph cannot be built")
@pytest.mark.parametrize(
    ("name", "class_name", "meshes"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", [{"tp": 3}, {"tp": 6, "attention_tp": 3}]),
        ("EleutherAI/pythia-70m", "GPTNeoXForCausalLM", [{"tp": 2}, {"tp": 8}]),
        ("google/flan-t5-small", "T5ForConditionalGeneration", [{"tp": 1}, {"tp": 2}]),
    ],
)
def test_the_newer_families_come_back_bit_for_bit_and_generate_the_same(name, class_name, meshes):
    try:
        original = load_file(hf_hub_download(name, "model.safetensors"))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"The download was refused: {error}")
    flag = {"allow_config_mismatch": "Llama" in class_name}
    knows_family = hasattr(transformers, class_name)
    first = gptmap.to_ipu(name, "first", dtype="float32", sync=False, **meshes[0], **flag).path
    second = gptmap.reshard(first, "second", sync=False, **meshes[1]).path
    back = gptmap.to_hf(second, "back", sync=False).path
    buffers = (".attention.bias", ".masked_bias", ".inv_freq", "coder.embed_tokens.weight")
    assert_same(exported(back), {key: x.float().numpy() for key, x in original.items() if not key.endswith(buffers)})
    if not knows_family:
        return
    result = gptmap.verify(second, name, **flag)
    assert result.passed, result.failures
    with torch.no_grad():
        assert generated(back, class_name) == generated(name, class_name)


def test_inspect_and_dry_run_fetch_no_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    found = gptmap.inspect(REAL)
    assert found.parameters == 124_439_808
    assert list(found.bytes_per_ipu) == [1, 2, 3, 4, 6, 12]
    assert len(gptmap.to_ipu(REAL, "out", tp=4, dry_run=True).plan) == 151
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))
