"""Models by id, against a Hub that is up, down, failing or silent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_api, hf_hub_download

import gptmap
from gptmap import GptmapError, GptmapWarning

from families import LLAMA, weights
from mock_hub import MockHub
from sources import ATTENTIONS, assert_clean, logical, lora_pair, save_torch, write_adapter, write_shards
from support import GPTMAP, assert_refused, assert_same, files, write_config, write_model

ID = "some/model"
LORA = "some/lora"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
each_outage = pytest.mark.parametrize("outage", ["down", "failing", "silent"])


def set_constants(monkeypatch, **values):
    """The client reads its environment once, and its older releases copy the values into each module."""
    modules = [module for name, module in sys.modules.items() if name.startswith("huggingface_hub.")]
    for module in modules:
        for key in values.keys() & vars(module).keys():
            monkeypatch.setattr(module, key, values[key])


def point_at(monkeypatch, url):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    set_constants(monkeypatch, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setenv("HF_ENDPOINT", url)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    server = MockHub()
    home = tmp_path_factory.mktemp("home")
    settings = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": False}
    settings.update(HF_HUB_DISABLE_TELEMETRY=True, HF_HUB_DISABLE_IMPLICIT_TOKEN=True)
    set_constants(monkeypatch, **settings)
    for key, value in {**settings, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(key, str(value))
    point_at(monkeypatch, server.url)
    monkeypatch.setattr("gptmap.huggingface.hub.RETRY_SECONDS", (0, 0))

    def fail(outage):
        server.state = outage
        server.requests = []
        set_constants(monkeypatch, HF_HUB_ETAG_TIMEOUT=0.3 if outage == "silent" else 10)
        point_at(monkeypatch, server.deaf_url if outage == "down" else server.url)

    server.fail = fail
    server.push(ID, write_model(Path("model"), LLAMA))
    yield server
    server.close()


def test_one_weight_format_and_the_companions_are_fetched(hub, convert):
    companions = ["tokenizer.model", "generation_config.json", "additional_chat_templates/tools.jinja"]
    Path("model/additional_chat_templates").mkdir()
    for name in [*companions, "pytorch_model.bin", "tf_model.h5", "README.md"]:
        Path("model", name).write_text(f'{{"file": "{name}"}}')
    hub.push(ID, Path("model"))
    assert files(convert(ID, tp=2)) == files(convert("model", tp=2))
    assert sorted(hub.sent) == sorted(["config.json", "model.safetensors", *companions])


def test_the_newest_commit_of_the_revision_wins_over_the_cache(hub, convert):
    assert_clean("llama", ID)
    first = hub.push(ID, Path("model"), "old")
    hub.push(ID, write_model(Path("newer"), LLAMA, {name: 2 * x for name, x in weights(LLAMA).items()}))
    assert_same(logical(ID), logical("newer"))
    for revision in ("old", first):
        assert files(convert(ID, tp=2, revision=revision)) == files(convert("model", tp=2))
    hub.fail("down")
    assert_same(logical(ID), logical("newer"))


@each_outage
@pytest.mark.parametrize("cached_by", ["gptmap", "hf_hub_download"])
def test_the_cache_stands_in_after_one_try(hub, outage, cached_by):
    if cached_by == "gptmap":
        logical(ID)
    else:
        hf_hub_download(ID, "config.json"), hf_hub_download(ID, "model.safetensors")
    hub.fail(outage)
    assert_clean("llama", ID)
    assert len(hub.requests) <= 1


def test_shards_that_transformers_cached(hub):
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    index = "model.safetensors.index.json"
    hub.push(ID, write_shards(Path("sharded"), LLAMA, SHARDS, index))
    cache = {"cache_dir": os.environ["HF_HUB_CACHE"]}
    cached_file(ID, "config.json", **cache)
    get_checkpoint_shard_files(ID, cached_file(ID, index, **cache), **cache)
    hub.fail("failing")
    assert_clean("llama", ID)


def test_a_cached_index_without_shards_does_not_hide_the_other_format(hub):
    folder = write_shards(Path("both"), LLAMA, SHARDS, "model.safetensors.index.json")
    save_torch(weights(LLAMA), folder / "pytorch_model.bin")
    hub.push(ID, folder)
    assert gptmap.inspect(ID).dtype == "float32"
    hf_hub_download(ID, "pytorch_model.bin")
    assert not set(SHARDS) & set(hub.sent)
    hub.fail("down")
    assert_clean("llama", ID)


@each_outage
@pytest.mark.parametrize("cached", [[], ["config.json"], ["model.safetensors"]])
def test_too_little_is_cached(hub, outage, cached):
    for name in cached:
        hf_hub_download(ID, name)
    hub.fail(outage)
    assert_refused("to-ipu", ID, "--tp", 2, saying=[ID, "cannot reach"])


def test_what_the_hub_refuses(hub):
    assert_refused("to-ipu", "some/modle", "--tp", 2, saying=["some/modle", "not found", "private"])
    logical(ID)
    assert_refused("to-ipu", ID, "--tp", 2, "--revision", "v9", saying=[ID, "no revision v9"])
    hub.push("some/gated", Path("model"))
    hub.gated.add("some/gated")
    assert_refused("to-ipu", "some/gated", "--tp", 2, saying=["some/gated", "gated on", "token"])


def test_another_architecture_or_format_is_refused_before_its_weights_are_fetched(hub):
    hub.push("some/bert", write_model(Path("bert"), {**LLAMA, "model_type": "bert"}, weights(LLAMA)))
    assert_refused("to-ipu", "some/bert", "--tp", 2, saying="'bert'")
    (write_config(Path("flax"), LLAMA) / "flax_model.msgpack").write_text("weights")
    hub.push("some/flax", Path("flax"))
    assert_refused("to-ipu", "some/flax", "--tp", 2, saying="some/flax holds a Flax model")
    assert set(hub.sent) == {"config.json"}


def test_inspect_states_no_dtype_that_it_has_not_read(hub):
    save_torch(weights(LLAMA), write_config(Path("torch"), LLAMA) / "pytorch_model.bin")
    hub.push(ID, Path("torch"))
    with pytest.warns(GptmapWarning, match="only torch files"):
        found = gptmap.inspect(ID)
    assert found.dtype is None
    assert found.bytes is None
    assert found.layers == 2
    assert hub.sent == ["config.json"]
    logical(ID)
    assert gptmap.inspect(ID).dtype == "float32"


def test_a_repository_without_a_config_takes_the_given_one(hub):
    Path("model/config.json").rename("model/.gitattributes")
    hub.push(ID, Path("model"))
    assert_clean("llama", ID, config=LLAMA)
    assert_refused("to-ipu", ID, "--tp", 2, saying="--config")


def test_an_adapter_and_its_base_by_id_share_one_wait(hub):
    hub.push(ID, Path("model"), "trained-on")
    hub.push(ID, write_model(Path("newer"), LLAMA, {name: 2 * x for name, x in weights(LLAMA).items()}))
    pair = lora_pair("llama", ATTENTIONS["llama"])
    hub.push(LORA, write_adapter(pair, base_model_name_or_path=ID, revision="trained-on"))
    assert gptmap.inspect(LORA).architecture == "llama"
    assert "model.safetensors" not in hub.sent
    assert_same(logical(ID, adapter=LORA), logical("newer", adapter="lora"))
    assert_same(logical(LORA), logical("model", adapter="lora"))
    hub.fail("silent")
    assert_same(logical(LORA, config=ID), logical("model", adapter="lora"))
    assert len(hub.requests) <= 1


def test_an_adapter_that_is_half_there(hub):
    hub.push(LORA, write_adapter(lora_pair("llama", ATTENTIONS["llama"]), base_model_name_or_path="some/gone"))
    hf_hub_download(LORA, "adapter_config.json")
    hub.fail("failing")
    with pytest.raises(GptmapError, match="cannot reach"):
        logical(LORA)
    hub.fail("up")
    assert_refused("to-ipu", LORA, "--tp", 2, saying=["some/gone", "not found", f"--adapter {LORA}"])


def test_a_piped_standard_error_gets_nothing_of_the_clients(hub):
    def run(out):
        command = [*GPTMAP, "to-ipu", ID, out, "--tp", "2"]
        finished = subprocess.run(command, capture_output=True, text=True)
        return finished.returncode, finished.stderr

    assert run("fetched") == (0, "")
    hub.fail("failing")
    assert run("cached") == (0, "")


def test_the_newest_commit_converts_while_only_the_api_is_limited(hub):
    hub.trouble = "^/api/", 429
    assert_clean("llama", ID)
    hub.push(ID, write_model(Path("newer"), LLAMA, {name: 2 * x for name, x in weights(LLAMA).items()}))
    assert_same(logical(ID), logical("newer"))


def test_a_refusal_has_the_hubs_own_reason(hub):
    hub.trouble = "/resolve/", 403, {"X-Error-Message": "Enable it in your fine-grained token."}
    assert_refused("to-ipu", ID, "--tp", 2, saying=[f"{ID} is no local path, and the Hub refuses", "fine-grained"])


def test_a_header_that_never_comes_is_given_up(hub, monkeypatch):
    set_constants(monkeypatch, HF_HUB_ETAG_TIMEOUT=0.5)
    hub.trouble = (r"\.safetensors$",)
    with pytest.raises(GptmapError, match="cannot reach"):
        gptmap.inspect(ID)


@pytest.mark.parametrize("status", [503, 429, None])
@pytest.mark.parametrize("cached", [[], ["config.json"]])
def test_a_hiccup_is_tried_again(hub, status, cached):
    for name in cached:
        hf_hub_download(ID, name)
    hub.hiccups = [status, status]
    assert_clean("llama", ID)


def test_a_lasting_failure_gets_three_tries(hub):
    hub.fail("failing")
    assert_refused("to-ipu", "model", "--tp", 2, "--config", ID, saying=["cannot reach", "status 500"])
    assert len(hub.requests) == 3


@pytest.mark.parametrize("status", [402, 403])
def test_a_refusal_without_a_reason_is_no_outage(hub, status):
    hub.trouble = "/resolve/", status
    assert_refused("to-ipu", "runs/absent", "--tp", 2, saying=["no local path", f"status {status}. Check its spelling"])
    assert len(hub.requests) == 1


def test_nothing_is_asked_offline(hub, monkeypatch):
    set_constants(monkeypatch, HF_HUB_OFFLINE=True)
    assert_refused("to-ipu", ID, "--tp", 2, saying="HF_HUB_OFFLINE")
    assert not hub.requests


def test_a_damaged_header_on_the_hub_is_named(hub):
    Path("model/model.safetensors").write_bytes((2).to_bytes(8, "little") + b"[]")
    hub.push(ID, Path("model"))
    with pytest.raises(GptmapError, match=r"some/model/model\.safetensors"):
        gptmap.inspect(ID)
