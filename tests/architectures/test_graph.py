"""Each family's graph against transformers' whole model, stock and adapted."""

import copy

import numpy as np
import pytest
import torch
import transformers

from gptmap import GptmapError
from gptmap.version import release_of

from families import BLOOM, FAMILIES, GPTNEOX, LLAMA, T5
from spoiling import Converted
from support import GPT2, GPTJ, cli, live_model, weights, write_model

pytestmark = pytest.mark.any_stack
LINEAR = {"rope_scaling": {"type": "linear", "factor": 4.0}}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ADAPTED = [
    (GPT2, {"activation_function": "relu", "layer_norm_epsilon": 1e-2}),
    (GPT2, {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    (GPTJ, {"activation_function": "silu", "layer_norm_epsilon": 1e-2}),
    (LLAMA, {"rope_theta": 100.0, "hidden_act": "gelu"}),
    (LLAMA, LINEAR),
    (LLAMA, {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 32}}),
    (LLAMA, {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}),
    (GPTNEOX, {"use_parallel_residual": False, "hidden_act": "relu", "layer_norm_eps": 1e-2}),
    (GPTNEOX, LINEAR),
    (T5, {"feed_forward_proj": "gated-silu"}),
    (BLOOM, {"apply_residual_connection_post_layernorm": True, "layer_norm_epsilon": 1e-2}),
]
STOCK = [
    *((config, {}) for config in FAMILIES.values()),
    (LLAMA, {"tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
    (GPTNEOX, {"rotary_pct": 0.5, "rotary_emb_base": 100}),
    (T5, {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20, "decoder_start_token_id": 5}),
    (BLOOM, {"n_head": 12, "hidden_size": 48}),
]


def whole_models_loss(config, result):
    ids = torch.from_numpy(np.random.RandomState(0).randint(config["vocab_size"], size=(1, result.tokens)))
    if config["model_type"] == "t5":
        ids[0, -1] = 1  # the end token
    labels = ids.masked_fill(ids == 0, -100) if config["model_type"] == "gpt2" else ids
    with torch.no_grad():
        return live_model({"pad_token_id": 0, **copy.deepcopy(config)})(ids, labels=labels).loss.item()


@pytest.mark.parametrize(("base", "changes"), STOCK + ADAPTED)
def test_the_loss_is_the_whole_models(base, changes):
    config = {**base, **changes}
    is_adapted = (base, changes) in ADAPTED
    if (
        is_adapted
        and any(key.startswith("rope_") for key in changes)
        and release_of(transformers.__version__) < (4, 45)
    ):
        pytest.skip("this transformers cannot be relied on for other rotary tables")
    tokens = 150 if base is T5 else 40  # beyond T5's last bucket
    result = Converted(config, adapted=is_adapted, tp=2, dtype="float32").verify(tokens=tokens)
    assert result.failures == ()
    assert max(result.layer_errors) < 2e-5
    assert result.source_loss == pytest.approx(whole_models_loss(config, result), abs=1e-5)
    assert result.checkpoint_loss == pytest.approx(result.source_loss, abs=1e-5)
    assert ["adapted graph" in note for note in result.notes] == [True] * is_adapted


def test_an_adapted_graph_needs_the_option():
    with pytest.raises(GptmapError, match="allow_config_mismatch=True"):
        Converted({**GPT2, "activation_function": "relu"}, adapted=True).verify(allow_config_mismatch=False)


def test_no_rotary_dim_turns_whole_heads():
    whole, unset = (Converted({**GPTJ, "rotary_dim": size}, adapted=True).verify() for size in (16, None))
    assert unset.passed
    assert unset.checkpoint_loss == whole.checkpoint_loss


@pytest.mark.parametrize(
    ("config", "key"), [(GPT2, "activation_function"), (GPTNEOX, "hidden_act"), (T5, "dense_act_fn")]
)
def test_the_exact_gelu_is_the_tanh_form_on_both_sides(config, key):
    exact = Converted({**config, key: "gelu"}).verify()
    tanh = Converted(config).verify()
    assert exact.passed
    assert exact.source_loss == tanh.source_loss
    assert exact.checkpoint_loss == tanh.checkpoint_loss
    assert key in exact.notes[0]


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({**GPT2, "activation_function": "unheard_of"}, "unheard_of"),
        ({**GPT2, "activation_function": "prelu"}, "prelu|which the source lacks"),
        ({**GPTNEOX, "rope_scaling": {"type": "unheard_of", "factor": 2.0}}, "cannot compute|needs transformers"),
        ({**T5, "decoder_start_token_id": 132}, "no token of the model"),
    ],
)
def test_a_model_that_transformers_cannot_run_is_refused(config, words):
    with pytest.raises(GptmapError, match=words):
        Converted(config, adapted=True).verify()


@pytest.mark.filterwarnings("ignore:The stock graph would compute", "ignore:The model uses the exact GELU")
@pytest.mark.parametrize(
    ("config", "too_old", "needed"),
    [
        ({**LLAMA, "num_key_value_heads": 8}, "4.27.4", "4.28"),
        (LLAMA, "4.30.2", "4.31"),
        ({**LLAMA, "rope_theta": 1e5}, "4.31.0", "4.33"),
        ({**LLAMA, **LINEAR}, "4.44.2", "4.45"),
        ({**GPTNEOX, **LINEAR}, "4.25.1", "4.45"),
        (BLOOM, "4.18.0", "4.25"),
    ],
)
def test_an_old_transformers_is_refused_with_the_version_that_is_needed(
    config, too_old, needed, convert, monkeypatch, tmp_path
):
    source = write_model(tmp_path / "source", config, weights(config))
    arguments = ("verify", convert(source, tp=2, allow_config_mismatch=True), source, "--allow-config-mismatch")
    is_installed = release_of(transformers.__version__) >= release_of(needed)
    monkeypatch.setattr("transformers.__version__", too_old)
    refusal = cli(*arguments)
    assert refusal.status == 2
    assert f"transformers {needed} or later, and {too_old}" in refusal.err
    if is_installed:
        monkeypatch.setattr("transformers.__version__", f"{needed}.0")
        assert cli(*arguments).status == 0
