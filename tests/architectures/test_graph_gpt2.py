"""GPT-2's two readings: the stock 2D graph, and a score bias."""

import numpy as np
import pytest

import gptmap

from spoiling import Converted, setting, stepping
from support import CLASSIFIER, GPT2, RUNS, put_variable, weights

pytestmark = pytest.mark.any_stack
expects_export_warnings = pytest.mark.filterwarnings(
    "ignore:The QKV bias of",
    "ignore:The result is approximate",
    "ignore:The checkpoint records no hyperparameters",
    "ignore:Hugging Face's classifier has no score bias",
)
ATTENTION = "decoder.1.attention."
QKV = f"{ATTENTION}heads.qkv.weight"
ENTRIES = f"{ATTENTION}heads.qkv_bias"
WEIGHT = "transformer.h.1.attn.c_attn.weight"
BIAS = "transformer.h.1.attn.c_attn.bias"


def stock(tensors=None, tp=2, **options):
    return Converted(GPT2, tensors, tp=tp, tp2=2, graph="stock", **options)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_only_a_folded_value_may_differ_in_its_last_bit(dtype):
    converted = stock(dtype=dtype)
    assert "folded" in " ".join(converted.verify().notes)
    query = (0, 0, 0)
    value = (0, 0, 95)
    assert converted.verify(stepping(QKV, query, 1))
    assert QKV in converted.faults(stepping(QKV, query, 2))
    assert QKV in converted.faults(stepping(QKV, value, 1))


def short_query_bias(tensors):
    tensors[BIAS][:16] = 0


def dead_head(tensors):
    tensors[BIAS][:16] = tensors[WEIGHT][:, :16] = 0


def no_query_bias(tensors):
    tensors[BIAS][:64] = 0


@pytest.mark.parametrize("edit", [short_query_bias, dead_head, no_query_bias])
def test_each_step_of_the_fold(edit):
    tensors = weights(GPT2)
    edit(tensors)
    assert stock(tensors, tp=4, dtype="float32").verify().failures == ()


@pytest.mark.every_stack
def test_a_source_that_cannot_be_folded_fails():
    converted = stock()
    converted.tensors[BIAS][:16] = 0
    converted.tensors[WEIGHT][:, :16] = 1e-6
    assert "cannot be folded" in converted.faults(None)


def test_a_fold_that_changes_the_model_fails(monkeypatch):
    converted = stock()
    monkeypatch.setattr("gptmap.architectures.gpt2.graph._transform_heads", lambda *_: 1.0)
    assert "computes something else" in converted.faults(None)


def test_each_graph_fails_the_others_checkpoint():
    assert not stock().verify(graph="corrected")
    assert not Converted(GPT2, tp=2, tp2=2, graph="corrected").verify(graph="stock")


@pytest.mark.parametrize(("apart", "passes"), [(2**-9, True), (2**-4, False)])
def test_each_replica_adds_its_own_entry(apart, passes):
    """The entries keep their mean, so only the layer's error can show it."""

    def spoil(arrays):
        arrays[ENTRIES][:, :32] += np.float16([[apart], [-apart]])

    result = stock().verify(spoil)
    assert result.passed == passes
    assert result.layer_errors[1] > 100 * result.layer_errors[0]
    assert "mean costs" in (result.notes[-1] if passes else result.failures[0])


def test_one_changed_entry_fails():
    assert ENTRIES in stock().faults(setting(ENTRIES, (1, 40), 0.001))


@expects_export_warnings
@pytest.mark.parametrize("name", ["corrected-2x2-dp2", "stock-2x2-dp2", "stock-4x2-dp2"])
def test_a_trained_run_passes_against_its_export(name, convert):
    export = convert(RUNS / name, gptmap.to_hf, config=RUNS / "config.json", optimizer=True, lr=1)
    result = gptmap.verify(RUNS / name, export, optimizer=export)
    assert result.failures == ()
    assert f"This checks the {name.partition('-')[0]} 2D graph." in result.notes


@expects_export_warnings
def test_a_score_bias_must_be_the_one_that_is_folded_in(convert):
    checkpoint = convert(weights(CLASSIFIER), config=CLASSIFIER, tp=2)
    name = "head.head.score.bias"
    put_variable(checkpoint, name, np.float16([0.5, -0.25, 1]))
    export = convert(checkpoint, gptmap.to_hf)
    assert gptmap.verify(checkpoint, export).failures == ()
    put_variable(checkpoint, name, np.float16([0.505, -0.25, 1]))
    assert "ln_f.bias" in gptmap.verify(checkpoint, export).failures[0]
