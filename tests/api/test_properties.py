"""Seeded properties over sizes, degrees and vocabularies that the degree does not divide."""

import warnings

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import gptmap
from gptmap.tensors import kernels
from gptmap.tensors.matrix import concat, from_array

from support import LAYOUTS, WTE, assert_same, exported, files, put_variable, rounded, variables, weights

DTYPES = st.sampled_from(["float16", "float32"])


@st.composite
def models(draw, layouts=tuple(LAYOUTS)):
    """A layout, a config, and two degrees that fit."""
    layout, heads = draw(st.sampled_from(layouts)), draw(st.sampled_from([1, 2, 3, 4, 6]))
    config = {
        **LAYOUTS[layout],
        **{"n_head": heads, "n_embd": heads * draw(st.sampled_from([2, 4, 6])), "n_layer": draw(st.integers(1, 2))},
        **{"vocab_size": draw(st.integers(4, 150)), "n_positions": draw(st.integers(2, 70))},
    }
    config.update({"rotary_dim": 2} if "rotary_dim" in config else {})
    degrees = st.sampled_from([n for n in range(heads, 0, -1) if heads % n == 0])
    return layout, config, draw(degrees), draw(degrees)


def poison_padding(folder, config, new_tokens):
    vocab = config["vocab_size"] + new_tokens
    for name, array in variables(folder).items():
        if name.endswith(("word.weight", "positional.weight")):
            array.reshape(-1, array.shape[-1])[vocab if "word" in name else config["n_positions"] :] = np.nan
        elif name.endswith("lm_head.head.bias"):
            array.reshape(-1)[vocab:] = np.nan
        elif name.endswith("lm_head.head.weight"):
            for shard, part in enumerate(array.reshape(-1, *array.shape[-2:])):
                part[:, max(0, vocab - shard * array.shape[-1]) :] = np.nan
        put_variable(folder, name, array)


@given(models(), DTYPES)
def test_export_returns_the_weights_whatever_the_padding_holds(convert, model, dtype):
    layout, config, tp, _ = model
    checkpoint = convert(weights(config), config=config, layout=layout, tp=tp, dtype=dtype)
    poison_padding(checkpoint, config, 3 * (layout == "gpt2-classification"))
    found, expected = exported(convert(checkpoint, gptmap.to_hf)), rounded(weights(config), dtype)
    if layout == "gpt2-classification":
        del found["score.weight"]
        found[WTE] = found[WTE][:-3]
    if layout.endswith("-model"):
        expected = {name[len("transformer.") :]: x for name, x in expected.items() if name.startswith("transformer.")}
    assert_same(found, expected)


@given(models(), DTYPES)
def test_reshard_equals_a_fresh_conversion(convert, model, dtype):
    layout, config, first, second = model
    options = {"config": config, "layout": layout}
    checkpoint = convert(weights(config), tp=first, dtype="float32", **options)
    poison_padding(checkpoint, config, 3 * (layout == "gpt2-classification"))
    fresh = convert(weights(config), tp=second, dtype=dtype, **options)
    assert files(convert(checkpoint, gptmap.reshard, tp=second, dtype=dtype)) == files(fresh)


@given(models(["gpt2-pretraining"]), st.sampled_from([1, 2]))
def test_reshard_between_one_and_two_dimensions(convert, model, tp2):
    layout, config, first, second = model
    flat = convert(weights(config), config=config, layout=layout, tp=first)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The QKV bias")
        options = {"layout": "gpt2-pretraining-2d", "tp": second, "tp2": tp2}
        meshed, fresh = convert(flat, gptmap.reshard, **options), convert(weights(config), config=config, **options)
    assert files(meshed) == files(fresh)
    assert files(convert(meshed, gptmap.reshard, layout=layout, tp=first)) == files(flat)
    assert gptmap.verify(meshed, weights(config), config=config).passed


@given(models())
def test_every_conversion_computes_what_transformers_does(convert, model):
    layout, config, tp, _ = model
    checkpoint = convert(weights(config), config=config, layout=layout, tp=tp, dtype="float32")
    result = gptmap.verify(checkpoint, weights(config), config=config)
    assert result.passed, result.failures
    assert layout == "gptj-model" or result.logit_error < 1e-4


@given(models(["gpt2-model"]))
def test_each_shard_holds_its_own_heads_of_q_k_and_v(convert, model):
    _, config, tp, _ = model
    hidden, tensors = config["n_embd"], weights(config)
    tensors["transformer.h.0.attn.c_attn.bias"] = np.arange(3 * hidden, dtype=np.float32)
    found = variables(convert(tensors, config=config, layout="gpt2-model", tp=tp))["decoder.0.attention.heads.qkv.bias"]
    part = hidden // tp
    markers = [[third * hidden + shard * part + n for third in range(3) for n in range(part)] for shard in range(tp)]
    assert found.tolist() == (markers if tp > 1 else markers[0])


@given(st.integers(1, 1200), st.integers(1, 1200), st.data())
def test_lazy_matrices_agree_with_numpy_across_tiles(height, width, data):
    array = np.random.RandomState(height).standard_normal((height, width)).astype(np.float32)
    top, left = data.draw(st.integers(0, width - 1)), data.draw(st.integers(0, 2 * height - 1))
    lazy = concat([from_array("x", array).T] * 2, axis=1)[top:, left:]
    expected = np.hstack([array.T] * 2)[top:, left:].astype(np.float16)
    bands = [band.copy() for band in lazy.bands("float16", np.empty(2**16, np.uint8))]
    assert np.vstack(bands).tobytes() == expected.tobytes()


def test_casts_have_numpys_bits_for_every_half_and_every_tie():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.sort(halves[np.isfinite(halves)])
    singles = halves.astype(np.float32)
    ties = (singles[1:] + singles[:-1]) / 2
    values = np.concatenate([singles, ties, np.nextafter(ties, np.float32(1e9)), np.nextafter(ties, np.float32(-1e9))])
    assert kernels.cast(halves, "float32").tobytes() == singles.tobytes()
    for tail in (values, values[:-3], values[1::2], values[::-1]):
        assert kernels.cast(tail, "float16").tobytes() == tail.astype(np.float16).tobytes()
