"""The drop-in functions, load_into and to_state_dict, on HostSession."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
from gptmap import GptmapError, HostSession, gpt2, gptj

from support import (
    GPT2,
    GPTJ,
    LAYOUTS,
    WTE,
    application,
    assert_same,
    blank_model,
    live_model,
    parameters,
    rounded,
    session_arrays,
    variables,
    weights,
    write_model,
)

DROP_INS = [
    (gpt2.hf_mapping_lm_TP, "gpt2-pretraining", "hf_model"),
    (gpt2.hf_mapping_lm_gen_inference_TP, "gpt2-generation", "hf_model"),
    (gpt2.hf_mapping_lm_tp, "gpt2-generation", "pretrained"),
    (gpt2.hf_mapping_lm_TP, "gpt2-model", "hf_model"),
    (gptj.hf_mapping_lm_tp, "gptj-lm", "pretrained"),
    (gptj.hf_mapping_TP, "gptj-model", "pretrained"),
]


def loaded(config, **options):
    session = HostSession(config, **{"tp": 4, **options})
    gptmap.load_into(session, weights(config), config=config)
    return session


@pytest.mark.parametrize(("function", "layout", "argument"), DROP_INS)
@pytest.mark.parametrize(("tp", "dtype"), [(1, "float32"), (4, "float16")])
def test_drop_in_gives_what_to_ipu_writes_and_leaves_the_model_alone(convert, function, layout, argument, tp, dtype):
    config = LAYOUTS[layout]
    model = live_model(config)
    session = HostSession(config, layout=layout, tp=tp, dtype=dtype)
    expected = variables(convert(weights(config), config=config, layout=layout, tp=tp, dtype=dtype))
    for source in (model, model if layout == "gptj-lm" else model.transformer):
        mapping = function(config=application(config, tp, dtype), session=session, **{argument: source})
        session.write_variables_data(mapping)
        assert_same(session_arrays(session), expected)
        for array in mapping.values():
            array[...] = 0  # the model must not share it
    assert_same(parameters(model), weights(config))


def test_classification_drop_in_keeps_the_sessions_head_and_uses_the_applications_seed(convert):
    session = HostSession(GPT2, layout="gpt2-classification", tp=4)
    config = application(GPT2, vocab=134)
    config.model.seed = 7
    mapping = gpt2.hf_mapping_lm_to_class_inference_TP(config, session, live_model(GPT2))
    expected = variables(convert(weights(GPT2), config=GPT2, layout="gpt2-classification", tp=4, seed=7))
    assert_same({v.name: x for v, x in mapping.items()}, {k: x for k, x in expected.items() if "score" not in k})
    with pytest.raises(GptmapError, match=r"vocab_size is 131.*134"):
        gpt2.hf_mapping_lm_to_class_inference_TP(application(GPT2), session, live_model(GPT2))


def test_rows_that_generation_can_choose_get_the_mean():
    session = HostSession(GPT2, tp=4, vocab_size=200, positions=100)
    config = application({**GPT2, "n_positions": 100}, vocab=200)
    mapping = gpt2.hf_mapping_lm_gen_inference_TP(config, session, live_model(GPT2))
    rows = mapping[session.state.transformer.embeddings.word.weight].reshape(-1, 64)
    mean = rows[:131].astype(np.float64).mean(axis=0).astype(np.float16)
    assert (rows[131:] == mean).all()
    gptmap.load_into(session, live_model(GPT2))
    assert (session_arrays(session)["transformer.embeddings.word.weight"].reshape(-1, 64)[131:] == mean).all()


def test_gptj_session_may_have_the_padded_vocabulary():
    config = {**GPTJ, "vocab_size": 129}
    session = HostSession(config, tp=4, vocab_size=132)
    session.write_variables_data(gptj.hf_mapping_lm_tp(application(config, vocab=132), session, live_model(config)))
    assert gptmap.verify(session, live_model(config)).passed


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("model.layers", 3, "layers is 3; the model has 2"),
        ("model.attention.heads", 8, "heads is 8; the model has 4"),
        ("model.attention.rotary_dim", 16, "rotary_dim is 16; the model has 8"),
        ("model.attention.rotary_dim", None, "rotary_dim is None; the model has 8"),
        ("model.attention.rotary_positional_embeddings_base", 500, "500; the model has 10000"),
        ("model.embedding.vocab_size", 100, "100; the model has 132"),
        ("model.embedding.vocab_size", 500, "500; the session has shapes for 132"),
        ("execution.tensor_parallel", 2, "is 2; the session has 4"),
        ("execution.group_quantise_weights", 16, "is 16; the session has 0"),
        ("model.dtype", "float32", "float32; the session has float16"),
    ],
)
def test_drop_in_checks_the_applications_config(path, value, words):
    node = config = application(GPTJ)
    *parents, name = path.split(".")
    for parent in parents:
        node = getattr(node, parent)
    setattr(node, name, value)
    with pytest.raises(GptmapError, match=words):
        gptj.hf_mapping_lm_tp(config, HostSession(GPTJ, tp=4), live_model(GPTJ))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_layer": 3}, "3 layers; the model has 2"),
        ({"n_embd": 32}, "32 hidden units; the model has 64"),
        ({"vocab_size": 50}, "room for 64 tokens; the model has 131"),
        (GPTJ, "session is a GPT-J"),
    ],
)
def test_a_session_of_another_model_is_refused_untouched(changes, words):
    session = HostSession({**GPT2, **changes}, tp=4)
    before = session_arrays(session)
    with pytest.raises(GptmapError, match=words):
        gptmap.load_into(session, live_model(GPT2))
    assert_same(session_arrays(session), before)


@pytest.mark.parametrize("config", [GPT2, GPTJ], ids=["gpt2", "gptj"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [False, True])
def test_export_fills_the_model_in_its_own_dtype(config, dtype, optimizer):
    session = loaded(config, dtype="float32", optimizer=optimizer)
    model = blank_model(config).to(dtype)
    assert gpt2.load_lm_to_hf(session, model) is model
    assert model.dtype == dtype
    assert_same(parameters(model), parameters(live_model(config).to(dtype)))


def test_export_takes_a_state_without_fwd_and_a_bare_model():
    arrays = {name[len("fwd.") :]: array for name, array in session_arrays(loaded(GPTJ, dtype="float32")).items()}
    model = gptj.load_to_hf(HostSession.from_arrays(arrays), blank_model(GPTJ, "GPTJModel"))
    assert_same(parameters(model), parameters(live_model(GPTJ).transformer))


def test_a_failed_export_changes_nothing():
    arrays = session_arrays(loaded(GPT2, dtype="float32", layout="gpt2-generation"))
    model = blank_model(GPT2).half()
    before = parameters(model)
    arrays["lm_head.ln_f.bias"][3] = 1e6
    with pytest.raises(GptmapError, match=r"lm_head\.ln_f\.bias.*beyond the range"):
        gpt2.load_lm_to_hf(HostSession.from_arrays(arrays), model)
    del arrays["lm_head.ln_f.bias"]
    with pytest.raises(KeyError, match=r"lm_head\.ln_f\.bias"):
        gpt2.load_lm_to_hf(HostSession.from_arrays(arrays), model)
    assert_same(parameters(model), before)


def test_a_headless_session_cannot_fill_a_head():
    with pytest.raises(gptmap.MissingKeysError, match=r"lm_head\.weight"):
        gptj.load_lm_to_hf(loaded(GPTJ, layout="gptj-model"), blank_model(GPTJ))


def test_tied_and_untied_heads_on_export():
    untied = gpt2.load_lm_to_hf(loaded(GPT2, dtype="float32"), blank_model({**GPT2, "tie_word_embeddings": False}))
    assert np.array_equal(untied.lm_head.weight.detach(), weights(GPT2)[WTE])
    with pytest.raises(GptmapError, match="ties its head"):
        gptj.load_lm_to_hf(loaded(GPTJ), blank_model({**GPTJ, "tie_word_embeddings": True}))


def test_load_into_takes_every_kind_of_source(convert):
    folder = write_model(Path("model"), GPT2)
    expected = variables(convert(folder, tp=4, layout="gpt2-pretraining"))
    sources = [str(folder), folder / "model.safetensors", live_model(GPT2), convert(folder, tp=2), loaded(GPT2, tp=1)]
    for source in [*sources, live_model(GPT2).state_dict()]:
        session = HostSession(GPT2, tp=4, layout="gpt2-pretraining")
        gptmap.load_into(session, source, config=GPT2 if isinstance(source, (dict, HostSession)) else None)
        assert_same(session_arrays(session), expected)


def test_to_state_dict_gives_copies_that_transformers_loads(convert):
    session = loaded(GPT2)
    state = gptmap.to_state_dict(session, config=GPT2)
    assert torch.equal(state.pop("lm_head.weight"), state[WTE])
    assert_same({name: tensor.numpy() for name, tensor in state.items()}, rounded(weights(GPT2)))
    state["transformer.ln_f.bias"].zero_()
    assert session_arrays(session)["head.lm_head.ln_f.bias"].any()
    from_files = gptmap.to_state_dict(convert(weights(GPTJ), config=GPTJ, tp=2, dtype="float32"))
    assert_same({name: tensor.numpy() for name, tensor in from_files.items()}, weights(GPTJ))


@pytest.mark.parametrize(("value", "words"), [(np.nan, "holds NaN"), (1e6, "beyond the range")])
def test_a_bad_value_leaves_the_session_as_it_was(value, words):
    tensors = weights(GPT2)
    session = HostSession(GPT2, tp=4)
    tensors["transformer.ln_f.bias"][0] = value
    before = session_arrays(session)
    with pytest.raises(GptmapError, match=words):
        gptmap.load_into(session, tensors, config=GPT2)
    assert_same(session_arrays(session), before)


def test_load_into_holds_one_variable_at_a_time():
    config = {**GPT2, "n_embd": 256, "n_layer": 12}
    folder = write_model(Path("model"), config)
    session = HostSession(config, tp=4, dtype="float32")
    gptmap.load_into(session, folder)  # so that imports are not counted
    tracemalloc.start()
    gptmap.load_into(session, folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (folder / "model.safetensors").stat().st_size / 8


def test_a_partial_write_fetches_first_and_writes_once():
    calls = []

    class Attached(HostSession):
        def get_named_tensors_data(self):
            calls.append("fetch")
            return super().get_named_tensors_data()

        def write_variables_data(self, tensors):
            calls.append("write")
            super().write_variables_data(tensors)

    gptmap.load_into(Attached(GPTJ, tp=2, optimizer=True), live_model(GPTJ))
    assert calls == ["fetch", "write"]


def test_host_session_is_as_strict_as_task_session():
    with HostSession(GPTJ, tp=2) as session:
        variable = session.state.fwd.lm_head["ln_f"].bias
    assert "fwd" in session.state
    for misuse in (len, iter):
        with pytest.raises(TypeError):
            misuse(session.state)
    with pytest.raises(TypeError, match="float16"):
        session.write_variables_data({variable: np.zeros(64, np.float32)})
    with pytest.raises(ValueError, match="shape"):
        session.write_variables_data({variable: np.zeros((1, 64), np.float16)})
    with pytest.warns(UserWarning, match="ln_f"):
        session.load_checkpoint("nowhere")
    session.save_checkpoint("saved")
    session.add_session_state_info({"lr_schedule": []})
    with pytest.raises(GptmapError, match="lr_schedule"):
        session.load_checkpoint("saved", report_missing="error")


@pytest.mark.parametrize("write", ["load_into", "drop-in"])
def test_variables_outside_the_state_keep_what_they_have_trained(write):
    """An attached session uploads all that the host has, so the host must have fetched."""
    device = {"moment": "trained"}
    host = {"moment": "as at the start"}

    class Attached(HostSession):
        def get_named_tensors_data(self):
            host.update(device)
            return super().get_named_tensors_data()

        def write_variables_data(self, tensors):
            super().write_variables_data(tensors)
            device.update(host)

    session = Attached(GPT2, tp=4, layout="gpt2-pretraining")
    if write == "load_into":
        gptmap.load_into(session, live_model(GPT2))
    else:
        session.write_variables_data(gpt2.hf_mapping_lm_TP(application(GPT2), session, live_model(GPT2)))
    assert device == {"moment": "trained"}


def test_the_175b_applications_one_dimensional_state_has_no_offsets(convert):
    whole = session_arrays(loaded(GPT2, layout="gpt2-generation"))
    expected = {name: array for name, array in whole.items() if "offset" not in name}
    session = HostSession.from_arrays({name: np.zeros_like(array) for name, array in expected.items()})
    config = application(GPT2, tensor_parallel_1=4, tensor_parallel_2=2)
    session.write_variables_data(gpt2.hf_mapping_lm_tp(config, session, live_model(GPT2)))
    assert_same(session_arrays(session), expected)
    assert gptmap.verify(session, live_model(GPT2)).passed
    assert_same(variables(convert(session, gptmap.reshard, config=GPT2)), whole)
    with pytest.raises(GptmapError, match="tensor_parallel_1 is 2; the session has 4"):
        gpt2.hf_mapping_lm_tp(application(GPT2, tensor_parallel_1=2), session, live_model(GPT2))
    del whole["transformer.embeddings.word.offset"]
    with pytest.raises(gptmap.MissingKeysError, match=r"word\.offset"):
        gptmap.load_into(HostSession.from_arrays(whole), live_model(GPT2))
