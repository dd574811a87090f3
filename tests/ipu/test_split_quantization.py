"""4-bit GPT-J, against plain float16 numpy."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gptmap
from gptmap import GptmapError, HostSession
from gptmap.formats.stored import MemoryArray
from gptmap.tensors.four_bit import DecodedArray, encode

from support import (
    GPTJ,
    application,
    assert_refused,
    assert_same,
    exported,
    files,
    live_model,
    session_arrays,
    variables,
    weights,
    write_model,
)

pytestmark = pytest.mark.any_stack
FC = "transformer.h.0.mlp.fc_in.weight"


def plain(rows, group):
    """The codes, and what they decode to."""
    groups = rows.astype(np.float16).reshape(len(rows), -1, group)
    low = groups.min(-1, keepdims=True)
    scale = (groups.max(-1, keepdims=True) - low) / np.float16(15)
    codes = np.clip(np.round(np.divide(groups - low, scale, out=np.zeros_like(groups), where=scale > 0)), 0, 15)
    return codes.reshape(rows.shape), (codes * scale + low).reshape(rows.shape)


@pytest.mark.filterwarnings("error")
@given(
    st.sampled_from([0, 1e-7, 3e-6, 1e-5, 1e-3, 1, 5e3]),
    st.sampled_from([0, 1e-4, 7]),
    st.sampled_from([4, 16]),
    st.integers(0, 99),
)
def test_codes_at_any_range(spread, centre, group, seed):
    rows = (centre + spread * np.random.RandomState(seed).standard_normal((8, 32))).astype(np.float16)
    words, scale, bias = encode("x", group, rows)
    codes, decoded = plain(rows, group)
    assert np.array_equal(np.stack([words >> shift & 15 for shift in (12, 8, 4, 0)], -1).reshape(8, 32), codes)
    parts = (MemoryArray("x", part.reshape(8, 32 // group, -1)) for part in (words, scale, bias))
    assert np.array_equal(DecodedArray(*parts).block(slice(2, 7), slice(3, 21)), decoded[2:7, 3:21])


@pytest.mark.every_stack
@pytest.mark.parametrize(("tp", "dim"), [(1, -1), (4, -1), (1, 0), (4, 0)])
def test_export_decodes_and_verify_reports_the_cost(gptj, convert, tp, dim):
    checkpoint = convert(gptj, tp=tp, quantize_group=16, quantize_dim=dim)
    found = exported(convert(checkpoint, gptmap.to_hf))
    for name, array in weights(GPTJ).items():
        expected = array.astype(np.float16)
        if array.ndim == 2 and "wte" not in name:
            expected = plain(array, 16)[1] if dim == 0 or "lm_head" in name else plain(array.T, 16)[1].T
        assert np.array_equal(found[name], expected), name
    result = gptmap.verify(checkpoint, gptj)
    found = gptmap.inspect(checkpoint)
    assert result.passed
    assert abs(result.rounding_loss) > 1e-3
    assert result.checkpoint_loss - result.source_loss == pytest.approx(result.rounding_loss, abs=1e-4)
    assert found.quantize_group == 16
    assert found.quantize_dim == dim
    assert found.tp == tp


@pytest.mark.every_stack
def test_drop_in_and_load_into(gptj, convert):
    options = {"tp": 4, "quantize_group": 16, "quantize_dim": 0}
    checkpoint = convert(gptj, **options)
    session = HostSession(GPTJ, **options)
    config = application(GPTJ, group_quantise_weights=16, group_quantise_dim=0)
    mapping = gptmap.gptj.hf_mapping_lm_tp(config, session, live_model(GPTJ))
    assert_same({variable.name: array for variable, array in mapping.items()}, variables(checkpoint))
    gptmap.load_into(session, checkpoint)
    assert_same(session_arrays(session), variables(checkpoint))
    other_degree = HostSession(GPTJ, **{**options, "tp": 2})
    gptmap.load_into(other_degree, checkpoint)
    assert_same(session_arrays(other_degree), variables(convert(gptj, **{**options, "tp": 2})))
    with pytest.raises(GptmapError, match="requantize"):
        gptmap.load_into(HostSession(GPTJ, **{**options, "quantize_dim": -1}), checkpoint)


@pytest.mark.parametrize("dim", [-1, 0])
@pytest.mark.parametrize(("old", "new"), [(4, 2), (1, 4), (2, 1), (2, 2)])
@pytest.mark.parametrize("vocab", [132, 133])
@pytest.mark.filterwarnings("ignore:The stock GPT-J graph cannot be built")
def test_whole_groups_keep_their_codes(convert, old, new, dim, vocab):
    model = write_model(Path("model"), {**GPTJ, "vocab_size": vocab})
    options = {"quantize_group": 8, "quantize_dim": dim}
    moved = convert(convert(model, tp=old, **options), gptmap.reshard, tp=new)
    assert_same(variables(moved), variables(convert(model, tp=new, **options)))


@pytest.mark.parametrize(
    "change", [["--quantize-group", 8], ["--quantize-group", 0], ["--quantize-dim", 0], ["--dtype", "float32"]]
)
def test_decoding_needs_consent(gptj, convert, change):
    checkpoint = convert(convert(gptj, tp=2), gptmap.reshard, tp=4, quantize_group=16)
    assert files(checkpoint) == files(convert(gptj, tp=4, quantize_group=16))
    assert_refused("reshard", checkpoint, "--tp", 2, *change, saying="--requantize")


@pytest.mark.parametrize("group", [8, 0])
def test_requantising_starts_from_the_decoded_weights(gptj, convert, group):
    checkpoint = convert(gptj, tp=4, quantize_group=16)
    moved = convert(checkpoint, gptmap.reshard, tp=2, requantize=True, quantize_group=group)
    assert files(moved) == files(convert(convert(checkpoint, gptmap.to_hf), tp=2, quantize_group=group))


def test_a_range_beyond_float16(convert):
    tensors = weights(GPTJ)
    tensors[FC][:2, 0] = 40000, -40000
    with pytest.raises(GptmapError, match=f"{FC} spans 80000"):
        convert(tensors, config=GPTJ, tp=2, quantize_group=16)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--quantize-group", 64], "Groups that fit: 4, 8, 16."),
        (["--quantize-group", 2], "Groups that fit"),
        (["--quantize-group", 16, "--optimizer", "fresh"], "optimizer"),
        (["--quantize-dim", 0], "needs --quantize-group"),
    ],
)
def test_what_does_not_fit(gptj, options, words):
    assert_refused("to-ipu", gptj, "--tp", 4, *options, saying=words)


def test_gpt2_is_not_quantised(gpt2):
    assert_refused("to-ipu", gpt2, "--tp", 4, "--quantize-group", 16, saying="GPT-J")


def test_a_float32_session_has_the_float16_codes_and_decodes_in_float32(gptj, convert):
    options = {"tp": 4, "quantize_group": 16}
    halves = variables(convert(gptj, **options))
    session = HostSession(GPTJ, dtype="float32", **options)
    gptmap.load_into(session, gptj)
    found = session_arrays(session)
    assert_same(found, variables(convert(gptj, dtype="float32", **options)))
    for name in (name for name in halves if ".weight_" in name):
        assert found[name].dtype == ("uint16" if name.endswith("compressed") else "float32")
        assert np.array_equal(found[name], halves[name])
    name = "fwd.transformer.decoder.0.feed_forward.output.weight"
    codes = np.stack([found[f"{name}_compressed"] >> shift & 15 for shift in (12, 8, 4, 0)], -1).reshape(4, 64, 4, 16)
    decoded = codes.astype(np.float32) * found[f"{name}_decompression_scale"] + found[f"{name}_decompression_bias"]
    state = gptmap.to_state_dict(session, GPTJ)
    assert np.array_equal(state["transformer.h.0.mlp.fc_out.weight"].T, decoded.reshape(256, 64))
    assert gptmap.verify(session, gptj).passed
