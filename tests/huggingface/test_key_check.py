"""Holding a source's names against its family's table."""

from dataclasses import replace

import numpy as np
import pytest

from gptmap import GptmapError, MismatchError
from gptmap.architectures import parse_config
from gptmap.formats.stored import MemoryArray
from gptmap.huggingface.key_check import check_keys
from gptmap.huggingface.state_dict import HfStateDict, fullest_layout, own_layout

from families import CLASSIFIER, GPT2, GPTJ, LLAMA, weights

HEAD = "lm_head.weight"


def source_of(config, drop=(), add=None, **fields):
    parsed = parse_config(config, "config")
    arrays = {**weights(config), **(add or {})}
    prefix = parsed.model_type.conventions.prefix
    tensors = {name.replace(prefix, "", 1): MemoryArray(name, x) for name, x in arrays.items() if name not in drop}
    return HfStateDict(replace(parsed, classes=3 if "score.weight" in tensors else 0), tensors, **fields)


def check(source, layout):
    check_keys(source, source.config.model_type.layout_named(layout))


def refusal(source, layout):
    with pytest.raises(MismatchError) as caught:
        check(source, layout)
    return caught.value


@pytest.mark.parametrize(
    ("config", "changes", "own", "fullest"),
    [
        (GPT2, {}, "gpt2-model", "gpt2-pretraining"),
        (GPT2, {"head_obstacle": "It has another head."}, "gpt2-model", "gpt2-model"),
        (CLASSIFIER, {}, "gpt2-classification", "gpt2-classification"),
        (CLASSIFIER, {"drop": ["score.weight"]}, "gpt2-model", "gpt2-model"),
        (
            {**CLASSIFIER, "architectures": ["GPT2LMHeadModel"]},
            {"add": {"score.weight": np.ones((3, 64))}},
            "gpt2-classification",
            "gpt2-classification",
        ),
        (LLAMA, {}, "llama-lm", "llama-lm"),
        (LLAMA, {"drop": [HEAD]}, "llama-model", "llama-model"),
        (LLAMA, {"implied": {HEAD}}, "llama-model", "llama-lm"),
    ],
)
def test_the_layout_of_a_source(config, changes, own, fullest):
    source = source_of(config, **changes)
    assert own_layout(source).name == own
    assert fullest_layout(source).name == fullest


def test_an_obstacle_to_the_head_leaves_the_body():
    source = source_of(GPTJ, head_obstacle="It has another head.")
    check(source, "gptj-model")
    with pytest.raises(GptmapError, match=r"another head\.\n.*gptj-model"):
        check(source, "gptj-lm")


def test_a_graph_with_a_tied_head_needs_the_head_only_of_an_untied_model():
    check(source_of({**GPT2, "tie_word_embeddings": True}), "gpt2-generation")
    assert refusal(source_of({**GPT2, "tie_word_embeddings": False}), "gpt2-generation").missing == (HEAD,)
    assert refusal(source_of(GPT2, add={HEAD: np.ones((131, 8))}), "gpt2-generation").malformed


def test_a_score_head_may_be_new_but_is_never_dropped():
    check(source_of(GPT2), "gpt2-classification")
    error = refusal(source_of(CLASSIFIER), "gpt2-model")
    assert error.unknown == ("score.weight",)
    assert "no place for its score head" in str(error)


def test_a_copy_of_a_tensor_is_checked_like_the_tensor():
    copies = {"wte.weight": (MemoryArray("copy", np.ones((131, 8), np.int8)),)}
    shape, dtype = refusal(source_of(GPT2, copies=copies), "gpt2-model").malformed
    assert "copy is (131, 8)" in shape
    assert "copy is int8" in dtype


@pytest.mark.parametrize("layers", [1, 3])
def test_another_number_of_layers_is_named_as_the_cause(layers):
    source = replace(source_of(GPT2), config=parse_config({**GPT2, "n_layer": layers}, "config"))
    assert f"config has {layers} layers and the weights have 2" in str(refusal(source, "gpt2-model"))


@pytest.mark.parametrize("length", [0, 1])
def test_only_an_empty_tensor_is_blamed_on_a_save_that_was_not_gathered(length):
    error = refusal(source_of(GPT2, add={"transformer.ln_f.bias": np.ones(length)}), "gpt2-model")
    assert ("ZeRO-3" in str(error)) == (length == 0)


@pytest.mark.parametrize(
    ("name", "glob"),
    [
        ("v_head.weight", "v_head.*"),
        ("adapter.weight", "adapter.*"),
        ("h.0.x", "h.0.x"),
        ("transformer.x", "transformer.x"),
        ("x", "x"),
    ],
)
def test_the_advice_on_an_unknown_tensor_never_drops_the_models_own(name, glob):
    assert f'ignore="{glob}"' in str(refusal(source_of(GPT2, extras={name: name}), "gpt2-model"))
