"""The files beside the variables."""

import json

import pytest

import gptmap

from families import BLOOM, GPTNEOX, LLAMA, T5
from spoiling import skip_unless_computable
from support import GPT2, GPTJ, put_variable, variables, weights


def record(checkpoint, **changes):
    manifest = json.loads((checkpoint / "gptmap.json").read_text())
    manifest["config"].update(changes)
    (checkpoint / "gptmap.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (GPT2, "activation_function", "relu"),
        (GPT2, "activation_function", "gelu"),
        (GPT2, "layer_norm_epsilon", 1e-6),
        (GPT2, "scale_attn_weights", False),
        (GPT2, "scale_attn_by_inverse_layer_idx", True),
        (GPT2, "n_layer", 3),
        (GPTJ, "n_inner", 128),
        (LLAMA, "rope_theta", 500000),
        (LLAMA, "rope_scaling", {"type": "linear", "factor": 2.0}),
        (GPTNEOX, "use_parallel_residual", False),
        (T5, "layer_norm_epsilon", 1e-5),
        (BLOOM, "apply_residual_connection_post_layernorm", True),
    ],
)
def test_a_record_of_another_model_fails(config, key, value, convert):
    skip_unless_computable(config)
    checkpoint = convert(weights(config), config=config, tp=2)
    record(checkpoint, **{key: value})
    (failure,) = gptmap.verify(checkpoint, weights(config), config=config).failures
    assert f"records {key} = " in failure


def test_other_keys_and_spellings_may_differ(gpt2, convert):
    checkpoint = convert(gpt2, tp=2)
    record(checkpoint, resid_pdrop=0.5, activation_function="gelu_fast", n_inner=256)
    assert gptmap.verify(checkpoint, gpt2)


@pytest.mark.parametrize(("text", "passes"), [('{"steps": 3}', True), ('{"steps": ', False), ("[]", False)])
def test_session_info_is_a_json_object(text, passes, gpt2, convert):
    checkpoint = convert(gpt2, tp=2)
    (checkpoint / "session_info.json").write_text(text)
    assert ["session_info.json" in fault for fault in gptmap.verify(checkpoint, gpt2).failures] == [True] * (not passes)


def test_a_trained_checkpoint_passes_against_its_export_with_a_stale_record_or_none(gptj, convert):
    checkpoint = convert(gptj, tp=2, optimizer="fresh")
    for name, array in variables(checkpoint).items():
        put_variable(checkpoint, name, array + array.dtype.type(1 if name.endswith("step") else 0.01))
    export = convert(checkpoint, gptmap.to_hf)
    assert not gptmap.verify(checkpoint, gptj)
    assert gptmap.verify(checkpoint, export)
    (checkpoint / "gptmap.json").unlink()
    assert gptmap.verify(checkpoint, export)
