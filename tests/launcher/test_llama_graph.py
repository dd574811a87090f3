"""Getting a model into an application's script: `adapt`, the drop-ins' sources, and presets."""

import copy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
import yaml

import gptmap
import gptmap.gptj
import gptmap.llama
from gptmap import GptmapError, HostSession

from families import FAMILIES, GPT2, GPTJ, LLAMA, seeded, weights
from spoiling import skip_unless_computable
from support import (
    application,
    assert_refused,
    assert_same,
    live_model,
    session_arrays,
    succeeds,
    variables,
    write_model,
)

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
NEWER = {**LLAMA, "rope_theta": 5e5, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 256}}
SHORT_LLAMA3 = {**LLAMA3, "original_max_position_embeddings": 16}
PLAIN = 5e5 ** -(np.arange(4) / 4)
# With 256 original positions, the first frequency stays, the last two are divided by 8, and the second is blended.
KEPT = (256 * PLAIN[1] / (2 * np.pi) - 1) / 3
FREQUENCIES = PLAIN * [1, KEPT + (1 - KEPT) / 8, 1 / 8, 1 / 8]


@pytest.fixture
def attention(monkeypatch):
    """A double of the application's module."""

    class LlamaAttentionHeads:
        def __init__(self, config, replica_grouping=None):
            self.config = config
            self.rotary_pos_emb_base = 10000
            self.q = SimpleNamespace(bias=False)
            self.kv = SimpleNamespace(bias=False)

        def sines(self):
            model = self.config.model
            return module.trig_table_constants(model.sequence_length, 8, self.rotary_pos_emb_base, model.dtype)[0]

    module = SimpleNamespace(
        LlamaAttentionHeads=LlamaAttentionHeads, trig_table_constants=lambda *_: ("stock", "stock")
    )
    module.popxl = SimpleNamespace(constant=lambda values, dtype: values)
    monkeypatch.setitem(sys.modules, "modelling.attention", module)
    return module


def llama_application(dtype="float16", length=3000, use_cache=False):
    model = SimpleNamespace(layers=2, hidden_size=64, attention=SimpleNamespace(heads=8), sequence_length=length)
    model.dtype = SimpleNamespace(as_numpy=lambda: np.dtype(dtype).type)
    return SimpleNamespace(model=model, execution=SimpleNamespace(tensor_parallel=2, use_cache=use_cache))


def test_the_tables_are_exact_and_only_that_config_is_affected(attention):
    source = write_model(Path("model"), NEWER)
    config = llama_application()
    other = llama_application()
    gptmap.llama.adapt(config, source)
    gptmap.llama.adapt(config, source)
    sines = attention.LlamaAttentionHeads(copy.deepcopy(config)).sines()
    assert sines.dtype == np.float16
    assert np.abs(sines - np.sin(np.outer(np.arange(3000), FREQUENCIES))).max() < 1e-3
    assert attention.LlamaAttentionHeads(other).sines() == "stock"
    session = HostSession(NEWER, tp=2)
    assert len(gptmap.llama.hf_mapping_lm_tp(config, session, source)) == len(session.state.to_dict())
    with pytest.raises(GptmapError, match=r"gptmap\.llama\.adapt"):
        gptmap.llama.hf_mapping_lm_tp(other, session, source)
    with pytest.raises(GptmapError, match=r"adapted to a model that differs.*rope_theta"):
        gptmap.llama.hf_mapping_lm_tp(config, session, write_model(Path("stock"), LLAMA))


def test_an_adapted_session_needs_no_flag_to_be_verified_or_exported(attention):
    model = live_model(NEWER)
    config = llama_application(length=64)
    session = HostSession(NEWER, tp=2)
    session.ir = SimpleNamespace()
    attention.popxl.gcg = lambda: session
    gptmap.llama.adapt(config, model)
    attention.LlamaAttentionHeads(config)
    gptmap.load_into(session, model)
    assert gptmap.llama.load_lm_to_hf(session, model) is model
    if not transformers.__version__.startswith("4."):
        assert gptmap.verify(session, model)


def test_a_host_sessions_length_counts_everywhere(convert):
    source = write_model(Path("model"), LLAMA)
    long = HostSession(LLAMA, tp=2, sequence_length=4096)
    long.load_checkpoint(str(convert(source, tp=2)))
    for call in (lambda: gptmap.verify(long, source), lambda: gptmap.reshard(long, "out")):
        with pytest.raises(GptmapError, match="sequence_length is 4096"):
            call()
    with pytest.raises(GptmapError, match="contradicts sequence_length=8"):
        gptmap.load_into(long, source, sequence_length=8)


