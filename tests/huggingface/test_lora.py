"""LoRA adapters, against formulas that are written out here."""

from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession
from gptmap.formats.stored import ALL, MemoryArray
from gptmap.huggingface.lora_modules import ModuleSettings
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.tensors import computed as low_rank

from families import FAMILIES, GPT2, LLAMA, T5, seeded, weights
from sources import (
    ATTENTIONS,
    EMBEDDINGS,
    HEADS,
    PREFIXES,
    assert_clean,
    each_family,
    logical,
    lora_pair,
    save_tensors,
    save_torch,
    under,
    write_adapter,
)
from support import (
    assert_refused,
    assert_same,
    exported,
    files,
    live_model,
    logits,
    session_arrays,
    variables,
    write_model,
)

pytestmark = pytest.mark.any_stack
KEYS = ATTENTIONS["llama"]
PAIR = lora_pair("llama", KEYS)
UNTIED = ["gptj", "llama", "gptneox", "t5"]
TIED_IN_GRAPH = ["gpt2", "bloom"]


def plus(family, module, pair, scale=3, base=None):
    """The module's weight, with the pair added."""
    product = np.float32(np.float64(pair[f"{module}.lora_B.weight"]) @ np.float64(pair[f"{module}.lora_A.weight"]))
    base = weights(FAMILIES[family])[f"{module}.weight"] if base is None else base
    return {f"{module}.weight": base + np.float32(scale) * (product.T if family == "gpt2" else product)}


def embedding_pair(module, rows):
    return {f"{module}.lora_embedding_A": seeded("A", (4, rows)), f"{module}.lora_embedding_B": seeded("B", (64, 4))}


def assert_merges(family, adapter, changed, tolerance=0, layout=None, **changed_config):
    config = FAMILIES[family]
    found = logical(weights(config), config, layout, adapter=adapter)
    expected = logical({**weights(config), **changed}, {**config, **changed_config}, layout)
    assert sorted(found) == sorted(expected)
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=0, atol=tolerance, err_msg=key)


def refuses(saying, tensors=PAIR, *options, config=LLAMA, **settings):
    adapter = write_adapter(tensors, **settings)
    model = write_model(Path("model"), config)
    assert_refused("to-ipu", model, "--tp", 2, "--adapter", adapter, *options, saying=saying)


@pytest.mark.every_stack
@each_family
@pytest.mark.parametrize("has_prefix", [True, False])
def test_every_matrix_takes_its_pair(family, has_prefix):
    matrices = [name for name, x in weights(FAMILIES[family]).items() if x.ndim == 2 and ".1." in name]
    modules = [name[: -len(".weight")] for name in matrices if "bias" not in name]
    pairs = {name: x for module in modules for name, x in lora_pair(family, module).items()}
    changed = {name: x for module in modules for name, x in plus(family, module, pairs).items()}
    saved = pairs if has_prefix else {name[len(PREFIXES[family]) :]: x for name, x in pairs.items()}
    assert_merges(family, write_adapter(saved, fan_in_fan_out=has_prefix), changed)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"use_rslora": True}, 6),
        ({"r": 2, "rank_pattern": {"k_proj": 4}}, 3),
        ({"alpha_pattern": {"proj": 1, r"0\..*": 2, r"layers\.1\..*": 20, "k_proj": 8}}, 5),
        ({"init_lora_weights": "eva", "eva_config": {"rho": 2}, "loftq_config": {}, "enable_lora": None}, 3),
        *(({"init_lora_weights": init}, 3) for init in (False, "gaussian", "orthogonal")),
    ],
)
def test_the_scale(settings, scale):
    assert_merges("llama", write_adapter(PAIR, **settings), plus("llama", KEYS, PAIR, scale))


@each_family
@pytest.mark.parametrize("ending", ["lora_magnitude_vector", "lora_magnitude_vector.weight"])
def test_dora_scales_each_output(family, ending, monkeypatch):
    monkeypatch.setattr(low_rank, "NORM_BLOCK_ELEMENTS", 1000)
    module = ATTENTIONS[family]
    pair = lora_pair(family, module)
    summed = plus(family, module, pair)[f"{module}.weight"]
    norms = np.linalg.norm(summed, axis=0 if family == "gpt2" else 1, keepdims=True)
    magnitude = 1 + seeded("m", norms.shape)
    adapter = write_adapter({**pair, f"{module}.{ending}": magnitude.ravel()}, use_dora=True)
    assert_merges(family, adapter, {f"{module}.weight": summed * magnitude / norms}, tolerance=1e-6)


