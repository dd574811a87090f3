"""An output replaces one checkpoint, and deletes nothing else."""

import shutil
from pathlib import Path

import pytest

import gptmap
from gptmap.huggingface import folder_writer

from families import BLOOM, T5
from support import GPT2, GPTJ, RUNS, cli, files, succeeds, weights, write_tokenizer

pytestmark = [
    pytest.mark.any_stack,
    pytest.mark.filterwarnings("ignore:The checkpoint records no hyperparameters", "ignore:The QKV bias of"),
]
FORMS = {
    "saved": (GPT2, {}),
    "trained": (T5, {"optimizer": "fresh"}),
    "quantised": (GPTJ, {"quantize_group": 16}),
    "mapped": (GPT2, {"tp2": 2, "memmap": True, "optimizer": "fresh"}),
    "mapped with constants": (BLOOM, {"memmap": True, "sequence_length": 4}),
}


def old_output(form):
    if form in FORMS:
        config, options = FORMS[form]
        return write_tokenizer(gptmap.to_ipu(weights(config), "out", config=config, tp=2, **options).path)
    checkpoint = gptmap.to_ipu(weights(GPTJ), "ipu", config=GPTJ, tp=2, optimizer="fresh").path
    return gptmap.to_hf(checkpoint, "out", format=form, optimizer=True, lr=1).path


@pytest.mark.parametrize("form", [*FORMS, "safetensors", "bin"])
def test_one_checkpoint_of_any_form_is_replaced(gpt2, convert, monkeypatch, form):
    monkeypatch.setattr(folder_writer, "SHARD_BYTES", 100_000 if form == "bin" else 10**9)
    templates = old_output(form) / "additional_chat_templates"
    templates.mkdir()
    (templates / "tools.jinja").touch()
    succeeds("to-ipu", gpt2, "out", "--tp", 1, "--overwrite")
    assert files(Path("out")) == files(convert(gpt2, tp=1))


@pytest.mark.parametrize("run", ["stock-4x2-dp2", "stock-4x2-dp2-memmap"])
def test_it_need_not_be_gptmaps_own(gpt2, run):
    shutil.copytree(RUNS / run, "out")
    succeeds("to-ipu", gpt2, "out", "--tp", 1, "--overwrite")


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("saved", "decoder.activations.npz"),
        ("saved", "lm_head.ln_f.bias.npz"),
        ("saved", "model/head.probe.npz"),
        ("saved", "model/transformer.decoder.0.attention.activations.npz"),
        ("saved", "model/fwd.lm_head.head.weight.npz"),
        ("saved", "pytorch_model.bin"),
        ("saved", "optimizer.pt"),
        ("saved", "vocab.npy"),
        ("saved", "vocab.d/notes.txt"),
        ("mapped", "decoder.0.fwd.activations.npy"),
        ("safetensors", "pytorch_model.bin"),
        ("safetensors", "model-00001-of-00002.safetensors"),
        ("safetensors", "head.probe.npz"),
        ("safetensors", "dataloader.bin"),
        ("safetensors", "adapter_model.safetensors"),
    ],
)
def test_anything_else_in_it_is_a_refusal(gpt2, form, name):
    own = old_output(form) / name
    own.parent.mkdir(exist_ok=True)
    own.write_bytes(b"mine")
    before = files(Path("out"))
    result = cli("to-ipu", gpt2, "out", "--tp", 1, "--overwrite")
    assert result.status == 2
    assert files(Path("out")) == before
    assert f"holds {name.partition('.d/')[0]}" in result.err
