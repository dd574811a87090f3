"""GPT-2's stock 2D graph: folding the QKV bias for it, and reading what it has trained."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession

from support import (
    GPT2,
    PATCHED,
    RUNS,
    application,
    assert_refused,
    assert_same,
    blank_model,
    exported,
    files,
    live_model,
    logits,
    manifest,
    parameters,
    put_variable,
    session_arrays,
    succeeds,
    variables,
    weights,
    write_model,
)

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The QKV bias")]
BIAS = "decoder.0.attention.heads.qkv_bias"
HF_BIAS = "transformer.h.0.attn.c_attn.bias"
HF_WEIGHT = "transformer.h.0.attn.c_attn.weight"
STOCK = {"tp": 2, "tp2": 2, "graph": "stock", "dtype": "float32"}


def folded(convert, tensors, **options):
    """The folded model's export, which must compute the source's logits."""
    source = write_model(Path("source"), GPT2, tensors)
    checkpoint = convert(source, **{**STOCK, **options})
    export = convert(checkpoint, gptmap.to_hf)
    assert np.abs(logits(export) - logits(convert(convert(source, tp=1, dtype="float32"), gptmap.to_hf))).max() < 1e-4
    assert gptmap.verify(checkpoint, source).passed
    return checkpoint, exported(export)


@pytest.mark.parametrize(("tp", "tp2", "shape"), [(2, 2, (2, 96)), (4, 2, (2, 48)), (2, 4, (4, 96)), (4, 1, (48,))])
def test_a_fold_gives_every_entry_one_power_of_two_for_queries_alone(convert, tp, tp2, shape):
    with pytest.warns(GptmapWarning, match="2 layers is folded.*not undone"):
        checkpoint, _ = folded(convert, weights(GPT2), tp=tp, tp2=tp2, layout="gpt2-pretraining-2d")
    entries = variables(checkpoint)[BIAS]
    assert entries.shape == shape
    assert (entries.reshape(-1, 3, 64 // tp) == np.float32([[0.125], [0], [0]])).all()
    assert manifest(checkpoint)["options"]["graph"] == "stock"
    assert manifest(checkpoint)["format_version"] == 2


def test_the_folded_weights_do_not_depend_on_the_degrees_and_are_not_folded_again(convert, gpt2):
    first, second = (convert(convert(gpt2, **{**STOCK, "tp": tp}), gptmap.to_hf) for tp in (2, 4))
    assert files(first) == files(second)
    assert "folded" not in succeeds("to-ipu", first, "again", "--tp", 4, "--tp2", 2, "--graph", "stock").err
    assert files(Path("again")) == files(convert(convert(gpt2, **STOCK), gptmap.reshard, tp=4, dtype="float16"))


@pytest.mark.every_stack
def test_each_head_is_reflected_and_scaled_as_specified(convert):
    tensors = weights(GPT2)
    _, found = folded(convert, tensors)
    for head in range(4):
        q = tensors[HF_BIAS][head * 16 : head * 16 + 16].astype(float)
        columns = slice(head * 16, head * 16 + 16)
        sign = 1 if q.sum() >= 0 else -1
        u = q / np.linalg.norm(q) + sign / 4
        turn = np.eye(16) - 2 * np.outer(u, u) / (u @ u)
        scale = -sign * 0.125 * 4 / np.linalg.norm(q)
        for third, factor in ((0, scale), (1, 1 / scale)):
            before, after = (t[HF_WEIGHT].reshape(64, 3, 64)[:, third, columns] for t in (tensors, found))
            assert np.allclose(after, before @ turn * factor, atol=1e-7)
    assert np.array_equal(found["transformer.h.0.ln_1.bias"], tensors["transformer.h.0.ln_1.bias"])


@pytest.mark.parametrize(("ratio", "is_lifted"), [(63, False), (65, True)])
def test_a_short_query_bias_is_lifted(convert, ratio, is_lifted):
    tensors = weights(GPT2)
    tensors[HF_BIAS][:64] = np.repeat([1, 1, 1, 1 / ratio], 16) / 8
    _, found = folded(convert, tensors)
    shift = found["transformer.h.0.ln_1.bias"] - tensors["transformer.h.0.ln_1.bias"]
    assert np.allclose(shift, tensors["transformer.h.0.ln_1.weight"] / 4 * is_lifted, atol=1e-7)


def test_a_dead_head_is_left_out(convert):
    tensors = weights(GPT2)
    tensors[HF_BIAS][16:32] = 0
    tensors[HF_WEIGHT][:, 16:32] = 0
    _, found = folded(convert, tensors)
    assert not found[HF_WEIGHT][:, 80:96].any()
    assert np.array_equal(found["transformer.h.0.ln_1.bias"], tensors["transformer.h.0.ln_1.bias"])


def test_zero_query_biases_need_no_turn(convert):
    tensors = weights(GPT2)
    tensors[HF_BIAS][:64] = 0
    _, found = folded(convert, tensors)
    assert not found[HF_BIAS].any()
    assert np.array_equal(found[HF_WEIGHT], tensors[HF_WEIGHT])


def test_a_bias_that_cannot_be_lifted_is_refused():
    tensors = weights(GPT2)
    tensors[HF_BIAS][32:48] = 0
    tensors[HF_WEIGHT][:, 32:48] *= 1e-4
    source = write_model(Path("source"), GPT2, tensors)
    options = ("--tp", 2, "--tp2", 2, "--graph", "stock")
    assert_refused("to-ipu", source, *options, saying=["layer 0", "head 2", "--graph corrected"])


def test_adams_state_does_not_survive_a_fold(gpt2, convert):
    arguments = ("--tp", 2, "--graph", "stock", "--config", RUNS)
    trained = RUNS / "corrected-2x2-dp2"
    assert_refused("reshard", trained, *arguments, saying=["second moments", "--optimizer fresh", "--drop-optimizer"])
    succeeds("reshard", trained, "bare", *arguments, "--drop-optimizer")
    fresh = variables(
        convert(
            convert(gpt2, tp=2, tp2=2, optimizer="fresh", graph="corrected", **PATCHED), gptmap.reshard, graph="stock"
        )
    )
    assert not fresh[f"optim.{BIAS}.second_order"].any()


def test_moments_stay_where_no_layer_is_folded(convert):
    tensors = {name: x * 0 if name.endswith("c_attn.bias") else x for name, x in weights(GPT2).items()}
    checkpoint = convert(tensors, config=GPT2, tp=4, tp2=2, optimizer="fresh", graph="corrected", **PATCHED)
    name = f"optim.{BIAS}.second_order"
    moment = np.arange(192, dtype=np.float32).reshape(4, 48)
    put_variable(checkpoint, name, moment)
    found = variables(convert(checkpoint, gptmap.reshard, graph="stock"))[name]
    assert np.array_equal(found, np.tile(moment.mean(axis=0), (2, 1)))


@pytest.mark.parametrize("tp", [2, 4])
def test_sessions_are_folded_by_their_shapes_or_else_by_the_option(convert, gpt2, tp):
    options = {**STOCK, "tp": tp}
    told = {"graph": "stock"} if tp == 2 else {}
    expected = variables(convert(gpt2, **options))
    session = HostSession(GPT2, **options)
    gptmap.load_into(session, gpt2, **told)
    assert_same(session_arrays(session), expected)
    config = application(GPT2, dtype="float32", tensor_parallel_1=tp, tensor_parallel_2=2)
    mapping = gptmap.gpt2.hf_mapping_lm_tp2d(config, session, live_model(GPT2), **told)
    assert_same({variable.name: array for variable, array in mapping.items()}, expected)
    filled = gptmap.gpt2.load_lm_to_hf(session, blank_model(GPT2), **told)
    assert_same(parameters(filled), exported(convert(convert(gpt2, **options), gptmap.to_hf)))


def with_entries_apart(convert, third):
    checkpoint = convert(weights(GPT2), config=GPT2, **STOCK)
    entries = variables(checkpoint)[BIAS]
    entries.reshape(2, 3, 32)[1, third] += np.linspace(0, 0.5, 32, dtype=np.float32)
    put_variable(checkpoint, BIAS, entries)
    return checkpoint, entries


@pytest.mark.parametrize("third", [1, 2], ids=["keys", "values"])
def test_key_and_value_entries_that_differ_are_still_a_gpt2(convert, third):
    checkpoint, entries = with_entries_apart(convert, third)
    export = convert(checkpoint, gptmap.to_hf)
    assert np.allclose(exported(export)[HF_BIAS].reshape(3, 2, 32), entries.mean(axis=0).reshape(3, 1, 32))
    result = gptmap.verify(checkpoint, export)
    assert result.passed
    assert result.logit_error < 1e-4


def test_query_entries_that_differ_give_the_nearest_model_with_a_warning(convert):
    checkpoint, entries = with_entries_apart(convert, 0)
    with pytest.warns(GptmapWarning, match=r"approximate.*qkv_bias.*is 0\.5, in layer 0"):
        state = gptmap.to_state_dict(checkpoint)
    assert np.allclose(state[HF_BIAS][:64], np.tile(entries.mean(axis=0)[:32], 2))


def test_from_stock_to_stock_the_entries_are_copied(convert):
    checkpoint, entries = with_entries_apart(convert, 0)
    moved = convert(checkpoint, gptmap.reshard, tp=2, memmap=True)
    assert (moved / "decoder.0.fwd.attention.heads.qkv_bias.npy").read_bytes() == entries.tobytes()
    session = HostSession(GPT2, **STOCK)
    gptmap.load_into(session, moved, graph="stock")
    assert_same(session_arrays(session), variables(checkpoint))


def test_the_shapes_decide_the_graph_then_the_user_then_the_record(convert, gpt2):
    uneven = convert(gpt2, **{**STOCK, "tp": 4})
    assert_refused(
        "to-hf", uneven, "--graph", "corrected", saying=["variables of the stock graph", "--graph corrected"]
    )
    assert_refused("reshard", uneven, "--from-graph", "corrected", saying="--from-graph corrected")
    record = manifest(uneven)
    del record["options"]["graph"]
    (uneven / "gptmap.json").write_text(json.dumps(record))
    assert_refused("to-hf", uneven, saying=["gptmap.json", "damaged"])

    even, entries = with_entries_apart(convert, 1)
    as_corrected = gptmap.to_state_dict(even, graph="corrected")[HF_BIAS].numpy()
    assert np.array_equal(as_corrected.reshape(3, 2, 32).swapaxes(0, 1).reshape(2, 96), entries)
    assert gptmap.inspect(even).graph == "stock"
    (even / "gptmap.json").unlink()
    assert_refused("to-hf", even, "--config", gpt2, saying="--graph stock")
    agreeing = convert(gpt2, **STOCK)
    (agreeing / "gptmap.json").unlink()
    assert not succeeds("to-hf", agreeing, "either", "--config", gpt2).err


def test_a_mapped_folder_may_have_been_trained_by_another_graph_than_its_record_says(convert, gpt2):
    corrected, stock = (convert(gpt2, tp=4, tp2=2, memmap=True, graph=graph) for graph in ("corrected", "stock"))
    (corrected / "gptmap.json").replace(stock / "gptmap.json")
    assert gptmap.inspect(stock).graph == "stock"


def test_a_session_of_the_other_graph_is_refused(gpt2):
    with pytest.raises(GptmapError, match=r'corrected graph, which contradicts graph="stock"'):
        gptmap.load_into(HostSession(GPT2, tp=4, tp2=2, graph="corrected"), gpt2, graph="stock")
