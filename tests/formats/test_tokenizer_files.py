"""What a model has beside its weights, out to the IPU and back."""

import json
from pathlib import Path

import pytest
import transformers

import gptmap
from gptmap import GptmapWarning

from families import CLASSIFIER, FAMILIES, GPT2, LLAMA, weights
from sources import ATTENTIONS, each_family, lora_pair, write_adapter
from support import assert_refused, exported, files, write_model, write_tokenizer

COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("vocab.txt", "vocab.json", "tekken.json", "spiece.model", "chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/tools.jinja", "generation_config.json"),
)
OWN_PAD = {**CLASSIFIER, "vocab_size": 257, "pad_token_id": 256}


def round_trip(source):
    first = gptmap.to_ipu(source, "two", tp=2, sync=False).path
    second = gptmap.reshard(first, "four", tp=4, sync=False).path
    return gptmap.to_hf(second, "back", sync=False).path


def document(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@each_family
def test_companions_pass_byte_for_byte(family):
    folder = write_model(Path("model"), FAMILIES[family])
    (folder / "additional_chat_templates").mkdir()
    contents = {name: f'{{ "é" :"{name}"}}\r\n'.encode() for name in (*COMPANIONS, "README.md", "._vocab.model")}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    back = files(round_trip(folder))
    assert {name: back[name] for name in contents if name in back} == {name: contents[name] for name in COMPANIONS}


def test_auto_map_is_warned_of_and_not_exported():
    with pytest.warns(GptmapWarning, match="auto_map") as caught:
        back = round_trip(write_model(Path("model"), {**LLAMA, "auto_map": {"AutoModel": "own.Model"}}))
    assert sum("auto_map" in str(warning.message) for warning in caught) == 1
    assert "auto_map" not in document(back)


def test_a_trained_classifier_gains_three_rows_once_and_keeps_its_pad_token():
    folder = write_tokenizer(write_model(Path("model"), OWN_PAD))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<|endoftext|>"}))
    back = round_trip(folder)
    again = gptmap.to_hf(gptmap.to_ipu(back, "ipu", tp=2, sync=False).path, "again", sync=False).path
    assert files(again) == files(back)
    assert document(back)["vocab_size"] == 260
    assert document(back)["pad_token_id"] == 256
    assert document(back, "tokenizer_config.json")["pad_token"] == "<|endoftext|>"
    assert exported(back)["transformer.wte.weight"].shape == (260, 64)


@pytest.mark.parametrize(
    "labels",
    [{"id2label": {"2": 7, "0": "no", "1": "yes"}}, {"label2id": {"7": 2, "no": 0, "yes": 1}}],
    ids=["id2label", "label2id"],
)
def test_labels_travel_as_text(labels):
    config = document(round_trip(write_model(Path("model"), {**CLASSIFIER, **labels})))
    assert config["id2label"] == {"0": "no", "1": "yes", "2": "7"}
    assert config["label2id"] == {"no": 0, "yes": 1, "7": 2}


@pytest.mark.filterwarnings("ignore:id2label")
@pytest.mark.parametrize("labels", [{"1": "a", "2": "b", "3": "c"}, {"0": "a", "1": "b"}, ["a", "b", "c"]])
def test_labels_that_are_not_the_classes(labels):
    with pytest.warns(GptmapWarning, match="id2label"):
        back = round_trip(write_model(Path("model"), {**CLASSIFIER, "id2label": labels}))
    assert list(document(back)["id2label"].values()) == ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.mark.parametrize(
    ("file", "config", "vocab", "sections", "layout"),
    [
        ("inference.yml", GPT2, 131, {}, "gpt2-generation"),
        ("pretraining.yml", GPT2, 131, {"training": {"steps": 5}}, "gpt2-pretraining"),
        ("pretraining.yml", GPT2, 135, {"training": {"steps": 5}}, "gpt2-pretraining"),
        ("finetuning.yml", GPT2, 134, {"training": {"steps": 5}}, "gpt2-classification"),
        ("mnli_finetuning.yml", GPT2, 140, {"training": {"steps": 5}}, "gpt2-classification"),
        ("finetuning.yml", CLASSIFIER, 134, {"training": {"steps": 5}}, "gpt2-classification"),
        (
            "pretraining.yml",
            GPT2,
            131,
            {"training": {"steps": 5}, "execution": {"tensor_parallel_1": 2, "tensor_parallel_2": 2}},
            "gpt2-pretraining-2d",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The QKV bias of")
def test_the_layout_that_a_preset_chooses(file, config, vocab, sections, layout):
    embedding = {"vocab_size": vocab, "max_positional_length": 40}
    model = {"layers": 2, "hidden_size": 64, "sequence_length": 8, "attention": {"heads": 4}, "embedding": embedding}
    preset = {"model": model, "execution": {"tensor_parallel": 2}, **sections}
    Path(file).write_text(json.dumps({"release": {"small": preset}}))
    gptmap.to_ipu(weights(config), "out", config=config, app_config=file, preset="small", sync=False)
    assert gptmap.inspect("out").layout == layout


@pytest.mark.parametrize("roles", [{"eos_token": "!"}, {"eos_token": "!", "unk_token": "?"}])
def test_an_adapters_settings_win_over_the_base_models_files(convert, roles):
    base = write_tokenizer(write_model(Path("model"), LLAMA))
    (base / "chat_template.jinja").write_text("base")
    (base / "special_tokens_map.json").write_text(json.dumps(roles))
    adapter = write_adapter(lora_pair("llama", ATTENTIONS["llama"]))
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": "tuned", "eos_token": "<|endoftext|>"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    if "unk_token" in roles:
        assert_refused("to-ipu", base, "--tp", 2, "--adapter", adapter, saying="lacks its unk_token")
        return
    export = convert(convert(base, tp=2, adapter=adapter), gptmap.to_hf)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, config=transformers.GPT2Config())
    assert tokenizer.eos_token == "<|endoftext|>"
    assert tokenizer.init_kwargs["chat_template"] == "tuned"
