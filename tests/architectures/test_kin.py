"""Model types that run on another's graph, as transformers builds and saves them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmap
import gptmap.llama
from gptmap import GptmapError, HostSession

from families import GPTJ, LLAMA, T5, seeded, weights
from support import assert_refused, assert_same, cli, exported, logits, manifest, parameters, succeeds, write_model

pytestmark = pytest.mark.filterwarnings("ignore::gptmap.GptmapWarning")
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
KIN = {
    "mistral": ("MistralForCausalLM", {**LLAMA, "sliding_window": 32}, {"sequence_length": 32}),
    "phi3": ("Phi3ForCausalLM", LLAMA, {}),
    "qwen2": ("Qwen2ForCausalLM", LLAMA, {"allow_config_mismatch": True}),
    "codegen": ("CodeGenForCausalLM", {**GPTJ, "n_head": 8}, {}),
    "mt5": ("MT5ForConditionalGeneration", T5, {}),
}


def blank(name, **changes):
    class_name, config, _ = KIN[name]
    if not hasattr(transformers, class_name):
        pytest.skip(f"transformers {transformers.__version__} has no {class_name}")
    model_class = getattr(transformers, class_name)
    fields = {key: value for key, value in {**config, **TOKENS, **changes}.items() if key != "model_type"}
    return model_class(model_class.config_class(**fields)).eval()


def saved(name, **changes):
    model = blank(name, **changes)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.copy_(torch.from_numpy(seeded(key, parameter.shape)))
    model.save_pretrained(name)
    return model, Path(name)


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("name", KIN)
def test_it_passes_verify_and_comes_back_bit_for_bit(name, tp, convert):
    (model, source), options = saved(name), KIN[name][2]
    adapted = {"allow_config_mismatch": name == "qwen2"}
    assert gptmap.verify(convert(source, tp=tp, **options), source, **adapted).failures == ()
    checkpoint = convert(convert(source, tp=1, dtype="float32", **options), gptmap.reshard, tp=tp, **adapted)
    export = convert(checkpoint, gptmap.to_hf)
    assert_same(exported(export), parameters(model))
    assert json.loads((export / "config.json").read_text())["model_type"] == name
    assert np.array_equal(logits(convert(checkpoint, gptmap.to_hf, format="bin")), logits(model))
    assert gptmap.diff(source, checkpoint).equal
    assert gptmap.inspect(checkpoint).architecture == gptmap.plan(source).architecture == name

    session = HostSession(source, tp=tp, dtype="float32", sequence_length=options.get("sequence_length"))
    gptmap.load_into(session, checkpoint, **adapted)
    assert np.array_equal(logits(gptmap.llama.load_lm_to_hf(session, blank(name), **adapted)), logits(model))
    (checkpoint / "gptmap.json").unlink()
    assert_same(exported(convert(checkpoint, gptmap.to_hf, config=source, **adapted)), parameters(model))


def test_codegen_carries_its_optimizer(convert):
    model, _ = saved("codegen")
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(8)[None]
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    assert gptmap.verify(convert(model, tp=8, optimizer=optimizer), model, optimizer=optimizer).failures == ()


def test_a_window_needs_the_sessions_length():
    _, source = saved("mistral")
    assert_refused("to-ipu", source, "--tp", 2, saying=["sliding_window", "--sequence-length"])
    assert_refused("to-ipu", source, "--tp", 2, "--sequence-length", 33, saying="sliding_window is 32")
    assert "--sequence-length" in cli("plan", source, "--tp", 2, "--yaml").err
    succeeds("to-ipu", source, "short", "--tp", 2, "--sequence-length", 32)
    assert manifest(Path("short"))["options"]["sequence_length"] == 32
    assert_refused("reshard", "short", "--sequence-length", 64, saying="sliding_window")
    with pytest.raises(GptmapError, match="sequence_length="):
        gptmap.load_into(HostSession(source, tp=2), source)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"head_dim": 16}, "head_dim"),
        ("qwen2", {}, "gptmap.llama.adapt"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "gptmap.llama.adapt"),
    ],
)
def test_what_the_graph_computes_differently_is_refused(name, changes, words):
    assert_refused("to-ipu", saved(name, **changes)[1], "--tp", 2, "--sequence-length", 8, saying=words)


@pytest.mark.parametrize(("version", "is_scaled"), [("4.25.1", True), ("5.0.0", False)])
def test_a_tied_mt5_is_scaled_only_if_transformers_4_saved_it(version, is_scaled):
    config = {**T5, "model_type": "mt5", "tie_word_embeddings": True, "transformers_version": version}
    tensors = weights(T5)
    tensors["lm_head.weight"] = tensors["shared.weight"]
    result = cli("to-ipu", write_model(Path("model"), config, tensors), "out", "--tp", 2)
    assert result.status == (2 if is_scaled else 0)
    assert ("tie_word_embeddings" in result.err) == is_scaled
    succeeds("to-ipu", "model", "body", "--tp", 2, "--layout", "t5-model")
    assert gptmap.diff("model", "body").settings == ()
