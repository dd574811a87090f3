"""Optimizer state, by itself and against its file."""

from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
from gptmap import GptmapError

from families import LLAMA, T5
from spoiling import Converted, setting
from support import GPT2, GPTJ, PATCHED, cli, live_model, put_variable, variables, weights

QKV = "optim.transformer.decoder.1.attention.heads.qkv.weight"
FIRST, SECOND, STEP = (f"{QKV}.{kind}" for kind in ("first_order", "second_order", "step"))
BIAS = "optim.lm_head.head.bias.first_order"


def trained(config):
    """A model and its optimizer, with random moments at step 7."""
    model = live_model(config)
    random = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        first, second = torch.rand(2, *parameter.shape, generator=random)
        optimizer.state[parameter] = {"step": torch.tensor(7.0), "exp_avg": first - 0.5, "exp_avg_sq": second.clone()}
    return model, optimizer


@pytest.fixture(scope="module")
def fresh():
    return Converted(GPTJ, optimizer=True)


def test_without_a_file_any_sound_state_passes_with_a_note(fresh):
    def spoil(arrays):
        arrays[FIRST][0, 0, 0] = -3
        arrays[SECOND][0, 0, :2] = (4, -0.0)
        arrays.update({name: np.float32(9) for name in arrays if name.endswith(".step")})

    result = fresh.verify(spoil)
    assert result
    assert "compared with nothing" in result.notes[-1]
    assert not fresh.verify(spoil, optimizer="fresh")
    assert fresh.verify(optimizer="fresh").notes == ()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (setting(FIRST, (3, 63, 47), np.nan), "NaN"),
        (setting(SECOND, (3, 63, 47), np.inf), "infinity"),
        (setting(SECOND, (0, 0, 0), -1e-30), "negative"),
        (setting(STEP, (), np.nan), "no count"),
        (setting(STEP, (), -1), "no count"),
        (lambda arrays: arrays.pop(SECOND), f"lacks {SECOND}"),
        (lambda arrays: arrays.pop(STEP), f"lacks {STEP}"),
        (lambda arrays: arrays.update({FIRST: arrays[FIRST][:2]}), "the session's is"),
        (lambda arrays: arrays.update({BIAS: np.tile(arrays[BIAS], (2, 1))}), "the session's is"),
        (lambda arrays: arrays.update({STEP: np.zeros(2, np.float32)}), "the session's is"),
        (lambda arrays: arrays.update({f"{QKV}.third_order": arrays[FIRST]}), "no variable"),
    ],
)
def test_an_unsound_state_fails(fresh, spoil, words):
    assert words in fresh.faults(spoil)


def test_a_moments_crc_is_read(gptj, convert):
    checkpoint = convert(gptj, tp=2, optimizer="fresh")
    path = checkpoint / "model" / f"{FIRST}.npz"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "CRC" in gptmap.verify(checkpoint, gptj).failures[0]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (GPT2, {"layout": "gpt2-classification"}),
        (GPT2, {"tp2": 2, "dp": 3, "graph": "corrected"}),
        (GPTJ, {}),
        (T5, {}),
    ],
)
@pytest.mark.any_stack
def test_no_other_moment_or_step_passes(config, options, convert):
    (model, optimizer) = trained(config)
    random = np.random.RandomState(0)
    checkpoint = convert(model, tp=2, optimizer=optimizer, **options, **PATCHED)
    assert gptmap.verify(checkpoint, model, optimizer=optimizer).failures == ()
    arrays = variables(checkpoint)
    # What the file lacks is zero, and may be anything.
    names = sorted(
        name for name in arrays if name.startswith("optim.") and arrays[name].any() and "encoder." not in name
    )
    for name in random.choice(names, 4, replace=False):
        damaged = arrays[name].copy()
        damaged.reshape(-1).view(np.uint32)[random.choice(np.flatnonzero(damaged))] ^= 1
        put_variable(checkpoint, name, damaged)
        failures = gptmap.verify(checkpoint, model, optimizer=optimizer, salvage=True).failures
        assert [name in fault for fault in failures] == [True]
        put_variable(checkpoint, name, arrays[name])


def test_a_weight_that_the_file_lacks_has_its_step_or_none(convert):
    model, optimizer = trained(T5)
    checkpoint = convert(model, tp=2, optimizer=optimizer)
    for step, passes in ((0, True), (8, False)):
        put_variable(checkpoint, "optim.transformer.encoder.0.ln_2.weight.step", np.float32(step))
        assert gptmap.verify(checkpoint, model, optimizer=optimizer).passed == passes


def test_data_parallel_copies_are_equal():
    converted = Converted(GPT2, tp=2, tp2=2, dp=2, graph="corrected", optimizer=True)
    name = "optim.decoder.0.feed_forward.intermediate_bias.first_order"
    assert converted.verify(setting(name, ([1, 3], 0), 1))
    assert "2 data-parallel copies" in converted.faults(setting(name, (3, 0), 1))


def test_the_stock_graphs_entries_have_the_mean_moment(convert):
    model, optimizer = trained(GPT2)
    for block in model.transformer.h:
        block.attn.c_attn.bias.data.zero_()
    checkpoint = convert(model, tp=4, tp2=2, graph="stock", optimizer=optimizer, **PATCHED)
    assert gptmap.verify(checkpoint, model, optimizer=optimizer).failures == ()
    optimizer.state[model.transformer.h[1].attn.c_attn.bias]["exp_avg"][100] += 1e-4
    assert "mean entry" in gptmap.verify(checkpoint, model, optimizer=optimizer).failures[0]


def test_a_checkpoint_without_the_files_state_fails(gptj, convert):
    torch.save(trained(GPTJ)[1].state_dict(), "optimizer.pt")
    passing = cli("verify", convert(gptj, tp=2, optimizer=Path("optimizer.pt")), gptj, "--optimizer", "optimizer.pt")
    assert passing.status == 0
    assert "own reader" in passing.out
    failing = cli("verify", convert(gptj, tp=2), gptj, "--optimizer", "optimizer.pt")
    assert failing.status == 1
    assert "no optimizer state to compare with --optimizer" in failing.out


def test_a_family_that_does_not_train_has_none(convert):
    with pytest.raises(GptmapError, match="does not train"):
        gptmap.verify(convert(weights(LLAMA), config=LLAMA, tp=2), weights(LLAMA), config=LLAMA, optimizer="fresh")