@pytest.mark.parametrize("is_out_in", [True, False])
def test_a_block_is_the_same_part_of_the_whole(is_out_in):
    shapes = {"base": (6, 9) if is_out_in else (9, 6), "down": (2, 9), "up": (6, 2), "magnitude": (6,)}
    base, down, up, magnitude = (MemoryArray(name, seeded(name, shape)) for name, shape in shapes.items())
    merged = low_rank.LowRankSum(base, down, up, 3, is_out_in, magnitude)
    assert np.array_equal(merged.block(slice(1, 4), slice(2, 6)), merged.block(ALL, ALL)[1:4, 2:6])


@pytest.mark.parametrize("family", ["gpt2", "gptneox", "bloom"])
def test_the_pairs_bias_is_scaled_and_added(family):
    module = ATTENTIONS[family]
    pair = lora_pair(family, module)
    bias = seeded("b", (192,))
    changed = {f"{module}.bias": weights(FAMILIES[family])[f"{module}.bias"] + np.float32(3) * bias}
    adapter = write_adapter({**pair, f"{module}.lora_B.bias": bias}, lora_bias=True)
    assert_merges(family, adapter, {**plus(family, module, pair), **changed})
    refuses(["Missing", "lora_B.bias"], pair, config=FAMILIES[family], lora_bias=True)


@each_family
def test_an_embedding_takes_the_transpose(family):
    name = f"{EMBEDDINGS[family]}.weight"
    base = weights(FAMILIES[family])[name]
    pair = embedding_pair(EMBEDDINGS[family], len(base))
    down, up = pair.values()
    layout = None if family in UNTIED else f"{family}-model"
    assert_merges(family, write_adapter(pair), {name: base + 3 * (up @ down).T}, 1e-6, layout)


@each_family
@pytest.mark.parametrize("holder", ["", "base_layer.", "modules_to_save."])
def test_a_saved_weight_replaces_the_bases_before_the_pair_is_added(family, holder):
    module = ATTENTIONS[family]
    pair = lora_pair(family, module)
    new = 2 * weights(FAMILIES[family])[f"{module}.weight"]
    saved = {**pair, f"{module}.{holder}weight": new, f"{module}.original_module.weight": -new}
    assert_merges(family, write_adapter(saved), plus(family, module, pair, base=new))