def test_a_window_that_only_the_new_config_has_is_checked(convert):
    mistral = {**LLAMA, "model_type": "mistral", "sliding_window": None}
    checkpoint = convert(weights(LLAMA), config=mistral, tp=2, sequence_length=64)
    with pytest.raises(GptmapError, match="sliding_window is 8"):
        gptmap.reshard(checkpoint, "out", config={**mistral, "sliding_window": 8})


def test_with_the_cache_each_frequency_gets_its_base(attention):
    config = llama_application("float32", use_cache=True)
    gptmap.llama.adapt(config, write_model(Path("model"), NEWER))
    base = attention.LlamaAttentionHeads(config).rotary_pos_emb_base
    assert np.allclose(base ** -(np.arange(4) / 4), FREQUENCIES, rtol=1e-12, atol=0)


def test_qwen2_gets_its_biases(attention):
    widths = {"q": 64, "k": 32, "v": 32}
    biases = {f"model.layers.{n}.self_attn.{part}_proj.bias": widths[part] for n in (0, 1) for part in widths}
    tensors = {**weights(LLAMA), **{name: seeded(name, (width,)) for name, width in biases.items()}}
    config = llama_application()
    gptmap.llama.adapt(config, write_model(Path("model"), {**LLAMA, "model_type": "qwen2"}, tensors))
    heads = attention.LlamaAttentionHeads(config)
    assert heads.q.bias
    assert heads.kv.bias


@pytest.mark.parametrize(
    ("changes", "form", "words"),
    [
        ({}, {"use_cache": True}, "float16"),
        ({"rope_scaling": SHORT_LLAMA3}, {"dtype": "float32", "use_cache": True}, "first frequency"),
        ({"hidden_act": "relu"}, {}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"dtype": "float32", "use_cache": True}, "use_cache"),
        ({"model_type": "mistral", "sliding_window": 99}, {}, "sliding_window"),
    ],
)
def test_what_adapt_cannot_do(attention, changes, form, words):
    with pytest.raises(GptmapError, match=words):
        gptmap.llama.adapt(llama_application(**form), write_model(Path("model"), {**LLAMA, **changes}, weights(LLAMA)))


def test_adapt_checks_the_application_and_the_order_of_the_calls(attention):
    source = write_model(Path("model"), NEWER)
    config = llama_application()
    host = HostSession(NEWER, tp=2)
    gptmap.llama.adapt(config, source)
    with pytest.raises(GptmapError, match="Call adapt first"):
        gptmap.llama.hf_mapping_lm_tp(config, SimpleNamespace(state=host.state), source)
    config.execution.use_cache = True
    with pytest.raises(GptmapError, match="float16"):
        attention.LlamaAttentionHeads(config)
    attention.LlamaAttentionHeads = type("Other", (), {"__init__": lambda self, config: None})
    with pytest.raises(GptmapError, match="sets no rotary_pos_emb_base"):
        gptmap.llama.adapt(llama_application(), source)


def test_a_checkpoint_for_an_adapted_graph_does_not_reach_a_stock_one(convert):
    with pytest.warns(gptmap.GptmapWarning):
        checkpoint = convert(weights(LLAMA), config=NEWER, tp=4, allow_config_mismatch=True)
    with pytest.raises(GptmapError, match="rope_theta"):
        gptmap.llama.hf_mapping_lm_tp(llama_application(length=8), HostSession(NEWER, tp=2), checkpoint)
    with pytest.raises(GptmapError, match="rope_theta"):
        gptmap.load_into(HostSession(NEWER, tp=2), checkpoint)
    with pytest.warns(gptmap.GptmapWarning, match="rope_theta"):
        gptmap.load_into(HostSession(NEWER, tp=2), checkpoint, allow_config_mismatch=True)


@pytest.mark.parametrize("changes", [{"rope_theta": 5e5}, {"rms_norm_eps": 1e-5}])
@pytest.mark.parametrize("function", [gptmap.to_hf, gptmap.reshard])
def test_a_config_does_not_overrule_the_recorded_arithmetic(convert, function, changes):
    checkpoint = convert(weights(LLAMA), config=LLAMA, tp=2)
    with pytest.raises(GptmapError, match=f"{next(iter(changes))} = .* records"):
        convert(checkpoint, function, config={**LLAMA, **changes}, allow_config_mismatch=True)
    assert convert(checkpoint, function, config={**LLAMA, "bos_token_id": 5}).exists()


