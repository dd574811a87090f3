"""Damage that the sample text hardly feels."""

import zlib

import numpy as np
import pytest

from gptmap import GptmapError

from families import BLOOM, GPTNEOX, LLAMA, T5
from spoiling import Converted, setting, stepping
from support import CLASSIFIER, GPT2, GPTJ, LAYOUTS, WTE, weights

pytestmark = pytest.mark.any_stack
LAYER = "transformer.decoder.1."
QKV = f"{LAYER}attention.heads.qkv.weight"
WORDS = "transformer.embeddings.word.weight"
TWO_D = {"tp": 2, "tp2": 2, "graph": "corrected"}
STATES = {
    **{layout: (config, {"layout": layout}) for layout, config in LAYOUTS.items()},
    "gpt2-classification": (CLASSIFIER, {}),
    "gpt2-pretraining-2d": (GPT2, TWO_D),
    "stock": (GPT2, {"tp": 4, "tp2": 2, "graph": "stock"}),
    "bloom-model": (BLOOM, {"layout": "bloom-model", "sequence_length": 12}),
    "bloom-lm": (BLOOM, {"tp": 2, "tp2": 4, "sequence_length": 12}),
    "attention degree": (LLAMA, {"attention_tp": 2}),
    "float32 at degree 1": (GPTNEOX, {"tp": 1, "dtype": "float32"}),
}
DAMAGES_PER_STATE = 8


def is_the_sources(converted, options):
    """Where a variable holds a source's element or a constant, and not what may be any finite number."""
    if options.get("graph") == "stock":  # a fold would mix the markers, and moves nothing in or out of the padding
        options = {**options, "graph": "corrected"}
    markers = {name: np.ones_like(tensor) for name, tensor in converted.tensors.items()}
    marked = Converted(converted.config, markers, pad_rows="zero", **options).arrays
    always = ("offset", "alibi", "causal_mask", "qkv_bias")
    return {name: name.endswith(always) or marked[name] == 1 for name in marked}


def damaging(name, index, is_bound, may_round, random):
    def spoil(arrays):
        flat = arrays[name].reshape(-1)
        bits = flat.view(f"u{flat.itemsize}")
        if not is_bound:
            flat[index] = random.choice([np.nan, np.inf, -np.inf])
        elif may_round:
            flat[index] += max(1e-3, abs(flat[index]) / 16)
        else:
            bits[index] ^= bits.dtype.type(1 << random.choice([0, random.randint(8 * flat.itemsize)]))

    return spoil


@pytest.mark.parametrize("state", STATES)
def test_no_random_damage_passes(state):
    (config, options) = STATES[state]
    random = np.random.RandomState(zlib.crc32(state.encode()))
    converted = Converted(config, **options)
    assert converted.verify()
    bound = is_the_sources(converted, options)
    for name in random.choice(sorted(converted.arrays), DAMAGES_PER_STATE, replace=False):
        array = converted.arrays[name]
        index = random.randint(array.size)
        is_bound = np.broadcast_to(bound[name], array.shape).flat[index]
        may_round = state == "stock" and array.dtype.kind == "f"
        assert not converted.verify(damaging(name, index, is_bound, may_round, random)), (name, index)


def closest_pair(values):
    order = np.argsort(values, kind="stable")
    gaps = np.diff(values[order].astype(float))
    first = np.where(gaps > 0, gaps, np.inf).argmin()
    return order[first : first + 2]


def swap_two_close_weights(arrays):
    flat = arrays[QKV].reshape(-1)
    pair = closest_pair(flat)
    flat[pair] = flat[pair[::-1]]


def negate_two_small_weights(arrays):
    flat = arrays[QKV].reshape(-1)
    flat[[np.where(flat > 0, flat, 9).argmin(), np.where(flat < 0, flat, -9).argmax()]] *= -1


def reverse_a_key_bias(arrays):
    keys = arrays[f"{LAYER}attention.heads.qkv.bias"][2, 16:32]
    keys[:] = keys[::-1].copy()


def reverse_a_quiet_neurons_row(arrays):
    row = arrays[f"{LAYER}feed_forward.output.weight"][0, 0]
    row[:] = row[::-1].copy()


@pytest.mark.parametrize(
    "spoil", [swap_two_close_weights, negate_two_small_weights, reverse_a_key_bias, reverse_a_quiet_neurons_row]
)
def test_what_keeps_the_output_and_the_values(spoil):
    tensors = weights(GPT2)
    tensors["transformer.h.1.mlp.c_fc.bias"][0] = -30
    result = Converted(GPT2, tensors).verify(spoil)
    assert not result.passed
    assert result.first_divergent_layer == 1
    assert max(result.layer_errors) < result.tolerance


def test_the_sign_of_a_zero():
    tensors = weights(GPT2)
    tensors["transformer.ln_f.bias"][5] = 0
    fault = Converted(GPT2, tensors).faults(setting("head.lm_head.ln_f.bias", 5, -0.0))
    assert "ln_f.bias, first in element 5: it holds -0 for 0" in fault