def test_buffers_that_were_saved_as_biases_are_ignored():
    saved = {"transformer.h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "transformer.h.0.attn.masked_bias": np.ones(1)}
    changed = {"transformer.h.0.attn.c_attn.bias": seeded("new", (192,))}
    assert_merges("gpt2", write_adapter({**saved, **changed}, bias="all"), changed)


@each_family
def test_the_vocabulary_follows_a_resized_embedding(family):
    changed = {f"{EMBEDDINGS[family]}.weight": seeded("in", (144, 64))}
    changed[f"{HEADS[family]}.weight"] = seeded("out" if family in UNTIED else "in", (144, 64))
    changed.update({"lm_head.bias": seeded("bias", (144,))} if family == "gptj" else {})
    assert_merges(family, write_adapter(changed), changed, vocab_size=144)


def test_a_wrong_vocabulary_is_still_warned_of():
    with pytest.warns(GptmapWarning, match="vocab_size = 100"):
        logical(weights(LLAMA), {**LLAMA, "vocab_size": 100}, adapter=write_adapter(PAIR))


@pytest.mark.parametrize("family", ["llama", "gptneox"])
@pytest.mark.parametrize("half", [EMBEDDINGS, HEADS], ids=["embedding", "head"])
def test_replacing_half_of_a_tie_unties_it(convert, family, half):
    config = {**FAMILIES[family], "tie_word_embeddings": True}
    base = weights(config)
    new = {f"{half[family]}.weight": seeded("new", (131, 64))}
    checkpoint = convert(base, config=config, tp=2, dtype="float32", adapter=write_adapter(new), sync=False)
    expected = {**base, f"{HEADS[family]}.weight": base[f"{EMBEDDINGS[family]}.weight"], **new}
    assert_same(exported(convert(checkpoint, gptmap.to_hf, sync=False)), expected)


@pytest.mark.parametrize("family", TIED_IN_GRAPH)
@pytest.mark.parametrize("half", [EMBEDDINGS, HEADS], ids=["embedding", "head"])
def test_a_graph_that_ties_refuses_that(family, half):
    config = FAMILIES[family]
    new = {f"{half[family]}.weight": seeded("new", (config["vocab_size"], 64))}
    refuses(["unties", f"--layout {family}-model"], new, config=config)
    assert_merges(family, "lora", new if half is EMBEDDINGS else {}, layout=f"{family}-model")


@pytest.mark.parametrize("family", TIED_IN_GRAPH)
def test_lora_on_half_of_a_tie_is_refused(family):
    config = {**FAMILIES[family], "tie_word_embeddings": True}
    head = HEADS[family]
    rows = config["vocab_size"]
    on_head = {f"{head}.lora_A.weight": seeded("A", (4, 64)), f"{head}.lora_B.weight": seeded("B", (rows, 4))}
    for pair in (embedding_pair(EMBEDDINGS[family], rows), on_head):
        refuses("half of a tied pair", pair, config=config)


def test_one_stacks_embedding_cannot_change_alone():
    new = seeded("new", (132, 64))
    refuses(["encoder.embed_tokens.weight", "tied"], embedding_pair("encoder.embed_tokens", 132), config=T5)
    refuses(["decoder.embed_tokens.weight", "tied"], {"decoder.embed_tokens.weight": new}, config=T5)
    refuses("differ", {"encoder.embed_tokens.weight": new, "decoder.embed_tokens.weight": -new}, config=T5)
    both = write_adapter({"encoder.embed_tokens.weight": new, "decoder.embed_tokens.weight": new})
    assert_merges("t5", both, {"shared.weight": new})


def test_a_score_head_makes_a_classifier(gpt2, convert):
    score = seeded("score", (5, 64))
    adapter = write_adapter({"score.weight": score}, task_type="SEQ_CLS", base_model_name_or_path="gpt2")
    checkpoint = convert(adapter, tp=2, dtype="float32", sync=False)
    assert np.array_equal(variables(checkpoint)["head.head.score.weight"], score.T)
    refuses(["Unknown", "score.weight"], {"score.weight": score}, task_type="SEQ_CLS")


def test_such_a_classifier_pads_with_its_own_tokenizers_token(gpt2):
    adapter = write_adapter({"score.weight": seeded("score", (2, 64))}, task_type="SEQ_CLS")
    (adapter / "vocab.json").write_text('{"a": 0, "[PAD]": 7}')
    (adapter / "special_tokens_map.json").write_text('{"pad_token": "[PAD]"}')
    config = open_source(gpt2, SourceOptions(adapter=adapter)).config
    assert config.classes == 2
    assert config.other["pad_token_id"] == 7


def test_every_way_to_name_an_adapter_rounds_once(convert):
    base = {name: x.astype(np.float16) for name, x in weights(LLAMA).items()}
    model = write_model(Path("base"), LLAMA, base)
    adapter = write_adapter(PAIR, base_model_name_or_path="base")
    (model / "tokenizer.model").write_text("the base's")
    (adapter / "tokenizer.json").write_text("{}")
    merged = {**base, **plus("llama", KEYS, PAIR, base=np.float32(base[f"{KEYS}.weight"]))}
    expected = variables(convert(merged, config=LLAMA, tp=2, sync=False))
    for source, given in ((model, adapter), (adapter, None), (adapter / "adapter_model.safetensors", None)):
        checkpoint = convert(source, tp=2, adapter=given, sync=False)
        assert_same(variables(checkpoint), expected)
        assert [name for name in files(checkpoint) if "tokenizer" in name] == ["tokenizer.json"]
    session = HostSession(LLAMA, tp=2)
    gptmap.load_into(session, model, adapter=adapter)
    assert_same(session_arrays(session), expected)


def test_the_file_that_is_named_is_merged():
    doubled = {name: 2 * x for name, x in PAIR.items()}
    file = save_torch(under("base_model.model.", doubled), write_adapter(PAIR) / "adapter_model.bin")
    assert_merges("llama", file, plus("llama", KEYS, doubled))
    assert_merges("llama", file.parent, plus("llama", KEYS, PAIR))


def test_an_adapter_beside_full_weights_is_merged_only_on_request():
    folder = write_adapter(PAIR, write_model(Path("both"), LLAMA))
    for other in (None, write_adapter(PAIR, "other")):
        with pytest.raises(GptmapError, match=r'adapter="both".*both/model\.safetensors'):
            logical(folder, adapter=other)
    assert_clean("llama", folder / "model.safetensors")
    assert_same(logical(folder, adapter=folder), logical({**weights(LLAMA), **plus("llama", KEYS, PAIR)}, LLAMA))


def test_an_adapters_extra_tensors_can_be_ignored():
    refuses(["v_head.weight", "--ignore"], {**PAIR, "v_head.weight": np.ones(3)})
    assert_same(logical("model", adapter="lora", ignore="v_head.*"), logical("model", adapter=write_adapter(PAIR, "b")))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("trainable_token_indices", [0]),
        ("layer_replication", [[0, 1]]),
        ("target_parameters", ["w"]),
        ("alora_invocation_tokens", [5]),
        ("enable_lora", [True, False, True]),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 3}),
        *(("init_lora_weights", init) for init in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")),
        ("rank_pattern", {"(": 4}),
        ("lora_alpha", "16"),
    ],
)
def test_settings_that_are_refused(field, value):
    refuses(field, **{field: value})


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({}, {}, "empty"),
        ({f"{KEYS}.original_module.weight": np.ones(1)}, {}, "empty"),
        ({**PAIR, f"{KEYS}.lora_E": np.ones(1)}, {}, "lora_E"),
        ({name.replace("k_proj", "z_proj"): x for name, x in PAIR.items()}, {}, "z_proj"),
        ({name.replace(".1.", ".2."): x for name, x in PAIR.items()}, {}, "layers.2"),
        ({name.replace("self_attn.k_proj", "input_layernorm"): x for name, x in PAIR.items()}, {}, "input_layernorm"),
        (dict(list(PAIR.items())[:1]), {}, f"{KEYS}.lora_B.weight"),
        ({name: x.T for name, x in PAIR.items()}, {}, "(64, 4), expected (4, 64)"),
        ({name: np.int8(x) for name, x in PAIR.items()}, {}, "expected floats"),
        ({name: x * np.nan for name, x in PAIR.items()}, {}, "NaN"),
        ({f"{KEYS}.weight": np.ones((3, 3))}, {}, "(3, 3), expected (32, 64)"),
        ({**PAIR, f"{KEYS}.lora_B.bias": np.ones(32)}, {"lora_bias": True}, "lora_B.bias"),
        ({**PAIR, f"{KEYS}.lora_magnitude_vector": np.ones(32)}, {}, "lora_magnitude_vector"),
        (PAIR, {"use_dora": True}, "lora_magnitude_vector"),
        (PAIR, {"r": 8}, "expected (8, 64)"),
        (PAIR, {"r": 0}, "rank 0"),
    ],
)
def test_tensors_that_are_refused(tensors, settings, words):
    refuses(words, tensors, **settings)


