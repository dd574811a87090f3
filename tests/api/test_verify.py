"""Each way of being wrong, beside the right mapping."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
from gptmap import GptmapError, HostSession

from support import (
    GPT2,
    GPTJ,
    WTE,
    application,
    cli,
    live_model,
    put_variable,
    session_arrays,
    weights,
    write_model,
    write_tokenizer,
)

LAYER = "transformer.decoder.1."
QKV = f"{LAYER}attention.heads.qkv.weight"


def verified(config, spoil, **options):
    session = HostSession(config, **{"tp": 4, **options})
    gptmap.load_into(session, weights(config), config=config)
    assert gptmap.verify(session, weights(config), config=config).passed
    arrays = {name.replace("fwd.", "", name.startswith("fwd.")): x for name, x in session_arrays(session).items()}
    spoil(arrays)
    result = gptmap.verify(HostSession.from_arrays(arrays), weights(config), config=config)
    assert not result.passed
    assert not bool(result)
    return result


def split_without_regard_to_heads(arrays):
    fused = np.hstack([np.hstack(list(third)) for third in np.split(arrays[QKV], 3, axis=-1)])
    arrays[QKV] = np.stack(np.split(fused, 4, axis=-1))


def swap_q_and_k(arrays):
    query, key, value = np.split(arrays[QKV], 3, axis=-1)
    arrays[QKV] = np.concatenate([key, query, value], axis=-1)


def swap_layer_norms(arrays):
    for kind in ("weight", "bias"):
        first = f"{LAYER}attention.ln_1.{kind}"
        second = f"{LAYER}feed_forward.ln_2.{kind}"
        arrays[first], arrays[second] = arrays[second], arrays[first]


def transpose_the_square_matrix(arrays):
    name = f"{LAYER}attention.output.weight"
    arrays[name] = arrays[name].reshape(64, 64).T.reshape(4, 16, 64)


def swap_two_shards_of_a_bias(arrays):
    name = f"{LAYER}feed_forward.intermediate.bias"
    arrays[name] = arrays[name][[1, 0, 2, 3]]


FAULTS = [split_without_regard_to_heads, swap_q_and_k, transpose_the_square_matrix, swap_two_shards_of_a_bias]


@pytest.mark.parametrize(
    ("config", "spoil"), [(c, f) for c in (GPT2, GPTJ) for f in FAULTS] + [(GPT2, swap_layer_norms)]
)
def test_the_gate_names_the_wrong_layer(config, spoil):
    result = verified({**config, "n_layer": 3}, spoil)
    assert result.first_divergent_layer == 1
    assert [error > result.tolerance for error in result.layer_errors] == [False, True, False]


def test_layers_ordered_as_text():
    def spoil(arrays):
        right = dict(arrays)
        for place, layer in enumerate(sorted(map(str, range(11)))):
            own = {name: x for name, x in right.items() if f"decoder.{layer}." in name}
            arrays.update({name.replace(f"decoder.{layer}.", f"decoder.{place}."): x for name, x in own.items()})

    assert verified({**GPT2, "n_layer": 11}, spoil).first_divergent_layer == 2


@pytest.mark.parametrize(
    ("config", "layout", "name", "words"),
    [
        (GPT2, "gpt2-generation", "transformer.embeddings.positional.offset", "offsets"),
        (GPT2, "gpt2-pretraining", "head.loss.fwd.word_offset", "word_offset"),
        (GPT2, "gpt2-generation", "transformer.embeddings.word.weight", "row 48"),
        (GPT2, "gpt2-model", "ln_f.bias", "ln_f.bias"),
        (GPT2, "gpt2-generation", QKV, "Layer 1"),
        (GPTJ, "gptj-lm", "lm_head.head.weight", "row 33"),
        (GPTJ, "gptj-lm", "lm_head.head.bias", "lm_head.bias"),
    ],
)
def test_one_changed_bit(config, layout, name, words):
    def spoil(arrays):
        array = arrays[name].view(np.uint16)
        array.reshape(-1)[array[0].size] ^= 1  # the second shard's first value

    assert words in " ".join(verified(config, spoil, layout=layout).failures)


def test_nan_fails():
    assert verified(GPT2, lambda arrays: arrays[QKV].fill(np.nan)).first_divergent_layer == 1


def test_two_swapped_replicas_of_a_2d_mesh():
    def spoil(arrays):
        name = "decoder.1.attention.output.weight"
        arrays[name] = arrays[name][[0, 2, 1, 3]]

    with pytest.warns(gptmap.GptmapWarning, match="QKV bias"):
        assert verified(GPT2, spoil, tp=2, tp2=2).first_divergent_layer == 1


@pytest.mark.parametrize("name", [QKV, "lm_head.head.weight"])
@pytest.mark.parametrize("dim", [-1, 0])
def test_a_wrong_code(name, dim):
    def spoil(arrays):
        arrays[f"{name}_compressed"][1, 0, 0, 0] ^= 0x2000

    assert "quantisation step" in verified(GPTJ, spoil, quantize_group=16, quantize_dim=dim).failures[0]


def test_zero_padding_fails_pretraining_where_logits_are_low(convert):
    tensors = weights(GPT2)
    tensors[WTE][:, 0] = 1
    tensors["transformer.ln_f.bias"][0] = -30
    options = {"config": GPT2, "layout": "gpt2-pretraining", "tp": 4}
    assert gptmap.verify(convert(tensors, **options), tensors, config=GPT2).passed
    result = gptmap.verify(convert(tensors, pad_rows="zero", **options), tensors, config=GPT2)
    assert result.padded_loss > result.checkpoint_loss + 20
    assert 'pad_rows="mean"' in result.failures[0]


@pytest.mark.filterwarnings("ignore:The session has more embedding rows")
def test_a_larger_generation_session_needs_mean_rows_only_where_it_can_choose():
    model = live_model(GPT2)
    session = HostSession(GPT2, tp=4, vocab_size=200, layout="gpt2-generation")
    model.transformer.wte.weight.data[:, 0] = 1
    model.transformer.ln_f.bias.data[0] = -30
    for pad_rows in (None, "zero"):
        mapping = gptmap.gpt2.hf_mapping_lm_tp(application(GPT2, vocab=200), session, model, pad_rows=pad_rows)
        session.write_variables_data(mapping)
        assert ["choose padding" in fault for fault in gptmap.verify(session, model).failures] == [True] * bool(
            pad_rows
        )


def test_float32_that_has_been_float16_is_named(gpt2, convert):
    widened = convert(convert(gpt2, tp=2), gptmap.reshard, tp=2, dtype="float32")
    assert "through float16" in gptmap.verify(widened, gpt2).failures[0]


def test_figures_are_those_of_transformers(convert):
    result = gptmap.verify(convert(weights(GPTJ), config=GPTJ, tp=2), live_model(GPTJ))
    ids = torch.from_numpy(np.random.RandomState(0).randint(132, size=(1, 40)))
    model = live_model(GPTJ)
    exact = model(ids, labels=ids)
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    halved = model(ids, labels=ids)
    assert result.source_loss == pytest.approx(exact.loss.item(), abs=1e-5)
    assert result.checkpoint_loss == pytest.approx(halved.loss.item(), abs=1e-5)
    assert result.rounding_logit_error == pytest.approx((exact.logits - halved.logits).abs().max().item(), abs=1e-5)


def test_what_the_source_lacks_is_skipped_aloud(gpt2, convert):
    result = gptmap.verify(convert(gpt2, tp=2, layout="gpt2-classification"), gpt2)
    assert result.passed
    assert ["PAD" in note for note in result.notes] == [True, False]
    assert "score head" in result.notes[1]


def test_exit_statuses_and_json(gpt2, gptj, convert):
    checkpoint = convert(gpt2, tp=2)
    passing = cli("verify", checkpoint, gpt2)
    assert passing.status == 0
    assert passing.out.splitlines()[-1] == "PASS"
    put_variable(checkpoint, f"{LAYER}attention.bias", np.full(64, np.nan, np.float16))
    failing = cli("verify", checkpoint, gpt2, "--json")
    report = json.loads(failing.out)
    assert failing.status == 1
    assert report["first_divergent_layer"] == 1
    assert report["layer_errors"][1] is None
    assert cli("verify", checkpoint, gptj).status == cli("verify", gpt2, checkpoint).status == 2


def test_text(gpt2, convert):
    source = write_tokenizer(write_model(Path("bytes"), {**GPT2, "vocab_size": 257}))
    checkpoint = convert(source, tp=2)
    text = Path("text.txt")
    text.write_text("naïve", encoding="utf-8-sig")
    assert gptmap.verify(checkpoint, source, text=text).tokens == 6
    assert "English" in gptmap.verify(checkpoint, source).token_source
    with pytest.raises(GptmapError, match="tokenizer"):
        gptmap.verify(convert(gpt2, tp=2), gpt2, text=text)
    text.write_text("naïve", encoding="latin-1")
    with pytest.raises(GptmapError, match="UTF-8"):
        gptmap.verify(checkpoint, source, text=text)


def test_a_tokenizer_in_one_file_and_one_that_cannot_be_read(convert):
    from tokenizers import ByteLevelBPETokenizer

    source = write_tokenizer(write_model(Path("bytes"), {**GPT2, "vocab_size": 257}))
    checkpoint = convert(source, tp=2)
    text = Path("text")
    text.write_text("seven b")
    pair = [source / "vocab.json", source / "merges.txt"]
    tokenizer = ByteLevelBPETokenizer(*map(str, pair))
    tokenizer.enable_padding(length=30)
    (source / "tokenizer.json").write_text("{")
    for path in pair:
        path.unlink()
    assert "cannot be read" in gptmap.verify(checkpoint, source).token_source
    with pytest.raises(GptmapError, match=r"tokenizer\.json is not valid JSON"):
        gptmap.verify(checkpoint, source, text=text)
    tokenizer.save(str(source / "tokenizer.json"))
    assert gptmap.verify(checkpoint, source, text=text).tokens == 7
