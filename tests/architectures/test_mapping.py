"""What every family gets, and what is particular to Llama, GPT-NeoX, T5 and BLOOM."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession

from families import BLOOM, FAMILIES, GPTNEOX, LLAMA, T5
from support import (
    assert_refused,
    assert_same,
    blank_model,
    exported,
    files,
    live_model,
    logits,
    put_variable,
    rounded,
    session_arrays,
    succeeds,
    variables,
    weights,
    write_model,
)

pytestmark = pytest.mark.any_stack
NEWER = ["llama", "gptneox", "t5", "bloom"]
HEAD = "fwd.lm_head.head.weight"


def converted(convert, config, **options):
    return convert(weights(config), config=config, **{"tp": 2, **options})


def mean_of(rows):
    return rows.astype(np.float16).astype(np.float64).mean(axis=0).astype(np.float16)


def head_rows(arrays):
    return np.vstack([shard.T for shard in arrays[HEAD]])


@pytest.mark.parametrize("family", NEWER)
def test_transformers_computes_the_same_from_the_export(convert, family):
    config = FAMILIES[family]
    model = live_model(config)
    checkpoint = convert(model, tp=2, dtype="float32")
    assert_same(variables(checkpoint), variables(converted(convert, config, dtype="float32")))
    assert np.array_equal(logits(convert(checkpoint, gptmap.to_hf)), logits(model))


@pytest.mark.every_stack
@pytest.mark.parametrize("family", NEWER)
@pytest.mark.parametrize("tp", [1, 4])
def test_sessions_and_drop_in_functions(convert, family, tp):
    config = FAMILIES[family]
    module = getattr(gptmap, family)
    model = live_model(config)
    session = HostSession(config, tp=tp, dtype="float32")
    expected = variables(converted(convert, config, tp=tp, dtype="float32"))
    if family == "bloom":
        application = SimpleNamespace(execution=SimpleNamespace(tensor_parallel_1=tp, tensor_parallel_2=1))
        mapping = module.hf_mapping(config=application, variables=session.state, hf_model=model)
    else:
        application = SimpleNamespace(execution=SimpleNamespace(tensor_parallel=tp))
        mapping = module.hf_mapping_lm_tp(config=application, session=session, pretrained=model)
    assert_same({variable.name: array for variable, array in mapping.items()}, expected)
    gptmap.load_into(session, model)
    assert_same(session_arrays(session), expected)
    assert np.array_equal(logits(module.load_lm_to_hf(session, blank_model(config))), logits(model))
    loaded = live_model(config)
    outcome = loaded.load_state_dict(gptmap.to_state_dict(session, config), strict=False)
    assert not outcome.unexpected_keys
    assert not set(outcome.missing_keys) & set(dict(loaded.named_parameters()))
    assert not [name for name in outcome.missing_keys if name.endswith("weight")]


@pytest.mark.parametrize(
    ("family", "class_name"),
    [("llama", "LlamaModel"), ("gptneox", "GPTNeoXModel"), ("t5", "T5Model"), ("bloom", "BloomModel")],
)
def test_a_bare_model_goes_in_and_comes_back(family, class_name):
    config = FAMILIES[family]
    module = getattr(gptmap, family)
    session = HostSession(config, tp=2, layout=f"{family}-model", dtype="float32")
    body = blank_model(config, class_name)
    gptmap.load_into(session, body)
    filled = module.load_to_hf(session, blank_model(config, class_name))
    assert all(map(torch.equal, filled.parameters(), body.parameters()))


@pytest.mark.parametrize(
    ("config", "execution", "words"),
    [
        (
            LLAMA,
            {"tensor_parallel": 4, "attention_tensor_parallel": 2},
            "attention_tensor_parallel is 2; the session has 4",
        ),
        (GPTNEOX, {"tensor_parallel": 2}, "tensor_parallel is 2; the session has 4"),
    ],
)
def test_the_drop_in_checks_the_degrees(config, execution, words):
    with pytest.raises(GptmapError, match=words):
        gptmap.llama.hf_mapping_TP({"execution": execution}, HostSession(config, tp=4), live_model(config))


def test_the_attention_degree(convert):
    source = write_model(Path("llama"), LLAMA)
    assert_refused("to-ipu", source, "--tp", 8, saying=["4 key-value heads", "fit: 1, 2, 4.", "--attention-tp 4"])
    assert_refused(
        "to-ipu", source, "--tp", 16, "--attention-tp", 4, saying=["88 feed-forward units", "1, 2, 4, 8, 11"]
    )
    assert_refused("to-ipu", source, "--tp", 8, "--attention-tp", 6, saying="Values that fit: 1, 2, 4.")
    assert_refused("to-ipu", source, "--tp", 2, "--attention-tp", 4, saying="Values that fit: 1, 2.")
    assert_refused(
        "to-ipu", write_model(Path("t5"), T5), "--tp", 2, "--attention-tp", 1, saying="Leave out --attention-tp"
    )
    checkpoint = convert(source, tp=8, attention_tp=2)
    assert gptmap.inspect(checkpoint).tp == 8
    assert gptmap.inspect(checkpoint).attention_tp == 2
    assert files(convert(checkpoint, gptmap.reshard, tp=4)) == files(convert(source, tp=4))
    assert files(convert(checkpoint, gptmap.reshard)) == files(checkpoint)
    session = HostSession(LLAMA, tp=8, attention_tp=2)
    gptmap.load_into(session, source)
    assert_same(session_arrays(session), variables(checkpoint))


def test_padding_of_a_head_that_the_graph_cuts_off(convert):
    mean = mean_of(weights(LLAMA)["lm_head.weight"])
    assert not head_rows(variables(converted(convert, LLAMA, tp=4, pad_rows="zero")))[131:].any()
    session = HostSession(LLAMA, tp=4, vocab_size=141)
    application = {"model": {"embedding": {"vocab_size": 141}}}
    mapping = gptmap.llama.hf_mapping_lm_tp(application, session, write_model(Path("llama"), LLAMA))
    arrays = {variable.name: array for variable, array in mapping.items()}
    assert (head_rows(arrays)[131:] == mean).all()
    assert not arrays["fwd.transformer.embeddings.word.weight"].reshape(-1, 64)[131:].any()


def test_t5_and_bloom_can_choose_any_padding_and_need_the_padded_vocabulary(convert):
    t5 = {**T5, "vocab_size": 129}
    bloom = {**BLOOM, "vocab_size": 131}
    with pytest.warns(GptmapWarning, match="vocab_size to 132"):
        found = variables(converted(convert, t5, tp=4))
    assert (head_rows(found)[129:] == mean_of(weights(t5)["lm_head.weight"])).all()
    assert not found["fwd.transformer.embeddings.word.weight"].reshape(-1, 64)[129:].any()
    with pytest.warns(GptmapWarning, match="vocab_size to 160"):
        found = variables(converted(convert, bloom))
    rows = np.concatenate([found[f"transformer.embedding.weight_{half}"] for half in (1, 2)], axis=-1).reshape(-1, 64)
    assert (rows[131:] == mean_of(weights(bloom)["transformer.word_embeddings.weight"])).all()
    assert (
        not variables(converted(convert, bloom, layout="bloom-model"))["embedding.weight_1"].reshape(-1, 32)[131:].any()
    )


@pytest.mark.every_stack
@pytest.mark.parametrize(("base", "head"), [(LLAMA, "lm_head.weight"), (GPTNEOX, "embed_out.weight")])
def test_a_tied_model_stays_tied_until_its_head_differs(convert, base, head):
    config = {**base, "tie_word_embeddings": True}
    checkpoint = converted(convert, config)
    folder = convert(checkpoint, gptmap.to_hf)
    assert_same(exported(folder), rounded(weights(config)))
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is True
    trained = variables(checkpoint)[HEAD]
    trained[-1, -1, 0] += 1
    put_variable(checkpoint, HEAD, trained)
    folder = convert(checkpoint, gptmap.to_hf)
    assert np.array_equal(exported(folder)[head], head_rows({HEAD: trained})[:131])
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False

    model = gptmap.llama.load_lm_to_hf(HostSession.from_arrays(variables(checkpoint)), blank_model(config))
    assert not model.config.tie_word_embeddings
    assert np.array_equal(logits(model), logits(folder))
    session = HostSession.from_arrays(variables(converted(convert, config)))
    model = gptmap.llama.load_lm_to_hf(session, blank_model(config))
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight


def test_a_new_tied_model_is_tied(convert):
    config = {**LLAMA, "tie_word_embeddings": True}
    assert sorted(exported(convert(convert(config, gptmap.init, tp=2), gptmap.to_hf))) == sorted(weights(config))


def test_t5s_encoder_has_zeros_for_cross_attention(convert):
    arrays = {
        name: np.full_like(x, np.nan) for name, x in session_arrays(HostSession(T5, tp=2, optimizer=True)).items()
    }
    session = HostSession.from_arrays(arrays)
    model = live_model(T5)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        optimizer.state[parameter] = {"step": 9, "exp_avg": 2 * parameter.data, "exp_avg_sq": 4 * parameter.data}
    gptmap.load_into(session, model, optimizer=optimizer)
    found = session_arrays(session)
    exact = variables(converted(convert, T5, dtype="float32"))
    for name, weight in exact.items():
        moments = name.replace("fwd.", "optim.")
        assert np.array_equal(found[f"{moments}.first_order"], 2 * weight), name
        assert found[f"{moments}.step"] == 9
        assert weight.any() != ("encoder." in name and ("cross_attention" in name or "ln_2" in name))
        assert np.array_equal(found[name], weight.astype(np.float16))


@pytest.mark.parametrize("config", [LLAMA, GPTNEOX, BLOOM], ids=lambda config: config["model_type"])
def test_only_applications_that_train_have_optimizer_state(convert, config):
    source = write_model(Path("model"), config)
    assert_refused("to-ipu", source, "--tp", 2, "--optimizer", "fresh", saying="does not train")
    assert_refused("init", source, "--tp", 2, "--optimizer", "fresh", saying="does not train")
    assert_refused("to-hf", convert(source, tp=2), "--optimizer", saying="does not train")
    with pytest.raises(GptmapError, match="does not train"):
        HostSession(config, optimizer=True)


def test_blooms_constants_follow_the_sequence_length(convert):
    checkpoint = converted(convert, BLOOM, sequence_length=3)
    found = variables(checkpoint)
    assert found["transformer.decoder.1.attention.alibi"].reshape(4, 3)[:, 2].tolist() == [
        2 / 4**n for n in range(1, 5)
    ]
    assert found["transformer.decoder.1.attention.causal_mask"].tolist() == [[0, -1e4, -1e4], [0, 0, -1e4], [0, 0, 0]]
    blank = session_arrays(HostSession(BLOOM, tp=2, sequence_length=3))
    constants = [name for name in found if name.endswith(("alibi", "causal_mask", "offset"))]
    assert_same({name: blank[name] for name in constants}, {name: found[name] for name in constants})
    (checkpoint / "gptmap.json").unlink()
    assert gptmap.inspect(convert(checkpoint, gptmap.reshard, tp=4, config=BLOOM)).sequence_length == 3
    assert files(convert(checkpoint, gptmap.reshard, config=BLOOM, sequence_length=5)) == files(
        converted(convert, BLOOM, sequence_length=5)
    )
    assert_refused("to-ipu", write_model(Path("t5"), T5), "--tp", 2, "--sequence-length", 3, saying="No T5")


def test_blooms_second_degree_must_leave_two_halves():
    source = write_model(Path("bloom"), BLOOM)
    assert_refused("to-ipu", source, "--tp", 2, "--tp2", 64, saying="fit: 1, 2, 4, 8, 16, 32.")
    succeeds("to-ipu", source, "out", "--tp", 2, "--tp2", 32, "--sequence-length", 2)


def test_blooms_mapped_files(convert):
    source = write_model(Path("bloom"), BLOOM)
    options = {"tp": 4, "tp2": 2, "sequence_length": 24}
    mapped = convert(source, memmap=True, **options)
    expected = variables(convert(source, **options))
    contents = {name: content for name, content in files(mapped).items() if name.endswith(".npy")}
    assert contents == {name.replace("transformer.", "") + ".npy": array.tobytes() for name, array in expected.items()}
    assert_same(variables(convert(mapped, gptmap.reshard)), expected)
    (mapped / "gptmap.json").unlink()
    assert_same(variables(convert(mapped, gptmap.reshard, config=source, from_tp=4, from_tp2=2)), expected)
    assert_refused("to-ipu", source, "--tp", 2, "--memmap", "--layout", "bloom-model", saying="bloom-lm")


@pytest.mark.parametrize("family", NEWER)
def test_a_state_may_have_fwd_or_lack_it(convert, family):
    config = FAMILIES[family]
    arrays = variables(converted(convert, config))
    other = {name[4:] if name.startswith("fwd.") else f"fwd.{name}": array for name, array in arrays.items()}
    assert_same(
        exported(convert(HostSession.from_arrays(other), gptmap.to_hf, config=config)), rounded(weights(config))
    )