@pytest.mark.parametrize("base", [None, "./gone", "lora"])
def test_a_base_that_is_not_there(base):
    adapter = write_adapter(PAIR, base_model_name_or_path=base)
    assert_refused("to-ipu", adapter, "--tp", 2, saying=["Name the base model", "--adapter lora"])


def test_what_cannot_go_with_an_adapter():
    refuses("--optimizer fresh", lora_pair("gpt2", ATTENTIONS["gpt2"]), "--optimizer", "optimizer.pt", config=GPT2)
    assert_refused("to-ipu", "lora", "--tp", 2, "--adapter", "lora", saying="an adapter itself")
    save_tensors({**weights(LLAMA), **PAIR}, "mixed.safetensors")
    with pytest.raises(GptmapError, match="merge_and_unload"):
        logical("mixed.safetensors", LLAMA)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["no_such"]},
        {"target_modules": "no.*such"},
        {"target_modules": ".*", "exclude_modules": ".*attn.*"},
        {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "layers_to_transform": [7]},
    ],
)
def test_tensors_that_the_adapter_does_not_target_are_refused(settings):
    refuses("does not target", **settings)


def test_an_unknown_field_is_refused_only_if_it_is_switched_on():
    refuses("next_years_variant", next_years_variant=2)
    plain = logical(weights(LLAMA), LLAMA, adapter=write_adapter(PAIR))
    for settings in ({"next_years_variant": None}, {"corda_config": {"a": 1}}, {"init_lora_weights": "nora"}):
        assert_same(logical(weights(LLAMA), LLAMA, adapter=write_adapter(PAIR, **settings)), plain)


def test_patterns_that_are_names_are_not_compiled(monkeypatch):
    modules = [f"layers.{number}.q_proj" for number in range(600)]
    monkeypatch.setattr(ModuleSettings, "_compiled", None)
    settings = ModuleSettings({"rank_pattern": {name: len(name) for name in modules}}, modules, "it")
    assert [settings.look_up("rank_pattern", name, 0) for name in modules] == list(map(len, modules))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("targets", "is_tied"), [(["lm_head"], False), (["embed_tokens"], False), (["embed_tokens", "lm_head"], True)]
)
def test_lora_on_a_tied_llama_gives_the_model_that_was_trained(convert, targets, is_tied):
    peft = pytest.importorskip("peft")
    config = {**LLAMA, "tie_word_embeddings": True}
    settings = peft.LoraConfig(r=2, target_modules=targets, ensure_weight_tying=is_tied, init_lora_weights=False)
    model = peft.get_peft_model(live_model(config), settings)
    model.save_pretrained("lora")
    export = convert(convert(weights(config), config=config, adapter="lora", tp=2, dtype="float32"), gptmap.to_hf)
    assert np.abs(logits(export) - logits(model)).max() < 1e-3
