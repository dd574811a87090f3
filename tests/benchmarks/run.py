"""The figures of docs/performance.md and docs/verification.md. Contenders are whole processes that take turns.

python tests/benchmarks/run.py SCRATCH_FOLDER [speed] [live] [depth] [wide] [full] [accuracy]

`full` needs 65 GB of disk; the others need 25 GB, and 12 GB of memory for the conventional scripts.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gptmap.presets import get_preset

GPTMAP = [sys.executable, "-m", "gptmap"]
JOB = [sys.executable, str(Path(__file__).resolve().with_name("jobs.py"))]
OUT = "out"


def measure(command):
    """Wall seconds, and peak resident megabytes."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-2000:]}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def compare(title, commands, runs=15):
    samples, shuffler = {name: [] for name in commands}, random.Random(0)
    os.sync()
    for _ in range(runs):
        # In a virtual machine, the cost of fresh memory depends on what ran just before.
        for name in shuffler.sample(list(commands), len(commands)):
            samples[name].append(measure(commands[name]))
            shutil.rmtree(OUT, ignore_errors=True)
    print(f"{title}: median (range) of {runs}, and peak memory")
    for name, rows in samples.items():
        seconds, peaks = zip(*rows)
        spread = f"({min(seconds):.2f}-{max(seconds):.2f})"
        print(f"  {name:28}{statistics.median(seconds):7.2f} s {spread:16}{max(peaks):7.0f} MB", flush=True)


def copy(folder):
    return ["cp", "-rL", "--reflink=never", folder, OUT]


def to_ipu(folder, *options, out=OUT):
    return [*GPTMAP, "to-ipu", folder, out, "--tp", 4, *options]


def make_model(name, preset, **changes):
    """A float32 Hugging Face folder."""
    Path("config.json").write_text(json.dumps({**get_preset(preset).config, **changes}))
    measure([*GPTMAP, "init", "./config.json", OUT, "--tp", 1, "--dtype", "float32"])
    measure([*GPTMAP, "to-hf", OUT, name])
    shutil.rmtree(OUT)
    return name


def make_gptj(name, **changes):
    """The model, and its float16 checkpoint at degree 4."""
    if not Path(name).exists():
        measure(to_ipu(make_model(name, "gptj_6b", **changes), out=f"{name}-ipu"))
    return name, f"{name}-ipu"


def from_checkpoint(checkpoint):
    return {"to-hf": [*GPTMAP, "to-hf", checkpoint, OUT], "reshard": [*GPTMAP, "reshard", checkpoint, OUT, "--tp", 8]}


def speed():
    model, checkpoint = make_gptj("gptj4", n_layer=4)
    measure([*JOB, "download", "openai-community/gpt2", "gpt2"])
    for name in (model, "gpt2"):
        compare(name, {"to-ipu": to_ipu(name), "cp": copy(name)})
        compare(name, {"conventional": [*JOB, "conventional", name, OUT]}, runs=3)
    compare(checkpoint, {**from_checkpoint(checkpoint), "cp": copy(checkpoint)})
    quantized = {"to-ipu": to_ipu(model, "--quantize-group", 64), "numpy": [*JOB, "quantize", model, OUT]}
    compare("4-bit, groups of 64", quantized, runs=3)
    compare("start-up", {"--help": [*GPTMAP, "--help"], "inspect": [*GPTMAP, "inspect", checkpoint]})


def live():
    subprocess.run([*JOB, "live", make_gptj("gptj4", n_layer=4)[0]], check=True)


def accuracy():
    subprocess.run([*JOB, "accuracy", "openai-community/gpt2"], check=True)


def depth():
    """A small vocabulary, so that the layers are all of the work."""
    for layers in (4, 40):
        model, checkpoint = make_gptj(f"narrow{layers}", n_layer=layers, n_embd=2048, vocab_size=1024)
        compare(f"{layers} layers of width 2048", {"to-ipu": to_ipu(model), **from_checkpoint(checkpoint)}, runs=5)
        shutil.rmtree(model)
        shutil.rmtree(checkpoint)


def wide():
    """One of GPT-3 175B's 96 layers, and its embeddings."""
    shape = {"n_layer": 1, "n_embd": 12288, "n_head": 96, "n_positions": 2048}
    model = make_model("gpt3-layer", "gpt2_small", **shape)
    mesh = ["--tp", 8, "--tp2", 8, "--memmap"]
    measure([*GPTMAP, "to-ipu", model, "mapped", *mesh])
    commands = {"to-ipu --memmap": [*GPTMAP, "to-ipu", model, OUT, *mesh], **from_checkpoint("mapped")}
    compare("One layer of GPT-3 175B", commands, runs=3)
    shutil.rmtree(model)
    shutil.rmtree("mapped")


def full():
    model, checkpoint = make_gptj("gptj28")
    commands = {"to-ipu": to_ipu(model), **from_checkpoint(checkpoint), "cp": copy(model)}
    compare("28 layers", {**commands, "verify": [*GPTMAP, "verify", checkpoint, model]}, runs=1)
    shutil.rmtree(checkpoint)
    measure([*JOB, "save_as_bin", model, "gptj28-bin"])
    shutil.rmtree(model)
    compare("28 layers in one pytorch_model.bin", {"to-ipu": to_ipu("gptj28-bin")}, runs=1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, live, depth, wide, full, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=os.path.abspath(arguments.scratch)) as folder:
        os.chdir(folder)
        for part in arguments.parts:
            parts[part]()
