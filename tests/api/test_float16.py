"""No float16 variables for a model that overflows, and the rewrites that make one fit."""

from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError, HostSession

from families import GPTNEOX, LLAMA, T5, weights
from support import assert_refused, assert_same, logits, session_arrays, succeeds, write_model


def overflowing(config):
    tensors = weights(config)
    if config is T5:
        tensors["encoder.block.1.layer.1.DenseReluDense.wo.weight"] *= 1e5
        tensors["decoder.block.0.layer.2.DenseReluDense.wi_1.weight"] *= 2e4
    elif config is GPTNEOX:
        biases = tensors["gpt_neox.layers.1.attention.query_key_value.bias"].reshape(4, 3, 16)
        biases[:, 0, 4:], biases[:, 1, 4:] = 8, 1000  # in features that are not rotated
    else:
        tensors["model.layers.1.mlp.down_proj.weight"] *= 1e5
    return write_model(Path("model"), config, tensors)


@pytest.mark.parametrize("config", [T5, GPTNEOX, LLAMA], ids=lambda config: config["model_type"])
def test_every_way_to_float16_is_refused(config, convert):
    source, words = overflowing(config), ["first in layer 1", "--dtype float32", "--allow-overflow"]
    assert_refused("to-ipu", source, "--tp", 2, saying=words + ["gptmap rescale"] * (config is not LLAMA))
    wide = convert(source, tp=2, dtype="float32")
    assert_refused("reshard", wide, "--dtype", "float16", saying=words)
    session = HostSession(config, tp=2)
    before = session_arrays(session)
    for model in (source, wide):
        with pytest.raises(GptmapError, match="allow_overflow=True"):
            gptmap.load_into(session, model)
    assert_same(session_arrays(session), before)
    succeeds("reshard", convert(source, tp=2, allow_overflow=True), "moved", "--tp", 4)


def test_the_input_of_an_encoder_ends_with_its_end_token(convert):
    tensors = weights(T5)
    tensors["shared.weight"][1] = 6.5e4
    tensors["encoder.block.0.layer.1.DenseReluDense.wo.weight"] *= 2e3
    source = write_model(Path("model"), T5, tensors)
    assert_refused("to-ipu", source, "--tp", 2, saying="overflows")
    succeeds("to-ipu", write_model(Path("other"), {**T5, "eos_token_id": 0}, tensors), "fits", "--tp", 2)


@pytest.mark.parametrize("config", [T5, GPTNEOX], ids=lambda config: config["model_type"])
def test_a_rescaled_model_computes_the_same_and_fits(config, convert):
    source = overflowing(config)
    assert "in place of" in succeeds("rescale", source, "fit", "--format", "bin").out
    plain = convert(convert(source, tp=1, dtype="float32"), gptmap.to_hf, format="bin")
    assert np.abs(logits(Path("fit")) - logits(plain)).max() < 1e-2
    result = gptmap.verify(convert("fit", tp=2), "fit")
    assert result.failures == ()
    assert max(peak.value for peak in result.float16_peaks) < 65504 / 2


def test_a_plan_says_that_overflow_is_still_to_be_checked():
    assert "only a conversion checks" in str(gptmap.plan(T5))
    assert not gptmap.plan(T5, dtype="float32").may_overflow
    assert not gptmap.plan("gpt2_micro").may_overflow


def test_what_rescale_refuses():
    assert_refused("rescale", write_model(Path("small"), T5), saying="needs no rescaling")
    assert_refused("rescale", overflowing(LLAMA), saying=["cannot be rescaled", "--dtype float32"])
    tensors = weights(GPTNEOX)
    tensors["gpt_neox.layers.0.mlp.dense_4h_to_h.weight"] *= 1e5
    assert_refused("rescale", write_model(Path("stream"), GPTNEOX, tensors), saying="cannot help")


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore::gptmap.GptmapWarning")
@pytest.mark.parametrize(
    ("name", "text"), [("google/flan-t5-small", "Haus"), ("EleutherAI/pythia-70m", "house")], ids=["t5", "pythia"]
)
def test_real_models_are_refused_and_convert_once_rescaled(name, text, convert):
    assert_refused("to-ipu", name, "--tp", 2, saying="gptmap rescale")
    checkpoint = convert(convert(name, gptmap.rescale), tp=2)
    result = gptmap.run(checkpoint, prompt="Translate to German: The house is wonderful.")
    assert (result.overflow, text in result.text) == (None, True)
