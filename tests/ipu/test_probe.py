"""No float16 variables for a model that overflows, and the rewrites that make one fit."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest

import gptmap
import gptmap.gpt2
from gptmap import GptmapError, HostSession
from gptmap.formats.stored import FileArray

from families import FAMILIES, GPT2, GPTJ, GPTNEOX, LLAMA, T5, weights
from spoiling import skip_unless_computable
from support import assert_refused, assert_same, cli, logits, session_arrays, succeeds, write_model

pytestmark = pytest.mark.any_stack


def overflowing(config):
    tensors = weights(config)
    if config is T5:
        tensors["encoder.block.1.layer.1.DenseReluDense.wo.weight"] *= 1e5
        tensors["decoder.block.0.layer.2.DenseReluDense.wi_1.weight"] *= 2e4
    elif config is GPTNEOX:
        biases = tensors["gpt_neox.layers.1.attention.query_key_value.bias"].reshape(4, 3, 16)
        # These are features that are not rotated.
        biases[:, 0, 4:] = 8
        biases[:, 1, 4:] = 1000
    else:
        for name in tensors:
            if re.search(r"\.1\.mlp\..*weight", name):
                tensors[name] *= 400
    return write_model(Path("model"), config, tensors)


@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
def test_every_way_to_float16_is_refused(config, convert):
    source = overflowing(config)
    words = ["first in layer 1", "--dtype float32", "--allow-overflow"]
    assert_refused("to-ipu", source, "--tp", 2, saying=words + ["gptmap rescale"] * (config in (T5, GPTNEOX)))
    wide = convert(source, tp=2, dtype="float32")
    assert_refused("reshard", wide, "--dtype", "float16", saying=words)
    session = HostSession(config, tp=2)
    before = session_arrays(session)
    for model in (source, wide):
        with pytest.raises(GptmapError, match="allow_overflow=True"):
            gptmap.load_into(session, model)
    with pytest.raises(GptmapError, match="allow_overflow=True"):
        gptmap.gpt2.hf_mapping_lm_tp({"model": {"precision": "float16"}}, session, source)
    with pytest.raises(GptmapError, match="overflows"):
        gptmap.to_ipu(source, "made/for/out", tp=2)
    assert not Path("made").exists()
    assert_same(session_arrays(session), before)
    succeeds("reshard", convert(source, tp=2, allow_overflow=True), "moved", "--tp", 4)


def test_the_input_of_an_encoder_ends_with_its_end_token(convert):
    rare = T5["vocab_size"] - 1  # the probe does not draw it
    tensors = weights(T5)
    tensors["shared.weight"][rare] = 6.5e4
    source = write_model(Path("model"), {**T5, "eos_token_id": rare}, tensors)
    assert_refused("to-ipu", source, "--tp", 2, saying="loat16")
    succeeds("to-ipu", write_model(Path("other"), T5, tensors), "fits", "--tp", 2)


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
    assert "A conversion will check that" in str(gptmap.plan(T5))
    assert not gptmap.plan(T5, dtype="float32").may_overflow
    assert gptmap.plan("gpt2_micro").may_overflow


@pytest.mark.every_stack
def test_what_rescale_refuses():
    assert_refused("rescale", write_model(Path("small"), T5), saying="needs no rescaling")
    assert_refused("rescale", overflowing(LLAMA), saying=["cannot help", "--dtype float32"])
    tensors = weights(GPTNEOX)
    tensors["gpt_neox.layers.0.mlp.dense_4h_to_h.weight"] *= 1e5
    assert_refused("rescale", write_model(Path("stream"), GPTNEOX, tensors), saying="cannot help")
    diverged = {name: array * (1e20 if ".wi_" in name else 1) for name, array in weights(T5).items()}
    assert_refused("rescale", write_model(Path("diverged"), T5, diverged), saying="diverged")
    diverged["shared.weight"][77, 0] = np.nan
    assert_refused("rescale", write_model(Path("nan"), T5, diverged), saying="holds NaN")


def with_residual(size):
    """A GPT-2 whose residual stream holds about this value from its first layer on."""
    tensors = weights(GPT2)
    tensors["transformer.h.0.mlp.c_proj.bias"][0] = size
    return write_model(Path(f"model-{size}"), GPT2, tensors)


def test_the_probe_keeps_a_margin():
    succeeds("to-ipu", with_residual(43_000), "out", "--tp", 2)
    assert_refused("to-ipu", with_residual(44_500), "--tp", 2, saying="1.5 times")


def test_the_probe_meets_the_frequent_tokens_of_a_large_vocabulary():
    config = {**GPT2, "vocab_size": 50_000, "n_embd": 8}
    tensors = weights(config)
    tensors["transformer.wte.weight"][:10, 0] = 60_000
    assert_refused("to-ipu", write_model(Path("model"), config, tensors), "--tp", 2, saying="in the residual")


def with_shifted_logits(config, shift):
    tensors = weights(config)
    norm, head = (("transformer.ln_f", "lm_head"), ("gpt_neox.final_layer_norm", "embed_out"))[config is GPTNEOX]
    tensors[f"{norm}.weight"][0] = 0
    tensors[f"{norm}.bias"][0] = 1
    tensors[f"{head}.weight"][:, 0] += shift
    return write_model(Path(f"model{shift}"), config, tensors)


@pytest.mark.parametrize("config", [GPTJ, GPTNEOX], ids=["gptj", "gptneox"])
def test_large_winning_logits_are_refused_and_rescale_centres_them(config, convert):
    convert(with_shifted_logits(config, 500), tp=2)
    source = with_shifted_logits(config, -530)
    assert_refused("to-ipu", source, "--tp", 2, saying=["winning", "gptmap rescale"])
    assert "winning" in gptmap.verify(convert(source, tp=2, allow_overflow=True), source).failures[0]
    rescaled = convert(source, gptmap.rescale, format="bin")
    assert gptmap.verify(convert(rescaled, tp=2), rescaled).passed
    before = logits(convert(convert(source, tp=1, dtype="float32"), gptmap.to_hf, format="bin"))
    assert np.ptp(logits(rescaled) - before, axis=1).max() < 1e-3
    assert np.abs(logits(rescaled)).max() < 10


def test_the_probe_keeps_to_jobs_and_each_layer_is_written_while_it_is_probed(gptj, convert, monkeypatch):
    reads = []
    scan = FileArray.scan

    def watched(array, *arguments):
        reads.append((threading.current_thread(), array.name))
        scan(array, *arguments)

    monkeypatch.setattr(FileArray, "scan", watched)
    convert(gptj, tp=2, jobs=1)
    assert len({thread for thread, _ in reads} - {threading.current_thread()}) == 1
    layers = [name.split(".")[2] for _, name in reads if name.startswith("transformer.h.")]
    assert layers == sorted(layers)


@pytest.mark.parametrize(("scale", "is_refused"), [(1, False), (0.03, True)])
def test_a_presets_epsilon_is_refused_where_it_moves_the_logits(convert, scale, is_refused):
    skip_unless_computable(LLAMA)
    tensors = weights(LLAMA)
    tensors["model.embed_tokens.weight"] *= scale
    source = write_model(Path("model"), {**LLAMA, "rms_norm_eps": 1e-5}, tensors)
    Path("app.yml").write_text(gptmap.plan(LLAMA, tp=2, dtype="float32", yaml=True, name="mine").yaml)
    checkpoint = convert(source, tp=2, dtype="float32")
    for words in (["to-ipu", source], ["reshard", checkpoint], ["to-hf", checkpoint], ["verify", checkpoint]):
        result = cli(
            *words, source if words[0] == "verify" else words[0], "--app-config", "app.yml", "--preset", "mine"
        )
        assert bool(result.status) == is_refused
        assert "model.eps = 1e-06" in result.err + result.out


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:The model uses the exact GELU", "ignore:The stock graph would compute")
@pytest.mark.parametrize(
    ("name", "text"), [("google/flan-t5-small", "Haus"), ("EleutherAI/pythia-70m", "house")], ids=["t5", "pythia"]
)
def test_real_models_are_refused_and_convert_once_rescaled(name, text, convert):
    assert_refused("to-ipu", name, "--tp", 2, saying="gptmap rescale")
    checkpoint = convert(convert(name, gptmap.rescale), tp=2)
    result = gptmap.run(checkpoint, prompt="Translate to German: The house is wonderful.")
    assert result.overflow is None
    assert text in result.text
