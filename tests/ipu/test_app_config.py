"""--app-config and --preset."""

from pathlib import Path

import pytest

import gptmap

from support import assert_refused, variables

pytestmark = pytest.mark.any_stack
PRESETS = """
tiny: &tiny
  model: &model
    layers: 2
    hidden_size: 64
    sequence_length: 8
    attention: {heads: 4, rotary_dim: 8}
    embedding: {vocab_size: 200, max_positional_length: 100}
release:
  small:
    <<: *tiny
    execution: {tensor_parallel: 4, micro_batch_size: 1}
  single:
    model: {<<: *model, precision: float32}
    inference: {mnli_n_classes: 5}
  quantised:
    <<: *tiny
    execution: {tensor_parallel: 2, group_quantise_weights: 16, group_quantise_dim: 0}
  mesh:
    <<: *tiny
    execution: {tensor_parallel_1: 2, tensor_parallel_2: 4}
  stock:
    execution: {tensor_parallel: 4}
"""


@pytest.fixture(autouse=True)
def _file(_in_own_folder):
    Path("app.yml").write_text(PRESETS)


@pytest.mark.filterwarnings("ignore:The QKV bias")
@pytest.mark.parametrize(
    ("model", "preset", "flags", "expected"),
    [
        ("gpt2", "small", {}, {"tp": 4, "dtype": "float16"}),
        ("gpt2", "single", {}, {"tp": 1, "dtype": "float32"}),
        ("gpt2", "single", {"tp": 2, "dtype": "float16"}, {"tp": 2, "dtype": "float16"}),
        ("gpt2", "mesh", {}, {"tp": 2, "tp2": 4, "layout": "gpt2-pretraining-2d"}),
        ("gpt2", "mesh", {"layout": "gpt2-generation"}, {"tp": 2, "tp2": None}),
        ("gptj", "quantised", {}, {"tp": 2, "quantize_group": 16, "quantize_dim": 0}),
        ("gptj", "quantised", {"quantize_group": 0}, {"quantize_group": None}),
    ],
)
def test_the_preset_decides_what_flags_do_not(request, convert, model, preset, flags, expected):
    source = request.getfixturevalue(model)
    checkpoint = convert(source, app_config="app.yml", preset=preset, **flags)
    assert {name: getattr(gptmap.inspect(checkpoint), name) for name in expected} == expected
    assert gptmap.verify(checkpoint, source).passed


def test_the_session_may_be_larger_than_the_model(gpt2, convert):
    checkpoint = convert(gpt2, app_config="app.yml", preset="small")
    found = variables(checkpoint)
    assert found["transformer.embeddings.positional.weight"].shape == (4, 32, 64)
    assert found["transformer.embeddings.word.weight"].shape == (4, 64, 64)
    assert gptmap.to_state_dict(checkpoint)["transformer.wte.weight"].shape == (131, 64)
    classifier = convert(
        checkpoint, gptmap.reshard, app_config="app.yml", preset="single", layout="gpt2-classification"
    )
    assert variables(classifier)["head.head.score.bias"].shape == (5,)


def test_refusals(gpt2):
    assert_refused(
        "to-ipu", gpt2, "--app-config", "app.yml", "--preset", "stock", saying="layers is 12; the model has 2"
    )
    assert_refused("to-ipu", gpt2, "--app-config", "app.yml", "--preset", "big", saying="small, single, quantised")
    assert_refused("to-ipu", gpt2, "--preset", "small", saying="--app-config")
    Path("app.yml").write_text("release: !!python/object/apply:os.mkdir [ran]")
    assert_refused("to-ipu", gpt2, "--app-config", "app.yml", "--preset", "small", saying="YAML")
