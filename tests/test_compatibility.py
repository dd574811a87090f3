"""What is released keeps working: names, arguments, flags and stored checkpoints.

To record an addition, run this file. A line that disappears from the record is a break.
"""

import dataclasses
import inspect
from importlib import import_module

import numpy as np

import gptmap

from support import DATA, GPTJ, assert_same, exported, files, flags, rounded, variables, weights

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


def public_api():
    modules = map(import_module, ["gptmap", "gptmap.gpt2", "gptmap.gptj", "gptmap.presets", "gptmap.training"])
    lines = [line for m in modules for name in m.__all__ for line in members(f"{m.__name__}.{name}", getattr(m, name))]
    return lines + [f"gptmap {command} {flag}" for command, own in flags().items() for flag in own]


def test_the_public_api_is_the_recorded_one():
    assert public_api() == RECORD.read_text().splitlines()


def test_functions_take_their_commands_options():
    for command, own in flags().items():
        if command != "finetune":
            names = {flag.replace("--no-", "").lstrip("-").replace("-", "_") for flag in own} - {"json"}
            function = getattr(gptmap, command.replace("-", "_"))
            assert names == set(inspect.signature(function).parameters) - {"progress"}


def test_a_stored_checkpoint_of_format_version_1_opens_whole(convert):
    stored = DATA / "format-1"
    assert_same(exported(convert(stored, gptmap.to_hf)), rounded(weights(STORED_CONFIG)))
    assert gptmap.verify(stored, weights(STORED_CONFIG), config=STORED_CONFIG).passed
    assert (gptmap.inspect(stored).steps, gptmap.inspect(stored).has_optimizer) == (9, True)
    moved = convert(stored, gptmap.reshard, tp=1)
    moment = variables(moved)["optim.lm_head.head.bias.second_order"]
    assert np.array_equal(moment, 4 * weights(STORED_CONFIG)["lm_head.bias"])
    assert b'"lr": 0.25' in files(moved)["gptmap.json"]


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in public_api()))
