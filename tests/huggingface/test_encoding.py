"""Token ids are transformers' own, on the IPU hosts' older releases too."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

import gptmap
from gptmap import GptmapError
from gptmap.architectures import parse_config
from gptmap.formats.tokenizer_files import tokenizer_files_in
from gptmap.huggingface import encoding
from gptmap.huggingface.tokenizer import read_tokenizer
from gptmap.version import installed_release

from families import GPT2, LLAMA, T5
from support import write_model, write_tokenizer

TEXT = "the ferry left  the harbour in 1851,\n\tand the deck was wet. "
IS_OLD = installed_release("tokenizers") < (0, 19)
FLAGS = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}


def codec_of(folder, config=GPT2):
    return encoding.load_codec(tokenizer_files_in(Path(folder)), parse_config(config, "The config"))


def edit(file, **changes):
    old = json.loads(file.read_text("utf-8-sig")) if file.exists() else {}
    file.write_text(json.dumps({**old, **changes}), "utf-8-sig")


@pytest.fixture
def model():
    return write_tokenizer(write_model(Path("model"), {**GPT2, "vocab_size": 260}))


@pytest.fixture
def saved_by_release_5():
    """A Llama tokenizer as transformers 5 saves it, which adds no start token."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁▁", "▁ab"]
    description = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": tokens[number], **FLAGS} for number in range(3)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {
            "type": "BPE",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": [["▁", "▁"], ["▁", "a"], ["▁a", "b"]],
        },
    }
    folder = Path("tokenizer")
    folder.mkdir()
    edit(folder / "tokenizer.json", **description)
    settings = {"tokenizer_class": "LlamaTokenizer", "backend": "tokenizers", "extra_special_tokens": ["<s>"]}
    edit(folder / "tokenizer_config.json", **settings)
    return folder


@pytest.mark.parametrize(
    ("settings", "text", "ids"),
    [
        ({"add_prefix_space": True}, "a", [220, 64]),
        ({"added_tokens_decoder": {"257": {"content": "<new>", **FLAGS}}}, "a<new>", [64, 257]),
        ({"eos_token": "!"}, "a!", [64, 0]),
    ],
)
def test_a_tokenizers_settings_are_obeyed_and_compared(model, settings, text, ids):
    other = Path(shutil.copytree(model, "other"))
    edit(other / "tokenizer_config.json", **settings)
    assert codec_of(other).encode(text) == ids
    assert not gptmap.diff(model, other).equal


def test_a_tokenizer_equals_its_copy_that_was_saved_again(model, convert):
    other = Path(shutil.copytree(model, "other"))
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(other)
    (other / "vocab.json").unlink()
    assert gptmap.diff(model, other).equal
    assert gptmap.verify(convert(other, tp=2), model).passed


def test_what_release_5_saved_has_its_ids_everywhere(saved_by_release_5):
    codec = codec_of(saved_by_release_5, LLAMA)
    assert codec.encode("ab  b a") == [8, 7, 5, 6]
    assert codec.encode(" ab") == [8]
    assert codec.decode([8, 2, 6, 99]) == "ab a"
    if IS_OLD:
        with pytest.raises(GptmapError, match=r"tokenizers 0\.19"):
            codec.encode("a</s>a")
    else:
        assert codec.encode("a</s>a") == [6, 2, 4]


def test_a_setting_that_an_older_release_would_ignore_is_refused(saved_by_release_5, monkeypatch):
    file = saved_by_release_5 / "tokenizer.json"
    edit(file, model={**json.loads(file.read_text("utf-8-sig"))["model"], "ignore_merges": True})
    monkeypatch.setattr(tokenizers, "__version__", "0.13.3")
    with pytest.raises(GptmapError, match=r"ignore_merges needs tokenizers 0\.19"):
        codec_of(saved_by_release_5, LLAMA)


def test_a_class_that_the_release_lacks_leaves_tokenizer_json_to_speak(model):
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(model)
    code = {"AutoTokenizer": ["own.Tokenizer", None]}
    edit(model / "tokenizer_config.json", tokenizer_class="FutureTokenizer", auto_map=code)
    assert codec_of(model).encode("ab") == [64, 65]


def test_a_class_that_finds_none_of_its_files_is_refused_and_not_empty(model):
    edit(model / "tokenizer_config.json", tokenizer_class="T5Tokenizer")
    with pytest.raises(GptmapError, match="cannot be read"):
        codec_of(model)


def test_a_sentencepiece_model_alone_ends_a_text_as_t5_does(monkeypatch):
    sentencepiece = pytest.importorskip("sentencepiece")
    with open("spiece.model", "wb") as file:
        options = {"vocab_size": 9, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a b c"]), model_writer=file, hard_vocab_limit=False, **options
        )
    pieces = sentencepiece.SentencePieceProcessor(model_file="spiece.model").encode("a cab")
    assert codec_of(".", T5).encode("a cab") == [*pieces, 1]
    Path("spiece.model").write_text("damaged")
    monkeypatch.setattr(encoding, "find_spec", lambda name: None)
    with pytest.raises(GptmapError, match="pip install sentencepiece"):
        codec_of(".", T5)


@pytest.mark.hub
@pytest.mark.every_stack
@pytest.mark.parametrize(("name", "config"), [("google/flan-t5-small", T5), ("distilbert/distilgpt2", GPT2)])
def test_a_stream_has_the_ids_of_the_whole_text(name, config):
    codec = encoding.load_codec(read_tokenizer(name), parse_config(config, "The config"))
    text = TEXT * 90 + "東京の天気は晴れです。" * 300 + " " * 2000 + "=" * 2001 + TEXT
    batches = list(codec.encode_stream(text[start : start + 700] for start in range(0, len(text), 700)))
    assert [token for batch in batches for token in batch] == codec.encode(text)
    assert len(batches) > 8
