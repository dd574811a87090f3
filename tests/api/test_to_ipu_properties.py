"""Seeded properties over sizes, degrees and vocabularies that the degree does not divide."""

import math
import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gptmap
from gptmap.tensors import kernels
from gptmap.tensors.matrix import concat, from_array

from families import FAMILIES
from support import LAYOUTS, WTE, assert_same, blank_model, exported, files, put_variable, rounded, variables, weights

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The stock .* graph cannot be built")]
FEW = settings(max_examples=12)  # for each family
DTYPES = st.sampled_from(["float16", "float32"])


def divisors(number):
    return st.sampled_from([n for n in range(number, 0, -1) if number % n == 0])


@st.composite
def models(draw, layouts=tuple(LAYOUTS)):
    """A layout, a config, and the degrees of two meshes that fit."""
    layout = draw(st.sampled_from(layouts))
    heads = draw(st.sampled_from([1, 2, 3, 4, 6]))
    hidden = heads * draw(st.sampled_from([4, 8]))
    layers = draw(st.integers(1, 2))
    family = LAYOUTS[layout]["model_type"]
    kv_heads = draw(divisors(heads))
    gpt = {"n_head": heads, "n_embd": hidden, "n_layer": layers, "n_positions": draw(st.integers(2, 70))}
    newer = {"num_attention_heads": heads, "hidden_size": hidden, "num_hidden_layers": layers}
    own = {
        "gpt2": gpt,
        "gptj": {**gpt, "rotary_dim": 2},
        "llama": {**newer, "num_key_value_heads": kv_heads, "intermediate_size": 24},
        "gpt_neox": {**newer, "intermediate_size": 4 * hidden, "rotary_pct": 0.5},
        "t5": {"num_heads": heads, "d_model": 10, "d_kv": hidden // heads + 1, "d_ff": 24, "num_layers": layers},
        "bloom": {"n_head": heads, "hidden_size": hidden, "n_layer": layers},
    }
    config = {**LAYOUTS[layout], **own[family], "vocab_size": draw(st.integers(4, 150))}

    def mesh():
        tp = draw(divisors(2 * heads if family in ("llama", "gpt_neox") else heads))
        if family in ("llama", "gpt_neox"):
            return {"tp": tp, "attention_tp": draw(divisors(math.gcd(tp, kv_heads if family == "llama" else heads)))}
        return {"tp": tp, "tp2": draw(divisors(2)), "sequence_length": 20} if family == "bloom" else {"tp": tp}

    return layout, config, mesh(), mesh()


def models_of(family):
    return models([layout for layout in LAYOUTS if layout.startswith(family)])


def poison_padding(folder, layout, config, mesh):
    vocab = config["vocab_size"] + 3 * (layout == "gpt2-classification")
    for name, array in variables(folder).items():
        if name.endswith(("word.weight", "positional.weight")):
            array.reshape(-1, array.shape[-1])[vocab if "word" in name else config["n_positions"] :] = np.nan
        elif name.endswith(("weight_1", "weight_2")):
            for replica, part in enumerate(array.reshape(-1, *array.shape[-2:])):
                part[max(0, vocab - replica // mesh["tp2"] * len(part)) :] = np.nan
        elif name.endswith("lm_head.head.bias"):
            array.reshape(-1)[vocab:] = np.nan
        elif name.endswith("lm_head.head.weight"):
            for shard, part in enumerate(array.reshape(-1, *array.shape[-2:])):
                part[:, max(0, vocab - shard * array.shape[-1]) :] = np.nan
        elif name.endswith(("alibi", "causal_mask")) or ("encoder." in name and "cross_attention" in name):
            array[...] = np.nan
        put_variable(folder, name, array)


def body(tensors):
    own = {name: x for name, x in tensors.items() if not name.startswith(("lm_head.", "embed_out."))}
    return {re.sub(r"^(transformer|model|gpt_neox)\.", "", name): x for name, x in own.items()}


@pytest.mark.parametrize("family", FAMILIES)
@FEW
@given(st.data(), DTYPES)
def test_export_returns_the_weights_whatever_the_padding_holds(convert, family, data, dtype):
    layout, config, mesh, _ = data.draw(models_of(family))
    checkpoint = convert(weights(config), config=config, layout=layout, dtype=dtype, **mesh)
    poison_padding(checkpoint, layout, config, mesh)
    found = exported(convert(checkpoint, gptmap.to_hf))
    expected = rounded(weights(config), dtype)
    if layout == "gpt2-classification":
        del found["score.weight"]
        found[WTE] = found[WTE][:-3]
    assert_same(found, body(expected) if layout.endswith("-model") else expected)


@pytest.mark.parametrize("family", FAMILIES)
@FEW
@given(st.data(), DTYPES)
def test_reshard_equals_a_fresh_conversion(convert, family, data, dtype):
    layout, config, first, second = data.draw(models_of(family))
    options = {"config": config, "layout": layout}
    checkpoint = convert(weights(config), dtype="float32", **options, **first)
    poison_padding(checkpoint, layout, config, first)
    fresh = convert(weights(config), dtype=dtype, **options, **second)
    assert files(convert(checkpoint, gptmap.reshard, dtype=dtype, **second)) == files(fresh)


@given(models(["gpt2-pretraining"]), st.sampled_from([1, 2]))
def test_reshard_between_one_and_two_dimensions(convert, model, tp2):
    layout, config, first, second = model
    flat = convert(weights(config), config=config, layout=layout, **first)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The QKV bias")
        options = {"layout": "gpt2-pretraining-2d", **second, "tp2": tp2, "graph": "corrected"}
        meshed = convert(flat, gptmap.reshard, **options)
        fresh = convert(weights(config), config=config, **options)
    assert files(meshed) == files(fresh)
    assert files(convert(meshed, gptmap.reshard, layout=layout, **first)) == files(flat)
    assert gptmap.verify(meshed, weights(config), config=config).passed


@pytest.mark.parametrize("family", FAMILIES)
@FEW
@given(st.data())
def test_every_conversion_computes_what_transformers_does(convert, family, data):
    blank_model(FAMILIES[family])  # which skips where transformers lacks the family
    layout, config, mesh, _ = data.draw(models_of(family))
    checkpoint = convert(weights(config), config=config, layout=layout, dtype="float32", **mesh)
    result = gptmap.verify(checkpoint, weights(config), config=config)
    assert result.passed, result.failures
    assert layout.endswith("-model") or result.logit_error < 1e-4


@given(models(["gpt2-model"]))
def test_each_shard_holds_its_own_heads_of_q_k_and_v(convert, model):
    _, config, mesh, _ = model
    tp = mesh["tp"]
    hidden = config["n_embd"]
    tensors = weights(config)
    tensors["transformer.h.0.attn.c_attn.bias"] = np.arange(3 * hidden, dtype=np.float32)
    found = variables(convert(tensors, config=config, layout="gpt2-model", tp=tp))["decoder.0.attention.heads.qkv.bias"]
    part = hidden // tp
    markers = [[third * hidden + shard * part + n for third in range(3) for n in range(part)] for shard in range(tp)]
    assert found.tolist() == (markers if tp > 1 else markers[0])


@given(st.integers(1, 1200), st.integers(1, 1200), st.data())
def test_lazy_matrices_agree_with_numpy_across_tiles(height, width, data):
    array = np.random.RandomState(height).standard_normal((height, width)).astype(np.float32)
    top = data.draw(st.integers(0, width - 1))
    left = data.draw(st.integers(0, 2 * height - 1))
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
