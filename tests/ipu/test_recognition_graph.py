"""Without any option, GPT-2's two-dimensional weights are right for the graph that gets them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gptmap
import gptmap.gpt2
from gptmap import GptmapError, HostSession

from families import GPT2, weights
from support import application, assert_refused, assert_same, exported, session_arrays, succeeds, variables

pytestmark = pytest.mark.filterwarnings("ignore:The QKV bias")
MESH = {"tp": 2, "tp2": 2, "dtype": "float32"}
BIAS = "decoder.0.attention.heads.qkv_bias"


def test_every_destination_is_for_the_stock_graph(gpt2, convert):
    stock = variables(convert(gpt2, graph="stock", **MESH))
    assert_same(variables(convert(gpt2, **MESH)), stock)
    assert_same(variables(convert(convert(gpt2, tp=4, dtype="float32"), gptmap.reshard, **MESH)), stock)
    assert gptmap.inspect(convert(GPT2, gptmap.init, **MESH)).graph == "stock"
    assert gptmap.inspect(HostSession(GPT2, **MESH)).graph == "stock"
    showing_nothing = HostSession.from_arrays({name: np.zeros_like(array) for name, array in stock.items()})
    gptmap.load_into(showing_nothing, gpt2)
    assert_same(session_arrays(showing_nothing), stock)


@pytest.mark.parametrize("graph", ["stock", "corrected"])
def test_a_live_session_shows_its_graph(gpt2, convert, graph):
    checkpoint = convert(gpt2, graph=graph, **MESH)
    session = HostSession(GPT2, graph=graph, dp=2, **MESH)
    gptmap.load_into(session, gpt2)
    assert_same(session_arrays(session), variables(checkpoint))
    config = application(GPT2, dtype="float32", tensor_parallel_1=2, tensor_parallel_2=2)
    mapping = gptmap.gpt2.hf_mapping_lm_tp2d(config, session, gpt2)
    assert_same({variable.name: array for variable, array in mapping.items()}, variables(checkpoint))
    assert_same(exported(convert(session, gptmap.to_hf, config=GPT2)), exported(convert(checkpoint, gptmap.to_hf)))
    with pytest.raises(GptmapError, match=f"{graph} graph, which contradicts"):
        gptmap.load_into(session, gpt2, graph="stock" if graph == "corrected" else "corrected")


@pytest.mark.parametrize(("assignment", "graph"), [([0, 1, 0, 1], "stock"), ([0, 0, 1, 1], "corrected"), ([0], None)])
def test_the_groupings_are_those_of_graphcores_graphs(assignment, graph):
    session = HostSession(GPT2, **MESH)
    named = {**session.state.to_dict(), BIAS: SimpleNamespace(replica_grouping=SimpleNamespace(assignment=assignment))}
    live = SimpleNamespace(get_named_tensors_data=session.get_named_tensors_data)
    live.state = SimpleNamespace(to_dict=lambda: named)
    assert gptmap.inspect(live).graph == graph


def test_reshard_keeps_the_corrected_graph(gpt2, convert):
    corrected = convert(gpt2, graph="corrected", **MESH)
    assert gptmap.inspect(convert(corrected, gptmap.reshard, tp=4, tp2=4)).graph == "corrected"


def test_a_save_that_does_not_show_its_graph_is_refused_if_that_matters(gpt2, convert):
    save = convert(gpt2, graph="corrected", **MESH)
    (save / "gptmap.json").unlink()
    assert_refused("to-hf", save, "--config", gpt2, saying=["--graph stock", "--graph corrected"])
    assert_refused("to-hf", save, "--config", gpt2, "--salvage", saying="--graph stock")
    assert_refused("reshard", save, "--config", gpt2, saying="--from-graph stock")
    for read in (gptmap.verify, gptmap.diff, gptmap.to_state_dict):
        with pytest.raises(GptmapError, match='graph="stock"'):
            read(save, gpt2)
    with pytest.raises(GptmapError, match='from_graph="stock"'):
        gptmap.load_into(HostSession(GPT2, tp=2), save, config=gpt2)
    assert gptmap.inspect(save, values=True).graph is None
    succeeds("to-hf", save, "told", "--config", gpt2, "--graph", "corrected")
    assert_same(exported(Path("told")), weights(GPT2))
