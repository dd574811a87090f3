"""Changes of task, and what travels with a run."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapWarning, HostSession

from support import GPT2, GPTJ, assert_refused, assert_same, files, session_arrays, succeeds, variables, weights

pytestmark = pytest.mark.any_stack


@pytest.fixture
def run():
    """A run's checkpoint as an IPU saves it: random moments, one of them float16, and no gptmap.json."""
    arrays = session_arrays(HostSession(GPT2, layout="gpt2-pretraining", tp=4, optimizer=True))
    random = np.random.RandomState(0)
    for name, array in arrays.items():
        if "offset" not in name:
            values = np.full((), 7) if name.endswith(".step") else random.uniform(size=array.shape)
            arrays[name] = values.astype("float16" if name.endswith("first_order") else array.dtype)
    session = HostSession.from_arrays(arrays)
    session.add_session_state_info({"steps": 7, "total_steps": 100})
    session.save_checkpoint("run")
    Path("run/dataloader.bin").write_bytes(b"opaque")
    Path("config.json").write_text(json.dumps(GPT2))
    return Path("run")


@pytest.mark.parametrize("layout", ["gpt2-generation", "gpt2-classification", "gpt2-model"])
def test_a_change_of_task_equals_a_fresh_conversion(gpt2, convert, layout):
    pretraining = convert(gpt2, tp=4, layout="gpt2-pretraining")
    assert files(convert(pretraining, gptmap.reshard, tp=2, layout=layout)) == files(convert(gpt2, tp=2, layout=layout))


def test_a_run_moves_to_another_pod_and_back(run, convert):
    moved = convert(run, gptmap.reshard, tp=2, config=GPT2)
    for name in ("session_info.json", "dataloader.bin"):
        assert (moved / name).read_bytes() == (run / name).read_bytes()
    back = variables(convert(moved, gptmap.reshard, tp=4))
    original = variables(run)
    for name in original:
        if "embeddings" in name and original[name].ndim == 3:
            rows = 131 if "word" in name else 40
            assert name.startswith("fwd.") or not back[name].reshape(-1, 64)[rows:].any()
            back[name], original[name] = (arrays[name].reshape(-1, 64)[:rows] for arrays in (back, original))
    assert_same(back, original)


def test_load_into_brings_the_optimizer_along(run, convert):
    arrays = variables(convert(run, gptmap.reshard, tp=2, config=GPT2))
    session = HostSession.from_arrays({name: np.zeros_like(array) for name, array in arrays.items()})
    gptmap.load_into(session, run, config=GPT2)
    assert_same(session_arrays(session), arrays)
    with pytest.warns(GptmapWarning, match="no optimizer variables"):
        gptmap.load_into(HostSession(GPT2, tp=2), run, config=GPT2)


def test_a_change_of_task_says_what_it_drops(run):
    result = succeeds("reshard", run, "out", "--tp", 2, "--layout", "gpt2-generation", "--config", "config.json")
    assert "Dropping the optimizer state, session_info.json, dataloader.bin" in result.err
    assert not any(name.startswith(("optim.", "fwd.")) for name in variables(Path("out")))
    assert json.loads(Path("out/session_info.json").read_text()) == {"steps": 0}


def test_incomplete_optimizer_state_stops_a_reshard_but_no_export(run):
    (run / "model/optim.head.lm_head.ln_f.bias.step.npz").unlink()
    assert_refused("reshard", run, "--tp", 2, "--config", "config.json", saying="ln_f.bias.step")
    succeeds("reshard", run, "bare", "--tp", 2, "--config", "config.json", "--drop-optimizer")
    succeeds("to-hf", run, "hf", "--config", "config.json")


def test_a_head_cannot_be_made_up(gptj, convert):
    bare = convert(convert(gptj, tp=4), gptmap.reshard, tp=2, layout="gptj-model")
    assert files(bare) == files(convert(gptj, tp=2, layout="gptj-model"))
    assert_refused("reshard", bare, "--tp", 2, "--layout", "gptj-lm", saying="lm_head.weight")


def test_padding_beyond_a_given_config_is_dropped(convert):
    session = HostSession(GPTJ, tp=2, vocab_size=300)
    gptmap.load_into(session, weights(GPTJ), config=GPTJ)
    assert gptmap.to_state_dict(session, config=GPTJ)["lm_head.bias"].shape == (132,)
    moved = convert(session, gptmap.reshard, tp=4, config=GPTJ)
    assert files(moved) == files(convert(weights(GPTJ), config=GPTJ, tp=4))
