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

from families import CLASSIFIER, GPT2, GPTJ, LLAMA, T5, seeded, weights
from support import (
    assert_refused,
    assert_same,
    cli,
    exported,
    logits,
    manifest,
    parameters,
    succeeds,
    variables,
    write_model,
)

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The stock graph would compute")]
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
MIXED = {"sliding_window": 32, "layer_types": ["full_attention", "sliding_attention"]}
KIN = {
    "mistral": ("MistralForCausalLM", {**LLAMA, "sliding_window": 32}, {"sequence_length": 32}),
    "ministral": ("MinistralForCausalLM", {**LLAMA, **MIXED, "head_dim": 8}, {"sequence_length": 32}),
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


@pytest.mark.every_stack
@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("name", KIN)
def test_it_passes_verify_and_comes_back_bit_for_bit(name, tp, convert):
    (model, source) = saved(name)
    options = KIN[name][2]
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
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.arange(8)[None]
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


def exported_config(source, convert, **options):
    checkpoint = convert(source, tp=2, dtype="float32", allow_config_mismatch=True, **options)
    return json.loads((convert(checkpoint, gptmap.to_hf) / "config.json").read_text())


def mistral(folder, **changes):
    return write_model(Path(folder), {**LLAMA, "model_type": "mistral", **changes}, weights(LLAMA))


def test_a_mistral_with_layer_types_is_a_ministral(convert):
    source = mistral("mixed", **MIXED)
    assert exported_config(source, convert, sequence_length=32)["head_dim"] == 8
    assert gptmap.diff(source, mistral("saved-again", **MIXED, model_type="ministral")).equal
    (setting,) = gptmap.diff(source, mistral("sliding", sliding_window=32)).settings
    assert setting == "layer_types is [1] in A and [0, 1] in B"


def test_gpt_sw3_is_a_gpt2_that_keeps_its_type(convert):
    source = write_model(Path("model"), {**GPT2, "model_type": "gpt-sw3"}, weights(GPT2))
    assert exported_config(source, convert)["model_type"] == "gpt-sw3"
    assert_same(variables(convert(source, tp=2)), variables(convert(weights(GPT2), config=GPT2, tp=2)))
    assert gptmap.verify(convert(source, tp=2), source).passed


def test_a_longrope_export_has_only_the_keys_that_transformers_4_takes(convert):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": 20, **factors}
    _, source = saved("phi3")
    config = {**LLAMA, "model_type": "phi3", "rope_parameters": scaling, "original_max_position_embeddings": 20}
    found = exported_config(source, convert, config=config)
    assert found["rope_scaling"] == {"type": "longrope", **factors}
    assert found["original_max_position_embeddings"] == 20


def test_keys_that_transformers_ignores_are_ignored(convert):
    source = mistral("model", sliding_window=None, attention_bias=True, mlp_bias=True)
    assert gptmap.diff(convert(source, tp=2), mistral("plain", sliding_window=None)).equal
    config = {key: value for key, value in GPTJ.items() if key != "n_positions"}
    assert exported_config(weights(GPTJ), convert, config={**config, "n_ctx": 8})["n_positions"] == 2048


def test_optimum_graphcores_class_names_choose_the_layout(convert):
    config = {**CLASSIFIER, "architectures": ["PoptorchPipelinedGPT2ForSequenceClassification"]}
    assert manifest(convert(weights(CLASSIFIER), config=config, tp=2))["layout"] == "gpt2-classification"


@pytest.mark.every_stack
@pytest.mark.parametrize(("kind", "model_type", "release"), [("yarn", "llama", "4.57"), ("linear", "mistral", "4.48")])
def test_verify_refuses_a_release_that_computes_a_scaling_otherwise(convert, monkeypatch, kind, model_type, release):
    source = mistral("model", model_type=model_type, sliding_window=None, rope_scaling={"type": kind, "factor": 2.0})
    checkpoint = convert(source, tp=2, allow_config_mismatch=True)
    monkeypatch.setattr("transformers.__version__", "4.46.3")
    with pytest.raises(GptmapError, match=f"needs transformers {release}"):
        gptmap.verify(checkpoint, source, allow_config_mismatch=True)
