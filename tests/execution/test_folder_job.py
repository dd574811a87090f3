"""A source that changes while it is read gives a refusal, whichever the command and the moment."""

import os
from pathlib import Path

import pytest
import torch

import gptmap
from gptmap import GptmapError, HostSession
from gptmap.execution.executor import Executor

from support import GPT2, torch_weights, weights, write_config, write_model

pytestmark = pytest.mark.filterwarnings("ignore:The QKV bias")


def rewrite(path):
    """Other values, after a longer header if it has one."""
    other = write_model(Path("other"), GPT2, {f"module.{name}": -x for name, x in weights(GPT2).items()})
    path.write_bytes(
        (other / "model.safetensors").read_bytes() if path.suffix == ".safetensors" else bytes(path.stat().st_size)
    )
    os.utime(path, ns=(0, 0))  # a test is quicker than a file system's clock


def replace(path):
    Path("new").write_bytes(path.read_bytes()[::-1])
    os.replace("new", path)


def truncate(path):
    os.truncate(path, 10)


def source_and_file(kind):
    source = write_model(Path("source"), GPT2)
    if kind == "safetensors":
        return source, source / "model.safetensors"
    if kind == "bin":
        torch.save(torch_weights(GPT2), write_config(Path("bin"), GPT2) / "pytorch_model.bin")
        return Path("bin"), Path("bin/pytorch_model.bin")
    folder = gptmap.to_ipu(source, kind, tp=2, tp2=2, memmap=kind == "mapped").path
    return folder, next(folder.rglob("*.0.*output.weight.np?"))


COMMANDS = {
    "convert": lambda source: (gptmap.reshard if (source / "gptmap.json").exists() else gptmap.to_ipu)(
        source, "out", tp=4
    ),
    "load_into": lambda source: gptmap.load_into(HostSession.from_arrays(BLANK), source),
    "diff": lambda source: gptmap.diff(source, weights(GPT2)),
    "values": lambda source: gptmap.inspect(source, values=True),
}
BLANK = HostSession(GPT2, tp=4).get_named_tensors_data().to_dict()


def change_at(monkeypatch, moment, change):
    """Before the first values are read, or after the last."""
    run = Executor.run
    calls = []

    def changing(executor, steps, *rest):
        calls.append(steps)
        is_last = len(steps) > 1 or steps[0].targets[0].name.endswith("ln_f.bias")
        if moment == "before" and len(calls) == 1:
            change()
        run(executor, steps, *rest)
        if moment == "after" and is_last:
            change()

    monkeypatch.setattr(Executor, "run", changing)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kind", ["safetensors", "bin", "saved", "mapped"])
@pytest.mark.parametrize(("change", "moment"), [(rewrite, "before"), (truncate, "before"), (replace, "after")])
@pytest.mark.any_stack
def test_it_is_noticed(monkeypatch, command, kind, change, moment):
    source, file = source_and_file(kind)
    change_at(monkeypatch, moment, lambda: change(file))
    with pytest.raises(GptmapError, match="source changed"):
        COMMANDS[command](source)
    assert not Path("out").exists()


@pytest.mark.parametrize("moment", ["before", "after"])
def test_it_is_noticed_by_to_state_dict(monkeypatch, moment):
    source, file = source_and_file("mapped")
    change_at(monkeypatch, moment, lambda: rewrite(file))
    with pytest.raises(GptmapError, match="source changed"):
        gptmap.to_state_dict(source)


def test_the_config_is_part_of_the_source(gpt2):
    with pytest.raises(GptmapError, match=r"source changed.*config\.json"):
        gptmap.to_ipu(gpt2, "out", tp=2, progress=lambda done, total: write_config(gpt2, {**GPT2, "n_head": 16}))