@pytest.mark.parametrize(
    ("config", "name", "index", "where"),
    [
        (GPT2, QKV, (1, 3, 17), "h.1.attn.c_attn.weight, first in row 3, column 81"),
        (GPTJ, QKV, (1, 3, 17), "h.1.attn.k_proj.weight, first in row 17, column 3"),
        (GPTNEOX, QKV, (1, 3, 17), "layers.1.attention.query_key_value.weight, first in row 65, column 3"),
        (BLOOM, "transformer.embedding.weight_2", (1, 3, 17), "word_embeddings.weight, first in row 35, column 49"),
    ],
)
def test_the_fault_names_the_sources_element(config, name, index, where):
    result = Converted(config).verify(stepping(name, index))
    assert [where in failure for failure in result.failures] == [True]


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("config", "options", "name", "index"),
    [
        (GPT2, {}, WORDS, (3, 47, 63)),
        (GPT2, {}, "transformer.embeddings.positional.weight", (2, 8, 0)),
        (GPT2, {"layout": "gpt2-classification"}, WORDS, (2, 35, 0)),
        (GPT2, {"layout": "gpt2-classification"}, "head.head.score.weight", (0, 0)),
        (GPT2, {"layout": "gpt2-classification"}, "head.head.score.bias", 2),
        ({**GPTJ, "vocab_size": 130}, {}, "lm_head.head.weight", (3, 5, 31)),
        ({**GPTJ, "vocab_size": 130}, {"quantize_group": 16}, "lm_head.head.weight_decompression_bias", (3, 32, 0)),
        (LLAMA, {}, "lm_head.head.weight", (3, 5, 32)),
        (T5, {}, "transformer.encoder.1.cross_attention.heads.kv.weight", (0, 0, 0)),
    ],
)
def test_what_the_source_lacks_need_only_be_finite(config, options, name, index):
    converted = Converted(config, **options)
    assert converted.verify(setting(name, index, 0.01))
    assert name.partition("_decompression")[0] in converted.faults(setting(name, index, np.nan))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_blooms_constants_are_exact(dtype):
    config = {**BLOOM, "n_head": 12, "hidden_size": 48}
    converted = Converted(config, tp=2, sequence_length=20, dtype=dtype)
    result = converted.verify()
    assert result.passed
    assert result.tokens == 20
    assert "alibi differs" in converted.faults(stepping(f"{LAYER}attention.alibi", (1, 5, 0, 19)))
    assert "mask differs" in converted.faults(setting(f"{LAYER}attention.causal_mask", (3, 2), -0.0))
    assert "are [0, 65], not [0, 64]" in converted.faults(stepping("transformer.embedding.offset", 1))


def test_a_state_without_offsets():
    def drop_offsets(arrays):
        for table in ("word", "positional"):
            del arrays[f"transformer.embeddings.{table}.offset"]

    converted = Converted(GPT2, layout="gpt2-generation")
    assert converted.verify(drop_offsets).logit_error == converted.verify().logit_error < 0.01


@pytest.mark.parametrize("dim", [-1, 0])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_four_bit_weights_keep_within_their_step(dim, dtype):
    converted = Converted(GPTJ, quantize_group=16, quantize_dim=dim, dtype=dtype)

    def shifting(name, steps):
        def spoil(arrays):
            arrays[f"{name}_decompression_bias"][1, 2] += steps * arrays[f"{name}_decompression_scale"][1, 2]

        return spoil

    for name in (QKV, "lm_head.head.weight"):
        assert converted.verify(shifting(name, 0.04))
        assert "quantisation step" in converted.faults(shifting(name, 0.15))


def test_a_weight_beyond_float16_fails_although_its_cast_is_equal():
    converted = Converted(GPT2)
    converted.tensors[WTE][130, 0] = 1e5
    assert "NaN or infinity" in converted.faults(setting(WORDS, (2, 34, 0), np.inf))


def test_a_source_that_is_not_finite_proves_nothing():
    converted = Converted(GPT2)
    converted.tensors[WTE][3, 0] = np.nan
    with pytest.raises(GptmapError, match=r"wte\.weight in the source holds NaN"):
        converted.verify(setting(WORDS, (0, 3, 0), np.nan))


@pytest.mark.parametrize(("config", "embedding"), [(GPT2, WTE), (BLOOM, "transformer.word_embeddings.weight")])
def test_a_tied_graph_is_not_a_source_with_a_head_of_its_own(config, embedding):
    converted = Converted(config)
    converted.tensors["lm_head.weight"] = converted.tensors[embedding].copy()
    assert converted.verify()
    converted.tensors["lm_head.weight"][7, 1] += 0.01
    assert "lm_head.weight, first in row 7" in converted.faults(None)


@pytest.mark.parametrize(
    ("config", "options"),
    [(GPT2, TWO_D), (GPTJ, {"quantize_group": 12, "tp": 1}), (GPTNEOX, {"tp": 2}), (BLOOM, {"tp2": 2})],
)
def test_variables_of_many_bands(config, options, monkeypatch):
    if "quantize_group" in options:
        config = {**config, "n_embd": 48}
    converted = Converted(config, **options)
    whole = converted.verify()
    monkeypatch.setattr("gptmap.graphs.variables.BAND_ELEMENTS", 700)
    banded = converted.verify()
    assert banded
    assert banded.logit_error == pytest.approx(whole.logit_error, abs=1e-5)
    name = next(name for name in converted.arrays if "1.feed_forward.output.weight" in name)
    last = (-1,) * converted.arrays[name].ndim
    assert name in converted.faults(setting(name, last, converted.arrays[name][last] // 2 + 3))


def test_many_faults_are_counted_and_not_listed():
    def spoil(arrays):
        for name in (name for name in arrays if "decoder" in name):
            arrays[name] *= -1

    failures = Converted(GPT2).verify(spoil).failures
    assert len(failures) == 21
    assert failures[-1] == "There are 4 more faults."
