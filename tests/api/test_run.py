"""`run` gives transformers' loss, text and scores from the shards alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gptmap
from gptmap import GptmapError, HostSession
from gptmap.architectures import parse_config
from gptmap.formats.tokenizer_files import tokenizer_files_in
from gptmap.huggingface.encoding import TextCodec, load_codec

from families import CLASSIFIER, FAMILIES, GPT2, LLAMA, weights
from support import cli, live_model, succeeds, write_model, write_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The QKV bias of", "ignore:The stock BLOOM graph cannot be built")
TEXT = "The ferry left the harbour a little after six, while the boats were unloading.\nIt rained."
BYTES = {"vocab_size": 260, "eos_token_id": 256}


def codec_of(folder, config=GPT2):
    return load_codec(tokenizer_files_in(folder), parse_config(config, "The config"))


def prepared(config, tensors=None):
    source = write_tokenizer(write_model(Path("model"), config, tensors))
    Path("text.txt").write_text(TEXT, encoding="utf-8-sig")
    return source, codec_of(source, config)


@pytest.mark.parametrize("resident", [0, 2**20])
@pytest.mark.parametrize(
    ("family", "options"),
    [*((name, {}) for name in FAMILIES if name != "t5"), ("gpt2", {"tp2": 2}), ("bloom", {"tp2": 2})],
)
def test_the_loss_covers_the_whole_text(family, options, resident, convert, monkeypatch):
    monkeypatch.setattr("gptmap.api.run.RESIDENT_BYTES", resident)
    monkeypatch.setattr("gptmap.api.run.HEAD_TOKENS", 7)
    monkeypatch.setattr("gptmap.api.run.PART_CHARACTERS", 11)
    monkeypatch.setattr("gptmap.huggingface.encoding.CONTEXT_CHARACTERS", 4)
    config = {**FAMILIES[family], **BYTES}
    (source, codec) = prepared(config)
    model = live_model(config)
    windows = [window[None] for window in torch.tensor(codec.encode(TEXT)).split(32)]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in windows)
    result = gptmap.run(convert(source, tp=2, dtype="float32", **options), text="text.txt", sequence_length=32)
    assert result.tokens == len(TEXT)
    assert result.float16_peaks == ()
    assert result.loss == pytest.approx(total / (len(TEXT) - len(windows)), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_greedy_text_is_transformers(family, convert):
    config = {**FAMILIES[family], **BYTES}
    (source, codec) = prepared(config)
    model = live_model(config)
    ids = torch.tensor([codec.encode("A cat")])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, pad_token_id=0)[0].tolist()
    checkpoint = convert(source, tp=4, dtype="float32")
    result = json.loads(succeeds("run", checkpoint, "--prompt", "A cat", "--max-new-tokens", 6, "--json").out)
    assert result["text"] == codec.decode(output[1 if family == "t5" else 5 :])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": ["a"]}, "not a list"),
        ({"prompt": "caf\udce9"}, "UTF-8"),
        ({"text": "Once upon"}, "in a list"),
        ({"text": [7]}, "not a int"),
        ({"text": []}, "neither"),
    ],
)
def test_what_is_no_text(options, words):
    with pytest.raises(GptmapError, match=words):
        gptmap.run("checkpoint", **options)


def test_a_classifier_passes_over_padding_at_the_end_and_refuses_an_empty_line(convert):
    config = {**CLASSIFIER, "vocab_size": 257, "pad_token_id": 256}
    checkpoint = convert(prepared(config)[0], tp=2, dtype="float32")
    expected = live_model(config)(torch.tensor([[64, 65, 256]])).logits.softmax(-1)[0].tolist()
    (scores,) = gptmap.run(checkpoint, prompt="ab<|endoftext|>").scores
    assert list(scores.values()) == pytest.approx(expected, abs=1e-5)
    Path("text.txt").write_text("a\n\nb\n")
    with pytest.raises(GptmapError, match="Line 2 is empty"):
        gptmap.run(checkpoint, text="text.txt", progress=lambda *_: pytest.fail("a line was classified"))


def test_a_classifier_scores_each_line(convert):
    config = {**CLASSIFIER, "vocab_size": 260, "pad_token_id": 257}
    (source, codec) = prepared(config)
    model = live_model(config)
    Path("lines.txt").write_bytes(b"good\r\nso\tbad\r\n")
    inputs = [[*codec.encode("good"), 259], [*codec.encode("so"), 258, *codec.encode("bad"), 259]]
    scores = gptmap.run(convert(source, tp=2, dtype="float32"), text="lines.txt").scores
    for found, ids in zip(scores, inputs):
        expected = model(torch.tensor([ids])).logits[0].softmax(0).tolist()
        assert list(found.values()) == pytest.approx(expected, abs=1e-5)
    assert [list(found) for found in scores] == [["LABEL_0", "LABEL_1", "LABEL_2"]] * 2


def test_an_overflow_is_status_1(convert):
    config = {**LLAMA, **BYTES}
    tensors = weights(config)
    tensors["model.layers.1.mlp.down_proj.weight"] *= 1e5
    result = cli("run", convert(prepared(config, tensors)[0], tp=2, allow_overflow=True), "--text", "text.txt")
    assert result.status == 1
    assert "first in layer 1" in result.out


def test_a_session_runs_and_no_torch_is_needed(convert):
    config = {**GPT2, **BYTES}
    source, _ = prepared(config)
    session = HostSession(config, tp=2)
    checkpoint = convert(source, tp=2)
    gptmap.load_into(session, source)
    text = gptmap.run(session, prompt="Hi", config=config, tokenizer=source).text
    without_torch = "import sys; sys.modules['torch'] = None"
    program = f"{without_torch}; import gptmap; print(ascii(gptmap.run({str(checkpoint)!r}, prompt='Hi').text))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == f"{text!a}\n"
    assert "torch" not in done.stderr.lower()


@pytest.mark.parametrize(
    ("family", "form", "options", "words"),
    [
        ("gpt2", {}, {}, "Give either"),
        ("gpt2", {}, {"prompt": ""}, "no tokens"),
        ("gpt2", {}, {"prompt": TEXT}, "40 positions"),
        ("gpt2", {}, {"text": "text.txt", "sequence_length": 41}, "40 positions"),
        ("llama", {}, {"prompt": "A", "max_new_tokens": 10**7}, "40 positions"),
        ("gptneox", {}, {"text": "text.txt", "sequence_length": 41}, "40 positions"),
        ("t5", {}, {"prompt": "A", "max_new_tokens": 10**7}, "positions"),
        ("gptj", {"layout": "gptj-model"}, {"prompt": "A"}, "no head"),
        ("t5", {}, {"text": "text.txt"}, "prompt="),
    ],
)
def test_refusals(family, form, options, words, convert):
    checkpoint = convert(prepared({**FAMILIES[family], **BYTES})[0], tp=2, **form)
    with pytest.raises(GptmapError, match=words):
        gptmap.run(checkpoint, **options)


def test_a_list_of_texts_is_measured_as_their_files_are(convert):
    checkpoint = convert(prepared({**GPT2, **BYTES})[0], tp=2)
    of_file = gptmap.run(checkpoint, text="text.txt")
    of_list = gptmap.run(checkpoint, text=[TEXT, TEXT])
    assert of_list.loss == pytest.approx(of_file.loss)
    assert of_list.tokens == 2 * of_file.tokens


@pytest.mark.any_stack
def test_a_long_text_is_not_encoded_at_once(convert, monkeypatch):
    checkpoint = convert(prepared({**GPT2, **BYTES})[0], tp=2)
    Path("long.txt").write_text(TEXT * 2000)
    encode = TextCodec.encode
    lengths = []
    monkeypatch.setattr(
        TextCodec, "encode", lambda *own, **options: lengths.append(len(own[1])) or encode(*own, **options)
    )

    def stop(done, total):
        if done > 2**15:
            raise InterruptedError

    with pytest.raises(GptmapError):
        gptmap.run(checkpoint, text="long.txt", progress=stop)
    assert 2**13 < max(lengths) < 2**15


def test_generation_settings_are_obeyed_or_named(convert):
    config = {**FAMILIES["t5"], **BYTES}
    source, codec = prepared(config)
    (source / "generation_config.json").write_text('{"decoder_start_token_id": 5, "repetition_penalty": 1.3}')
    ids = torch.tensor([codec.encode("A cat")])
    expected = live_model(config).generate(ids, max_new_tokens=6, decoder_start_token_id=5)[0, 1:]
    with pytest.warns(gptmap.GptmapWarning, match=r"repetition_penalty = 1\.3"):
        result = gptmap.run(convert(source, tp=2, dtype="float32"), prompt="A cat", max_new_tokens=6)
    assert result.text == codec.decode(expected.tolist())


def test_a_continuation_stays_as_it_is_and_a_cell_on_one_line():
    text = "if x:\n\treturn 10\u00a0km \U0001f469\u200d\U0001f52c"
    assert str(gptmap.Run("gptj-lm", 1, text=f"{text}\x1b[2J")).endswith(f"{text}\\x1b[2J")
    assert str(gptmap.Run("gpt2", 1, scores=({"good\n": 1.0},))).splitlines()[-2:] == ["line  good\\n", "1     1.0000"]