@pytest.mark.parametrize("kind", ["path", "checkpoint", "save"])
def test_a_drop_in_takes_any_source(gptj, convert, kind):
    source = gptj if kind == "path" else convert(gptj, tp=2)
    session = HostSession(GPTJ, tp=4)
    if kind == "save":
        (source / "gptmap.json").unlink()
    session.write_variables_data(gptmap.gptj.hf_mapping_lm_tp(application(GPTJ), session, source))
    assert_same(session_arrays(session), variables(convert(gptj, tp=4)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bare_configs_preset_serves_plan_init_and_a_session(family, convert):
    config = FAMILIES[family]
    preset = {"app_config": "app.yml", "preset": "mine"}
    Path("app.yml").write_text(gptmap.plan(config, tp=2, sequence_length=24, yaml=True, name="mine").yaml)
    model = yaml.safe_load(Path("app.yml").read_text())["release"]["mine"]["model"]
    assert model["sequence_length"] == 24
    assert [degree.tp for degree in gptmap.plan(config, **preset).degrees] == [2]
    fresh = variables(convert(config, gptmap.init, **preset))
    blank = session_arrays(HostSession(config, **preset))
    assert {name: x.shape for name, x in fresh.items()} == {name: x.shape for name, x in blank.items()}


def test_a_preset_for_training_and_the_default_length():
    (entry,) = yaml.safe_load(gptmap.plan(GPTJ, tp=2, yaml=True, training=True).yaml)["release"].values()
    assert not entry["model"]["eval"]
    assert entry["model"]["sequence_length"] == 40
    assert "training" in entry
    with pytest.raises(GptmapError, match="40 positions"):
        gptmap.plan(GPT2, tp=2, yaml=True, sequence_length=41)


def test_a_long_float16_session_of_a_rotary_family_is_refused():
    source = write_model(Path("model"), LLAMA)
    assert_refused("to-ipu", source, "--tp", 2, "--sequence-length", 2049, saying=["2048", "--dtype float32"])
    succeeds("to-ipu", source, "wide", "--tp", 2, "--sequence-length", 2049, "--dtype", "float32")
    assert_refused("reshard", "wide", "--dtype", "float16", saying="2048")


def test_a_session_shows_by_its_ir_what_it_was_built_for(attention):
    source = write_model(Path("model"), NEWER)
    config = llama_application()
    session = HostSession(NEWER, tp=2)
    gptmap.llama.adapt(config, source)
    session.ir = SimpleNamespace()
    built = SimpleNamespace()
    attention.popxl.gcg = lambda: SimpleNamespace(ir=built)
    attention.LlamaAttentionHeads(config)
    with pytest.raises(GptmapError, match="Call adapt first"):
        gptmap.llama.hf_mapping_lm_tp(config, session, source)
    session.ir = built
    gptmap.load_into(session, source)
    with pytest.raises(GptmapError, match="adapted to a model that differs"):
        gptmap.load_into(session, weights(LLAMA), config=LLAMA)


def test_a_live_model_in_another_types_class_is_still_its_own_type():
    model = live_model(LLAMA)
    model.config.model_type = "qwen2"
    with pytest.raises(GptmapError, match=r"q_proj\.bias"):
        gptmap.plan(model)


@pytest.mark.hub
def test_real_smollm2_needs_no_flag(attention):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = llama_application(length=512)
    config.model.layers = 30
    config.model.hidden_size = 576
    config.model.attention.heads = 9
    config.execution.tensor_parallel = 3
    gptmap.llama.adapt(config, name)
    assert attention.LlamaAttentionHeads(config).rotary_pos_emb_base == 100000
    session = HostSession(name, tp=3)
    session.write_variables_data(gptmap.llama.hf_mapping_lm_tp(config, session, name))
    assert gptmap.diff(session, name).equal


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_cache_needs_float32_on_every_route(convert, dtype):
    source = write_model(Path("model"), LLAMA)
    presets = yaml.safe_load(gptmap.plan(source, tp=2, dtype=dtype, yaml=True, name="mine").yaml)
    presets["release"]["mine"]["execution"]["use_cache"] = True
    Path("app.yml").write_text(yaml.safe_dump(presets))
    preset = {"app_config": "app.yml", "preset": "mine"}
    checkpoint = convert(source, tp=2, dtype=dtype)
    session = HostSession(LLAMA, tp=2, dtype=dtype)
    session.inputs = SimpleNamespace(words=SimpleNamespace(shape=(1,)))
    routes = [
        lambda: convert(source, **preset),
        lambda: convert(checkpoint, gptmap.reshard, **preset),
        lambda: gptmap.verify(checkpoint, source, **preset),
        lambda: gptmap.llama.hf_mapping_lm_tp(llama_application(dtype, 8, use_cache=True), session, source),
        lambda: gptmap.load_into(session, source),
    ]
    skip_unless_computable(LLAMA)
    for route in routes:
        with pytest.raises(GptmapError, match="use_cache") if dtype == "float16" else nullcontext():
            route()
