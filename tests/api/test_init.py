"""Presets, and fresh checkpoints."""

import numpy as np
import pytest
import scipy.stats
import torch

import gptmap
from gptmap import GptmapError, presets

from support import GPT2, assert_refused, assert_same, exported, files, succeeds

WIDE = {**GPT2, "n_embd": 320, "n_layer": 1}


@pytest.mark.parametrize(
    ("config", "layout"), [(WIDE, "gpt2-pretraining"), (WIDE, "gpt2-classification"), ("gptj_micro", "gptj-lm")]
)
def test_the_same_model_at_every_degree(convert, config, layout):
    one, four, other = (
        convert(config, gptmap.init, layout=layout, tp=tp, seed=seed) for tp, seed in ((1, 5), (4, 5), (4, 6))
    )
    assert files(convert(one, gptmap.reshard, tp=4, seed=5)) == files(four)
    assert files(convert(other, gptmap.to_hf)) != files(convert(four, gptmap.to_hf))


def test_the_distribution(convert):
    checkpoint = convert(WIDE, gptmap.init, tp=2, tp2=4, dtype="float32")
    tensors = exported(convert(checkpoint, gptmap.to_hf))
    assert_same(tensors, exported(convert(convert(WIDE, gptmap.init, tp=1, dtype="float32"), gptmap.to_hf)))
    for name, array in tensors.items():
        if array.ndim == 1:
            assert set(array) == {1 if name.endswith("weight") else 0}
        else:
            assert scipy.stats.kstest(array.ravel(), scipy.stats.truncnorm(-2, 2, scale=0.02).cdf).pvalue > 1e-3
            assert np.linalg.matrix_rank(array.astype(float)) == min(array.shape)


@pytest.mark.parametrize(
    ("name", "sizes", "batch"),
    [
        ("gpt2_micro", (32, 2, 4, 64, 128), (4, 64)),
        ("gpt2_small", (768, 12, 12, 1024, 50257), (2, 1024)),
        ("gpt2_base", (1024, 24, 16, 1024, 50257), (2, 1024)),
        ("gpt3_2.7b", (2560, 32, 32, 2048, 50257), (1, 2048)),
        ("gptj_6b", (4096, 28, 16, 2048, 50400), (1, 2048)),
    ],
)
def test_presets(name, sizes, batch):
    preset = presets.get_preset(name)
    assert tuple(preset.config[key] for key in ("n_embd", "n_layer", "n_head", "n_positions", "vocab_size")) == sizes
    assert {key: tuple(x.shape) for key, x in preset.make_batch(1).items()} == {
        "input_ids": batch,
        "attention_mask": batch,
    }
    assert torch.equal(preset.make_batch(1)["input_ids"], preset.make_batch(1)["input_ids"])
    assert not torch.equal(preset.make_batch(1)["input_ids"], preset.make_batch(2)["input_ids"])


def test_users_add_presets(request):
    presets.register_preset("mine", GPT2, (2, 8))
    request.addfinalizer(lambda: presets.PRESETS.pop("mine"))
    succeeds("init", "mine", "out", "--tp", 2)
    assert gptmap.inspect("out").vocab_size == 131
    with pytest.raises(GptmapError, match="already"):
        presets.register_preset("mine", GPT2, (2, 8))
    assert_refused("init", "gpt2_tiny", "--tp", 2, saying="gpt2_micro, gpt2_small")
