"""YAML files are read within limits, and every failure is a refusal."""

from pathlib import Path

import pytest

from gptmap import GptmapError, limits
from gptmap.formats.documents import read_yaml
from gptmap.training import prepare_finetune_configs

pytestmark = pytest.mark.any_stack

RECIPE = "model: {source: base}\ndataset: {train: rows.jsonl}\n"


def written(text):
    Path("file.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path("file.yml")


def multiplying(form):
    """Ten anchors, each nine times the last."""
    lines = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 10)]
    return "\n".join(["a0: &a0 {key: 1}", *lines])


def test_ordinary_aliases_and_merges():
    text = "base: &base {layers: &n 2, heads: 4}\nsmall: {<<: *base, heads: 8, again: *n}\nsame: *base"
    base = {"layers": 2, "heads": 4}
    assert read_yaml(written(text)) == {"base": base, "small": {"layers": 2, "heads": 8, "again": 2}, "same": base}


@pytest.mark.parametrize("read", [read_yaml, prepare_finetune_configs])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (multiplying("[{}]"), "aliases expanded.*limit"),
        (multiplying("{{<<: [{}]}}"), "aliases expanded.*limit"),
        ("a: " + "[" * 5000, "nesting.*limit"),
        ("a: " + "1:" * 20_000 + "1", "length of a value.*limit"),
        ("#" * (limits.YAML_BYTES + 1), "size.*limit"),
        ("a: &a [*a]", "not valid YAML.*own anchor"),
        ("a: &a {<<: *a}", "not valid YAML.*own anchor"),
        ("a: *b", "not valid YAML.*undefined"),
        ("a: !!bool x", "not valid YAML"),
        ("a: !!int ''", "not valid YAML"),
        ("a: !!timestamp x", "not valid YAML"),
        ("{[1]: 2}", "not valid YAML|is wrong"),
        ("a: [1", "not valid YAML"),
        ("a: 1\n---\nb: 2", "not valid YAML"),
        (b"a: \xff", "not valid YAML"),
        ("a: !!python/object/apply:os.mkdir [marker]", "not valid YAML"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals(read, text, words):
    with pytest.raises(GptmapError, match=words) as refusal:
        read(written(text))
    assert "file.yml" in str(refusal.value)
    assert not Path("marker").exists()


def repeated(values):
    """A list that expands to this many values, itself included."""
    hundreds, rest = divmod(values - 1, 100)
    return "[&a [" + "1," * 99 + "]," + "*a," * (hundreds - 1) + "1," * rest + "]"


def chained(depth):
    return "[&a " + "[" * 30 + "]" * 30 + "," + "[" * (depth - 31) + "*a" + "]" * (depth - 30)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (repeated, limits.YAML_VALUES),
        (lambda depth: "[" * depth + "]" * depth, limits.NESTING),
        (chained, limits.NESTING),
        (lambda length: "x" * length, limits.YAML_CHARACTERS),
        (lambda size: "a: 1 ".ljust(size, "#"), limits.YAML_BYTES),
    ],
)
def test_each_limit_from_both_sides(make, limit):
    assert read_yaml(written(make(limit)))
    with pytest.raises(GptmapError, match=f"limit of {limit:,}"):
        read_yaml(written(make(limit + 1)))


def test_a_recipe_may_use_aliases_and_interpolations():
    text = "model: {source: &s base}\ndataset: {train: '${model.source}/${model.source}', tokenizer: *s}"
    recipe = prepare_finetune_configs(written(text))
    assert recipe.dataset.train == "base/base"
    assert recipe.dataset.tokenizer == "base"


def test_interpolations_cannot_multiply_a_recipe():
    fields = ["train", "validation", "text_field", "pair_field", "label_field", "tokenizer", "cache_dir"]
    lines = [f"  {field}: '" + f"${{dataset.{before}}}" * 30 + "'" for before, field in zip(fields, fields[1:])]
    with pytest.raises(GptmapError, match=r"interpolations.*limit"):
        prepare_finetune_configs(written("\n".join(["model: {source: base}", "dataset:", "  train: x", *lines])))


@pytest.mark.parametrize("value", ["!!bool x", "[1", "&a [*a]"])
def test_an_override_that_is_not_yaml(value):
    with pytest.raises(GptmapError, match=r"override.*not valid YAML"):
        prepare_finetune_configs(written(RECIPE), [f"trainer.epochs={value}"])
