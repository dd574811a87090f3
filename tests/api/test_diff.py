"""`diff`: its verdict, its figures and its map."""

import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import gptmap

from families import BLOOM, CLASSIFIER, FAMILIES, GPT2, GPTJ, LLAMA, T5, weights
from support import PATCHED, WTE, cli, live_model, put_variable, succeeds, variables, write_model

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The stock")]
FC = "transformer.h.1.mlp.c_fc.weight"


def scaled(folder, config, factors):
    tensors = weights(config)
    return write_model(
        Path(folder), config, {name: x * np.float32(factors.get(name, 1)) for name, x in tensors.items()}
    )


def changed(difference):
    return {tensor.name: tensor.relative for tensor in difference.tensors if not tensor.equal}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_pair_of_kinds(family, convert):
    config = FAMILIES[family]
    live = live_model(config)
    files = write_model(Path("model"), config)
    session = gptmap.HostSession(config, tp=2)
    gptmap.load_into(session, files)
    unrecorded = convert(files, tp=1, dtype="float32")
    (unrecorded / "gptmap.json").unlink()
    kinds = [files, live, session, convert(files, tp=4), unrecorded]
    for a, b in itertools.combinations(kinds, 2):
        neither_has_a_config = a is session and b is unrecorded
        assert gptmap.diff(a, b, config=config if neither_has_a_config else None).equal

    name = [name for name, x in weights(config).items() if ".1." in name and x.ndim == 2][1]
    other = convert(scaled("other", config, {name: 1.25}), tp=2)
    for kind in kinds:
        difference = gptmap.diff(kind, other)
        assert changed(difference) == {name: pytest.approx(0.25, rel=1e-3)}
        assert sorted(tensor.name for tensor in difference.tensors) == sorted(weights(config))
        assert not difference


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (GPT2, {"layout": "gpt2-model"}),
        (GPT2, {"layout": "gpt2-pretraining", "optimizer": "fresh", **PATCHED}),
        (GPT2, {"tp2": 2, "graph": "corrected"}),
        (GPT2, {"tp2": 2, "graph": "corrected", "memmap": True}),
        (LLAMA, {"tp": 8, "attention_tp": 2}),
        ({**LLAMA, "tie_word_embeddings": True}, {}),
        (BLOOM, {"tp2": 2, "sequence_length": 8, "memmap": True}),
        (CLASSIFIER, {}),
    ],
)
def test_layouts_and_degrees_do_not_count(config, options, convert):
    source = write_model(Path("model"), config)
    checkpoint = convert(source, **{"tp": 2, **options})
    assert "EQUAL" in succeeds("diff", source, checkpoint).out
    succeeds("diff", checkpoint, convert(source, tp=4))


def test_the_degrees_of_headerless_files_are_not_held_against_the_other_side(gpt2, convert):
    sides = convert(gpt2, tp=2, tp2=2, graph="corrected", memmap=True), convert(gpt2, tp=4)
    for side in sides:
        (side / "gptmap.json").unlink()
    succeeds("diff", *sides, "--config", gpt2, "--from-tp", 2, "--from-tp2", 2, "--graph", "corrected")


def test_four_bit_weights_are_decoded(gptj, convert):
    checkpoint = convert(gptj, tp=2, quantize_group=16)
    assert all(0.01 < relative < 0.1 for relative in changed(gptmap.diff(gptj, checkpoint)).values())
    assert [cli("diff", gptj, checkpoint, "--tolerance", limit).status for limit in (0.01, 0.1)] == [1, 0]
    succeeds("diff", checkpoint, convert(checkpoint, gptmap.to_hf))


def test_the_narrower_dtype_decides(gpt2, convert):
    exact = convert(gpt2, tp=2, dtype="float32")
    half, brain = (convert(exact, gptmap.to_hf, dtype=dtype) for dtype in ("float16", "bfloat16"))
    brain_of_half = convert(convert(gpt2, tp=2), gptmap.to_hf, dtype="bfloat16")
    for a, b, dtype in [(exact, half, "float16"), (brain, gpt2, "bfloat16"), (half, brain_of_half, "bfloat16")]:
        assert dtype in succeeds("diff", a, b).out
    tensors = weights(GPT2)
    tensors[FC][0, 0] = np.nextafter(tensors[FC][0, 0], np.float32(9))
    nudged = write_model(Path("nudged"), GPT2, tensors)
    assert list(changed(gptmap.diff(exact, nudged))) == [FC]
    assert gptmap.diff(half, nudged).equal


