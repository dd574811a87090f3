"""Data parallelism, against three runs that Graphcore's own pretraining script saved."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
from gptmap import HostSession

from support import (
    GPT2,
    PATCHED,
    RUNS,
    assert_refused,
    assert_same,
    exported,
    files,
    put_variable,
    session_arrays,
    succeeds,
    variables,
)

pytestmark = [
    pytest.mark.any_stack,
    pytest.mark.filterwarnings("ignore:The QKV bias", "ignore:The result is approximate"),
]
FORMS = {
    "corrected-2x2-dp2": {"tp": 2, "tp2": 2, "dp": 2, "graph": "corrected"},
    "stock-2x2-dp2": {"tp": 2, "tp2": 2, "dp": 2, "graph": "stock"},
    "stock-4x2-dp2": {"tp": 4, "tp2": 2, "dp": 2, "graph": "stock"},
}
MOMENT = "optim.decoder.0.feed_forward.intermediate_bias.first_order"


def without_embeddings(arrays):
    """Their padding is made anew."""
    return {name: array for name, array in arrays.items() if "embeddings" not in name}


@pytest.mark.parametrize("run", FORMS)
def test_a_run_is_recognised_resharded_and_loaded(convert, run):
    found = gptmap.inspect(RUNS / run, config=RUNS)
    saved = variables(RUNS / run)
    assert {name: getattr(found, name) for name in FORMS[run]} == FORMS[run]
    same = variables(convert(RUNS / run, gptmap.reshard, tp=found.tp, config=RUNS))
    assert_same(without_embeddings(same), without_embeddings(saved))
    session = HostSession.from_arrays({name: np.zeros_like(array) for name, array in saved.items()})
    gptmap.load_into(session, RUNS / run, config=RUNS)
    assert_same(session_arrays(session), same)
    blank = session_arrays(HostSession(RUNS, optimizer=True, **FORMS[run]))
    assert {name: array.shape for name, array in blank.items()} == {name: array.shape for name, array in saved.items()}


@pytest.mark.parametrize("run", FORMS)
def test_a_run_exports_with_its_moments(convert, run):
    folder = convert(RUNS / run, gptmap.to_hf, config=RUNS, optimizer=True, lr=1, betas=(0, 0), eps=1, weight_decay=0)
    saved = variables(RUNS / run)
    state = torch.load(folder / "optimizer.pt")["state"]
    bias = saved["fwd.decoder.0.feed_forward.intermediate_bias"].ravel()
    assert np.array_equal(exported(folder)["transformer.h.0.mlp.c_fc.bias"], bias)
    assert np.array_equal(state[16]["exp_avg"], saved[MOMENT].ravel()[:64])
    assert state[16]["step"] == 7


@pytest.mark.parametrize("run", FORMS)
def test_a_runs_mapped_folder_has_the_sizes_that_gptmap_writes(convert, run):
    mapped = RUNS / f"{run}-memmap"
    form = FORMS[run]
    written = convert(RUNS / run, gptmap.reshard, tp=form["tp"], memmap=True, config=RUNS)
    assert {path.name: path.stat().st_size for path in written.glob("*.npy")} == {
        path.name: path.stat().st_size for path in mapped.iterdir()
    }
    hints = ("--config", RUNS, "--from-tp", form["tp"], "--from-tp2", 2)
    assert_refused("reshard", mapped, *hints, saying="stale")
    message = succeeds("reshard", mapped, "out", "--tp", form["tp"], *hints, "--salvage", "--patched-script").err
    assert "intermediate_bias" in message
    assert ("qkv_bias" in message) == (form["graph"] == "corrected")
    found = variables(Path("out"))
    saved = variables(RUNS / run)
    moments = [name for name in without_embeddings(saved) if name.startswith("optim.")]
    assert_same({name: found[name] for name in moments}, {name: saved[name] for name in moments})


@pytest.mark.parametrize(("dp", "copies"), [(None, 2), (1, 1), (3, 3)])
def test_reshard_keeps_the_degree_unless_told(convert, dp, copies):
    run = RUNS / "corrected-2x2-dp2"
    found = variables(convert(run, gptmap.reshard, tp=4, dp=dp, config=RUNS))
    assert np.array_equal(found[MOMENT], np.tile(variables(run)[MOMENT][:2].reshape(4, 16), (copies, 1)))
    assert found["optim.decoder.0.attention.heads.qkv_bias.second_order"].shape == (4 * copies, 12)


def test_only_a_mesh_of_three_real_axes_changes_shapes(gpt2, convert):
    for mesh in ({"tp": 2}, {"tp": 1, "tp2": 2}, {"tp": 2, "layout": "gpt2-pretraining-2d"}):
        single, several = (variables(convert(gpt2, optimizer="fresh", **PATCHED, dp=dp, **mesh)) for dp in (1, 4))
        assert_same(several, single)


def test_the_degree_comes_from_the_flag_the_preset_or_the_input(gpt2, convert):
    model = "{layers: 2, hidden_size: 64, attention: {heads: 4}, embedding: {vocab_size: 131}}"
    mesh = "tensor_parallel_1: 2, tensor_parallel_2: 2"
    Path("app.yml").write_text(
        f"release:\n  three: {{model: {model}, execution: {{{mesh}, data_parallel: 3}}}}\n"
        f"  silent: {{model: {model}, execution: {{{mesh}}}}}"
    )
    options = {"optimizer": "fresh", "app_config": "app.yml", **PATCHED}
    three = convert(gpt2, preset="three", **options)
    assert variables(three)[MOMENT].shape == (6, 128)
    assert gptmap.inspect(convert(gpt2, preset="three", dp=2, **options)).dp == 2
    assert gptmap.inspect(convert(gpt2, preset="silent", **options)).dp == 1
    assert gptmap.inspect(convert(three, gptmap.reshard, app_config="app.yml", preset="silent")).dp == 3
    flat = convert(three, gptmap.reshard, tp2=1)  # whose shapes do not show it
    assert files(convert(flat, gptmap.reshard, tp2=2)) == files(three)
    assert variables(convert(GPT2, gptmap.init, tp=2, tp2=2, dp=5, optimizer="fresh", **PATCHED))[MOMENT].shape == (
        10,
        128,
    )
    assert_refused("to-ipu", gpt2, "--tp", 2, "--dp", 0, saying="--dp is 0")


@pytest.mark.parametrize("rows", [3, 6])
def test_a_length_that_is_no_multiple_or_that_the_others_contradict_is_refused(rows):
    run = Path(shutil.copytree(RUNS / "corrected-2x2-dp2", "run"))
    put_variable(run, MOMENT, np.zeros((rows, 32), variables(run)[MOMENT].dtype))
    assert_refused("reshard", run, "--tp", 2, "--config", RUNS, saying=[MOMENT, "(4, 32)"])
    mapped = Path(shutil.copytree(RUNS / "corrected-2x2-dp2-memmap", "mapped"))
    file = mapped / "decoder.0.optim.feed_forward.intermediate_bias.first_order.npy"
    file.write_bytes(bytes(file.stat().st_size // 4 * rows))
    assert_refused("to-hf", mapped, "--config", RUNS, "--from-tp", 2, "--from-tp2", 2, saying=file.name)
