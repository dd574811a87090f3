"""The variables that follow from a session's form, and the words for that form."""

import pytest

from gptmap.architectures import parse_config
from gptmap.ipu.sharding import CORRECTED, STOCK, Quantization, Sharding
from gptmap.model.dims import Mesh

from families import BLOOM, GPT2, GPTJ, LLAMA

TWO_D = "gpt2-pretraining-2d"
ADAM = ("float32", "float32")


def sharding(config, layout, mesh, **options):
    config = parse_config(config, "config")
    model_type = config.model_type
    sizes = {**model_type.table.session_sizes, **config.sizes}
    return Sharding(model_type, model_type.layout_named(layout), mesh, "float16", sizes, **options)


@pytest.mark.parametrize(
    ("tp", "tp2", "graph", "uneven"),
    [
        (2, 2, CORRECTED, {"attention.heads.qkv_bias", "feed_forward.intermediate_bias"}),
        (2, 2, STOCK, {"feed_forward.intermediate_bias"}),
        (1, 2, CORRECTED, set()),
        (2, 1, CORRECTED, set()),
    ],
)
def test_only_vectors_cut_along_tp_in_a_true_mesh_have_moments_for_every_replica(tp, tp2, graph, uneven):
    found = sharding({**GPT2, "n_layer": 1}, TWO_D, Mesh.of(tp, tp2), graph=graph, moments=ADAM, dp=3)
    copies = {weight.variable: found.moment_copies(weight) for weight in found.table}
    assert {name: count for name, count in copies.items() if count != 1} == {f"decoder.0.{x}": 3 for x in uneven}
    assert found.shows_dp is bool(uneven)


def test_without_a_data_parallel_degree_there_is_one_copy():
    found = sharding(GPT2, TWO_D, Mesh.of(2, 2), moments=ADAM)
    assert {found.moment_copies(weight) for weight in found.table} == {1}


@pytest.mark.parametrize(("graph", "shape"), [(STOCK, (2, 48)), (CORRECTED, (4, 48))])
def test_the_stock_graphs_bias_has_an_entry_for_each_of_tp2(graph, shape):
    found = sharding(GPT2, TWO_D, Mesh.of(4, 2), graph=graph).variables()
    assert found["decoder.0.attention.heads.qkv_bias"].shape == shape
    assert found["decoder.0.feed_forward.intermediate_bias"].shape == (4, 64)


def test_pieces_and_constants_are_variables():
    found = sharding(BLOOM, "bloom-model", Mesh.of(2, 2)).variables()
    assert found["embedding.weight_2"].shape == (4, 64, 16)
    assert found["decoder.1.attention.alibi"].shape == (2, 2, 1, 2048)


def test_each_size_is_padded_apart():
    found = sharding(GPT2, "gpt2-model", Mesh.of(2))
    assert [found.padded_size(size) for size in ("vocab", "positions")] == [160, 64]
    assert sharding({**GPT2, "n_positions": 200}, "gpt2-model", Mesh.of(2)).padded_size("positions") == 224
    assert sharding(LLAMA, "llama-lm", Mesh.of(2)).padded_size("vocab") == 132  # the head's, not the embedding's 160


@pytest.mark.parametrize(
    ("config", "layout", "mesh", "options", "words"),
    [
        (LLAMA, "llama-lm", Mesh.of(4, 1, 2), {}, "4 (attention 2), float16"),
        (GPTJ, "gptj-lm", Mesh.of(2), {"quantization": Quantization(16, 0)}, "2, float16, 4-bit in groups of 16"),
        (GPTJ, "gptj-lm", Mesh.of(2), {"moments": ADAM, "dp": 2}, "2, float16, with optimizer state"),
        (GPT2, TWO_D, Mesh.of(4, 2), {"graph": STOCK, "dp": 2}, "4 x 2, float16, for the stock graph"),
        (GPT2, TWO_D, Mesh.of(4, 2), {"moments": ADAM}, "4 x 2, float16, with optimizer state"),
        (
            GPT2,
            TWO_D,
            Mesh.of(4, 2),
            {"moments": ADAM, "dp": 2},
            "4 x 2, float16, with optimizer state, for 2 data-parallel replicas",
        ),
    ],
)
def test_the_summary(config, layout, mesh, options, words):
    assert sharding(config, layout, mesh, **options).summary() == f"{layout} at degree {words}"