def test_the_tolerance_is_relative_to_a_and_for_each_tensor(gpt2):
    other = scaled("other", GPT2, {FC: 2, WTE: 1.5})
    assert [cli("diff", gpt2, other, "--tolerance", limit).status for limit in (0.999, 1)] == [1, 0]
    assert [cli("diff", other, gpt2, "--tolerance", limit).status for limit in (0.499, 0.5)] == [1, 0]
    report = json.loads(cli("diff", gpt2, other, "--json").out)
    assert report["equal"] is False
    assert {entry["name"]: entry["relative"] for entry in report["tensors"]}[FC] == 1


def test_tensors_that_one_side_has(gptj, gpt2, convert):
    body = convert(gptj, tp=2, layout="gptj-model")
    result = cli("diff", gptj, body, "--tolerance", 9)
    assert result.status == 1
    assert "Only in A:\n  lm_head.weight\n  lm_head.bias" in result.out
    assert gptmap.diff(body, gptj).only_in_b == ("lm_head.weight", "lm_head.bias")
    result = cli("diff", gpt2, convert(gpt2, tp=2, layout="gpt2-classification"))
    assert "Only in B:\n  score.weight\n  score.bias\n" in result.out
    assert "131 x 64 in A, 134 x 64 in B" in result.out


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_within_no_tolerance(gpt2, convert, value):
    checkpoint = convert(gpt2, tp=2)
    name = "transformer.decoder.1.feed_forward.intermediate.weight"
    array = variables(checkpoint)[name]
    array[1, 2, 3] = value
    put_variable(checkpoint, name, array)
    for sides in ((gpt2, checkpoint), (checkpoint, gpt2)):
        assert math.isnan(changed(gptmap.diff(*sides))[FC])
        result = cli("diff", *sides, "--tolerance", 1e30)
        assert result.status == 1
        assert "!!! not finite" in result.out
    assert "NaN" not in cli("diff", gpt2, checkpoint, "--json").out
    assert {tensor.relative for tensor in gptmap.diff(checkpoint, checkpoint).tensors} == {0}


def test_tensors_that_began_at_zero_do_not_crowd_out_the_largest_changes():
    biases = {name: 0 for name in weights(GPT2) if name.endswith("bias")}
    text = cli("diff", scaled("start", GPT2, biases), scaled("end", GPT2, {FC: 1.5})).out
    assert f"5.0e-01  {FC}" in text
    assert "zero in A" in text
    assert "not finite" not in text


@pytest.mark.parametrize(
    "config",
    [*FAMILIES.values(), {**GPTJ, "n_layer": 12}, {**LLAMA, "num_hidden_layers": 32}, {**T5, "num_layers": 6}],
)
def test_the_map_fits_100_columns(config):
    factors = {name: 1 + 1e-4 * number for number, name in enumerate(weights(config))}
    lines = cli("diff", scaled("a", config, {}), scaled("b", config, factors)).out.splitlines()
    assert max(map(len, lines)) <= 100
    layers = {match[0] for match in (re.match(r"\D+\d+", name) for name in weights(config)) if match}
    assert sum(bool(re.match(r" +\d+ [░▒▓█]", line)) for line in lines) == len(layers)


def test_a_change_stands_in_its_layers_row_under_its_weights_name(gpt2):
    lines = cli("diff", gpt2, scaled("b", GPT2, {FC: 2, "transformer.h.0.ln_2.bias": 1.001})).out.splitlines()

    def cell(layer, weight):
        column = next(line for line in lines if line.endswith(f" {weight}")).index("┌")
        return next(line for line in lines if line.split()[:1] == [str(layer)])[column]

    assert cell(1, "mlp.c_fc.weight") == "█"
    assert cell(0, "mlp.c_fc.weight") == "·"
    assert cell(0, "ln_2.bias") == "░"


def test_refusals(gpt2, gptj, convert):
    unrecorded = convert(gpt2, tp=2)
    (unrecorded / "gptmap.json").unlink()
    for arguments, saying in [
        ((gpt2, gptj), "GPT-J"),
        ((gptj, unrecorded), "GPT-2"),
        ((gpt2, "./absent"), "absent"),
        ((gpt2, gpt2, "--tolerance", -1), "negative"),
        ((gpt2, gpt2, "--tolerance", "nan"), "--tolerance"),
        ((gpt2, gpt2, "--jobs", 0), "--jobs"),
        ((gpt2, gpt2, "--preset", "x"), "--preset"),
        ((unrecorded, unrecorded), "--config"),
    ]:
        result = cli("diff", *arguments)
        assert result.status == 2, arguments
        assert saying in result.err
