"""Adapters that PEFT itself saved, against its own merge."""

from pathlib import Path

import numpy as np
import pytest

from families import CLASSIFIER, FAMILIES, GPT2, seeded
from sources import EMBEDDINGS, each_family, logical
from support import blank_model, live_model, parameters, write_model

peft = pytest.importorskip("peft")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")

NORMS = {"gpt2": "ln_f", "gptj": "ln_f", "llama": "norm", "gptneox": "final_layer_norm", "bloom": "ln_f"}
NORMS["t5"] = "final_layer_norm"
PATTERNS = {"rank_pattern": {r"1\..*": 2}, "alpha_pattern": {r"0\..*": 5}, "use_rslora": True}


def trained(model, **settings):
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **settings}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad:
                parameter += torch.from_numpy(seeded(name, tuple(parameter.shape)))
    return adapted


def assert_merges_alike(adapted, config, layout=None, **saving):
    base = write_model(Path("base"), config)
    adapted.save_pretrained("lora", **saving)
    merged = adapted.merge_and_unload()
    expected = logical(parameters(merged), {**config, "vocab_size": merged.config.vocab_size}, layout)
    found = logical(base, layout=layout, adapter="lora")
    unmerged = logical(base, layout=layout)
    assert sorted(found) == sorted(expected)
    assert any(not np.array_equal(found[key], unmerged[key]) for key in unmerged)
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-6, err_msg=key)


@each_family
@pytest.mark.parametrize("settings", [PATTERNS, {"use_dora": True}], ids=["patterns", "dora"])
def test_all_linear_layers(family, settings):
    assert_merges_alike(trained(live_model(FAMILIES[family]), **settings), FAMILIES[family])


@each_family
def test_trained_biases_and_saved_modules_in_a_torch_file(family):
    adapted = trained(live_model(FAMILIES[family]), bias="all", modules_to_save=[NORMS[family]])
    assert_merges_alike(adapted, FAMILIES[family], safe_serialization=False)


@pytest.mark.parametrize("family", ["gpt2", "gptneox", "bloom"])
def test_the_pairs_bias(family):
    assert_merges_alike(trained(live_model(FAMILIES[family]), lora_bias=True), FAMILIES[family])


@each_family
@pytest.mark.parametrize("use_dora", [False, True])
def test_the_embedding_and_an_untied_head(family, use_dora):
    model = live_model(FAMILIES[family])
    is_tied = family in ("gpt2", "bloom")
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    adapted = trained(model, target_modules=[EMBEDDINGS[family], *([] if is_tied else [head])], use_dora=use_dora)
    assert_merges_alike(adapted, FAMILIES[family], f"{family}-model" if is_tied else None)


@pytest.mark.parametrize("family", ["gpt2", "gptj", "llama", "gptneox", "bloom"])
def test_a_resized_vocabulary(family):
    model = live_model(FAMILIES[family])
    model.resize_token_embeddings(144, mean_resizing=False)
    assert_merges_alike(trained(model), FAMILIES[family], save_embedding_layers=True)


def test_a_classifier(gpt2):
    model = blank_model(GPT2, "GPT2ForSequenceClassification")
    model.transformer = live_model(GPT2).transformer
    adapted = trained(model, task_type="SEQ_CLS", target_modules=["c_attn"])
    adapted.save_pretrained("lora")
    found = logical(gpt2, adapter="lora")
    expected = logical(parameters(adapted.merge_and_unload()), {**GPT2, "architectures": CLASSIFIER["architectures"]})
    assert "score.weight" in found
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-6, err_msg=key)
