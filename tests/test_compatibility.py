"""What is released keeps working: names, arguments, flags and stored checkpoints.

To record an addition, run this file. A line that disappears from the record is a break.
"""

import dataclasses
import inspect
from importlib import import_module

import numpy as np

import gptmap
from gptmap.architectures import APPLICATIONS

from support import DATA, GPT2, GPTJ, RUNS, assert_same, exported, files, flags, manifest, rounded, variables, weights

FAMILIES = [application.name for application in APPLICATIONS]
RECORD = DATA / "public_api.txt"
STORED_CONFIG = {**GPTJ, "n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 19, "rotary_dim": 2}


def arguments(function):
    marks = {"KEYWORD_ONLY": "keyword", "POSITIONAL_OR_KEYWORD": "position {}", "VAR_POSITIONAL": "any"}
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}{default} ({marks[parameter.kind.name].format(place)})"


def members(name, value):
    yield name
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    if inspect.isfunction(value) or value is gptmap.HostSession:
        yield from (f"{name}: {argument}" for argument in arguments(value))
    for method, _ in vars(value).items() if inspect.isclass(value) else ():
        if not method.startswith("_") and callable(getattr(value, method)):
            yield from members(f"{name}.{method}", getattr(value, method))


def public_modules():
    return map(import_module, ["gptmap", *(f"gptmap.{name}" for name in (*FAMILIES, "presets", "training"))])


def public_api():
    lines = [
        line
        for m in public_modules()
        for name in m.__all__
        for line in members(f"{m.__name__}.{name}", getattr(m, name))
    ]
    return lines + [f"gptmap {command} {flag}" for command, own in flags().items() for flag in own]


def test_the_public_api_is_the_recorded_one():
    assert public_api() == RECORD.read_text().splitlines()


def test_every_public_docstring_names_each_argument_and_attribute():
    values = [getattr(module, name) for module in public_modules() for name in module.__all__]
    classes = [value for value in values if inspect.isclass(value)]
    methods = [getattr(owner, name) for owner in classes for name in vars(owner) if not name.startswith("_")]
    for value in [*classes, *filter(inspect.isroutine, [*values, *methods])]:
        text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
        names = []
        if dataclasses.is_dataclass(value) or value is gptmap.HostSession or not inspect.isclass(value):
            names = [name for name in inspect.signature(value).parameters if name != "self"]
        assert text, value
        assert [name for name in names if f"{name}: " not in text] == [], value


def test_functions_take_their_commands_options():
    for command, own in flags().items():
        if command != "finetune":
            names = {flag.replace("--no-", "").lstrip("-").replace("-", "_") for flag in own} - {"json"}
            function = getattr(gptmap, command.replace("-", "_"))
            assert names == set(inspect.signature(function).parameters) - {"progress"}


def test_a_stored_checkpoint_of_format_version_1_opens_whole(convert):
    stored = RUNS / "format-1"
    assert_same(exported(convert(stored, gptmap.to_hf)), rounded(weights(STORED_CONFIG)))
    # Its moments are multiples of its weights, so the only faults are second moments below zero.
    failures = gptmap.verify(stored, weights(STORED_CONFIG), config=STORED_CONFIG).failures
    assert {failure.rpartition(".second_order ")[2] for failure in failures} == {
        "holds a negative value, which no mean of squares is."
    }
    assert gptmap.inspect(stored).steps == 9
    assert gptmap.inspect(stored).has_optimizer
    moved = convert(stored, gptmap.reshard, tp=1)
    moment = variables(moved)["optim.lm_head.head.bias.second_order"]
    assert np.array_equal(moment, 4 * weights(STORED_CONFIG)["lm_head.bias"])
    assert b'"lr": 0.25' in files(moved)["gptmap.json"]


def test_a_stored_checkpoint_of_format_version_2_opens_whole(convert):
    """The stock graph at equal degrees, with the value part of the second entry raised by a half."""
    stored = RUNS / "format-2"
    config = {**GPT2, "n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 19, "n_positions": 8}
    assert manifest(stored)["format_version"] == 2
    assert gptmap.inspect(stored).graph == "stock"
    assert files(convert(stored, gptmap.reshard)) == files(stored)
    export = convert(stored, gptmap.to_hf)
    found = exported(export)
    name = "transformer.h.0.mlp.c_fc.weight"
    assert np.array_equal(found[name], rounded(weights(config))[name])
    assert found["transformer.h.0.attn.c_attn.bias"][8:].tolist() == [0] * 8 + [0.25] * 8
    assert gptmap.verify(stored, export).passed


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in public_api()))
