"""`plan`: its sizes, its obstacles and its YAML entry."""

import json
from pathlib import Path

import pytest
import yaml

import gptmap
from gptmap.formats.stored import FileArray

from families import BLOOM, FAMILIES, GPT2, GPTJ, GPTNEOX, LAYOUTS, LLAMA, T5
from support import PATCHED, cli, succeeds, variables, write_model

pytestmark = [pytest.mark.any_stack, pytest.mark.filterwarnings("ignore:The stock")]
TRAINED = ("gpt2", "gptj", "t5")


def first_shards(checkpoint, is_wanted):
    """The bytes of one IPU, at degree 4. Nothing else in these models has a length of 4."""
    arrays = [array for name, array in variables(checkpoint).items() if is_wanted(name) and array.dtype.kind == "f"]
    return sum(array[0].nbytes if array.ndim > 1 and len(array) == 4 else array.nbytes for array in arrays)


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_are_those_of_a_real_checkpoint(family, convert):
    source = write_model(Path("model"), FAMILIES[family])
    (degree,) = gptmap.plan(source, tp=4).degrees
    checkpoint = convert(source, tp=4, optimizer="fresh" if family in TRAINED else None, **PATCHED)

    def is_weight(name):
        return not name.startswith("optim.") and not name.endswith(("alibi", "causal_mask"))

    assert degree.weight_bytes_per_ipu == first_shards(checkpoint, is_weight)
    assert degree.optimizer_bytes_per_ipu == (first_shards(checkpoint, lambda name: name.endswith("_order")) or None)
    found = variables(checkpoint)
    embedding = next(found[name] for name in found if name.endswith(("word.weight", "embedding.weight_1")))
    assert degree.padded_vocab == 4 * embedding.shape[1] == FAMILIES[family]["vocab_size"] + degree.padding_rows


def test_the_degrees_that_fit():
    def degrees(config):
        plan = gptmap.plan(write_model(Path(config["model_type"]), config))
        return [(degree.tp, degree.attention_tp) for degree in plan.degrees]

    assert degrees(GPT2) == [(1, 1), (2, 2), (4, 4)]
    assert degrees(LLAMA) == [(1, 1), (2, 2), (4, 4), (8, 4), (11, 1), (22, 2), (44, 4)]
    assert "--tp 8 --attention-tp 4" in succeeds("plan", "llama").out


ENTRIES = [
    *((config, layout, ["--tp", 4]) for layout, config in LAYOUTS.items()),
    (GPT2, "gpt2-pretraining-2d", ["--tp", 2, "--tp2", 4]),
    (GPT2, "gpt2-pretraining-2d", ["--tp", 2]),
    (BLOOM, "bloom-lm", ["--tp", 2, "--tp2", 2, "--sequence-length", 24]),
    (LLAMA, "llama-lm", ["--tp", 8, "--attention-tp", 2]),
    ({**GPTNEOX, "rotary_pct": 0.5, "rotary_emb_base": 500}, "gptneox-lm", ["--tp", 8, "--attention-tp", 4]),
    (T5, "t5-lm", ["--tp", 1, "--dtype", "float32"]),
]


@pytest.mark.parametrize(("config", "layout", "flags"), ENTRIES)
def test_the_yaml_entry_gives_what_the_flags_give(config, layout, flags):
    write_model(Path("model"), config)
    Path("app.yml").write_text(succeeds("plan", "model", "--layout", layout, *flags, "--yaml", "--name", "mine").out)
    no_application_has_it = ["--layout", layout] if layout.endswith("-model") else []
    succeeds("to-ipu", "model", "by-preset", "--app-config", "app.yml", "--preset", "mine", *no_application_has_it)
    succeeds("to-ipu", "model", "by-flags", "--layout", layout, *flags)
    assert gptmap.inspect("by-preset") == gptmap.inspect("by-flags")


@pytest.mark.parametrize(("config", "needed"), [(GPTJ, 132), (T5, 132), (BLOOM, 192), (LLAMA, 131), (GPT2, 131)])
def test_the_yaml_entry_has_the_vocabulary_that_the_graph_needs(config, needed):
    write_model(Path("model"), {**config, "vocab_size": 131})
    text = succeeds("plan", "model", "--tp", 4, "--yaml").out
    ((name, entry),) = yaml.safe_load(text)["release"].items()
    assert entry["model"]["embedding"]["vocab_size"] == needed
    Path("app.yml").write_text(text)
    assert succeeds("to-ipu", "model", "ipu", "--app-config", "app.yml", "--preset", name).err == ""


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({**GPT2, "activation_function": "relu"}, "activation_function"),
        ({**GPTJ, "layer_norm_epsilon": 1e-3}, "layer_norm_epsilon"),
        ({**LLAMA, "rope_theta": 5e5}, "rope_theta"),
        ({**LLAMA, "attention_bias": True}, "attention_bias"),
        ({**GPTNEOX, "use_parallel_residual": False}, "use_parallel_residual"),
        ({**T5, "feed_forward_proj": "relu"}, "feed_forward_proj"),
        ({**BLOOM, "apply_residual_connection_post_layernorm": True}, "apply_residual"),
    ],
)
def test_what_the_stock_graph_cannot_compute_is_named(config, key):
    write_model(Path("model"), config)
    assert key in succeeds("plan", "model").out
    (obstacle,) = json.loads(succeeds("plan", "model", "--json").out)["obstacles"]
    assert key in obstacle


def test_obstacles_are_comments_in_the_yaml_entry():
    write_model(Path("model"), {**LLAMA, "rope_theta": 5e5})
    text = succeeds("plan", "model", "--tp", 2, "--yaml").out
    assert "# rope_theta" in text
    assert list(yaml.safe_load(text)) == ["release"]


def test_no_weight_is_read_and_no_fit_is_promised(gpt2, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("A weight was read.")

    for method in ("block", "scan", "read", "copy_to"):
        monkeypatch.setattr(FileArray, method, refuse, raising=False)
    assert "only to the compiler" in succeeds("plan", gpt2).out
    with pytest.raises(AssertionError, match="A weight was read"):
        gptmap.inspect(gpt2, values=True, jobs=1)


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        (["--yaml"], "--yaml needs --tp"),
        (["--tp", 2, "--name", "x"], "--yaml"),
        (["--tp", 3], "Degrees that fit: 1, 2, 4"),
        (["--tp", 0], "--tp"),
        (["--tp2", 3], "cannot be split 3 ways"),
        (["--tp", 2, "--attention-tp", 1], "Leave out --attention-tp"),
        (["--layout", "llama-lm"], "no layout"),
        (["--dtype", "int8"], "int8"),
    ],
)
def test_refusals(gpt2, flags, saying):
    result = cli("plan", gpt2, *flags)
    assert result.status == 2
    assert result.out == ""
    assert saying in result.err
