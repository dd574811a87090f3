"""Holding a state's variables against a config."""

from dataclasses import replace

import pytest

from gptmap import GptmapError, HostSession, MismatchError
from gptmap.architectures import parse_config
from gptmap.formats.stored import ArraySpec
from gptmap.ipu.recognition import fit_to_model, recognise, resolve_graph, without_fwd

from families import BLOOM, GPT2, GPTJ
from support import session_arrays

BIAS = "transformer.decoder.0.attention.bias"


def specs_of(config, **options):
    arrays = without_fwd(session_arrays(HostSession(config, **{"tp": 2, **options})))
    return {name: ArraySpec(name, array.shape, array.dtype.name) for name, array in arrays.items()}


def fitted(specs, config, **changes):
    return fit_to_model(replace(recognise(specs, "It"), **changes), specs, parse_config(config, "config"), "It")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"n_layer": 1}, "It has 2 layers; the model has 1"),
        ({"n_layer": 3}, "It has 2 layers; the model has 3"),
        ({"n_embd": 128}, "It has 64 hidden units; the model has 128"),
        ({"vocab_size": 161}, "room for 160 tokens; the model has 161"),
        ({"n_positions": 65}, "room for 64 positions; the model has 65"),
        ({"n_head": 1}, "1 attention heads cannot be split 2 ways"),
        (GPTJ, "is a GPT-2, and the model is a GPT-J"),
    ],
)
def test_another_model_is_refused_for_its_cause(change, words):
    with pytest.raises(GptmapError, match=words):
        fitted(specs_of(GPT2), {**GPT2, **change})


@pytest.mark.parametrize(("tokens", "session_vocab"), [(160, 160), (129, 129), (128, 160)])
def test_only_more_rows_than_padding_explains_make_a_larger_session(tokens, session_vocab):
    assert fitted(specs_of(GPT2), {**GPT2, "vocab_size": tokens}).sizes["vocab"] == session_vocab


def test_a_size_that_the_shapes_do_not_show_is_the_models():
    specs = specs_of(GPT2)
    sizes = recognise(specs, "It").sizes
    assert fitted(specs, GPT2, sizes={**sizes, "inner": 0}).sizes["inner"] == 256
    with pytest.raises(GptmapError, match="It has 1 feed-forward units"):
        fitted(specs, GPT2, sizes={**sizes, "inner": 1})


def test_a_size_that_only_the_session_has_is_kept():
    assert fitted(specs_of(BLOOM, sequence_length=3), BLOOM).sizes["sequence_length"] == 3


def test_every_variable_is_accounted_for():
    specs = specs_of(GPT2)
    del specs["transformer.decoder.1.attention.bias"]
    specs.update({BIAS: replace(specs[BIAS], dtype="float32"), "stray": ArraySpec("stray", (1,), "float16")})
    with pytest.raises(MismatchError) as caught:
        fitted(specs, GPT2)
    assert caught.value.missing == ("transformer.decoder.1.attention.bias",)
    assert caught.value.unknown == ("stray",)
    assert [fault.split()[0] for fault in caught.value.malformed] == [BIAS]


def test_a_stray_optimizer_variable_matters_only_if_the_optimizer_is_wanted():
    specs = {**specs_of(GPT2, optimizer=True), "optim.stray": ArraySpec("optim.stray", (), "float32")}
    assert fitted(specs, GPT2, moments=None).moments is None
    with pytest.raises(MismatchError, match=r"optim\.stray"):
        fitted(specs, GPT2)


@pytest.mark.parametrize(
    ("shown", "given", "recorded", "expected"),
    [
        ("stock", "stock", "corrected", "stock"),
        ("stock", None, "corrected", "stock"),
        (None, "corrected", "stock", "corrected"),
        (None, None, "stock", "stock"),
        (None, None, None, "stock"),
    ],
)
def test_the_shapes_decide_the_graph_then_the_user_then_the_record(shown, given, recorded, expected):
    found = replace(recognise(specs_of(GPT2, tp2=2, graph="stock"), "It"), graph=shown)
    assert resolve_graph(found, given, "graph", "It", recorded).graph == expected


@pytest.mark.parametrize(("shown", "given"), [("stock", "corrected"), ("corrected", "stock")])
def test_a_graph_that_the_shapes_contradict_is_refused(shown, given):
    found = recognise(specs_of(GPT2, tp=4, tp2=2, graph=shown), "It")
    with pytest.raises(GptmapError, match=f"variables of the {shown} graph"):
        resolve_graph(found, given, "graph", "It", None)
