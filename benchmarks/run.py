"""The figures of docs/performance.md. Contenders are whole processes that take turns.

python benchmarks/run.py SCRATCH_FOLDER [PART ...] [--release GPTMAP] [--old-python PYTHON] [--old-release GPTMAP]

`full` needs 65 GB of disk; the other parts need 25 GB, and 12 GB of memory for the conventional scripts.
Models stay in the folder for the next run.
"""

import argparse
import json
import os
import random
import resource
import shlex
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
SHARD_KINDS = ("distributed", "zero2", "zero3")
GPTJ = get_preset("gptj_6b").config
LLAMA_2_7B = {"model_type": "llama", "rms_norm_eps": 1e-5}  # the other sizes are transformers' defaults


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


def compare(title, commands, runs=None):
    """A command that starts with None is for a program that was not given."""
    commands = {name: command for name, command in commands.items() if command[0]}
    samples = {name: [] for name in commands}
    shuffler = random.Random(0)
    runs = runs or settings.runs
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
        print(f"  {name:34}{statistics.median(seconds):7.2f} s {spread:16}{max(peaks):7.0f} MB", flush=True)


def copy(folder):
    return ["cp", "-rL", "--reflink=never", folder, OUT]


def new(*arguments):
    """Without flushing, since cp does not flush."""
    return [*GPTMAP, *arguments, "--no-sync"]


def with_release(name, *arguments):
    return {name: new(*arguments), f"{name}, release": [settings.release, *arguments, "--no-sync"]}


def make_model(name, config):
    """A float32 Hugging Face folder."""
    if not Path(name).exists():
        Path("config.json").write_text(json.dumps(config))
        measure(new("init", "./config.json", OUT, "--tp", 1, "--dtype", "float32"))
        measure(new("to-hf", OUT, name))
        shutil.rmtree(OUT)
    return name


def make_pair(name, config):
    """The model, and its float16 checkpoint at degree 4."""
    if not Path(f"{name}-ipu").exists():
        measure(new("to-ipu", make_model(name, config), f"{name}-ipu", "--tp", 4))
    return name, f"{name}-ipu"


def four_layers():
    return make_pair("gptj4", {**GPTJ, "n_layer": 4})


def to_ipu():
    model, _ = four_layers()
    if not Path("gptj4-bin").exists():
        measure([*JOB, "save_as_bin", model, "gptj4-bin"])
    plain = ["to-ipu", model, OUT, "--tp", 4]
    commands = {
        "cp": copy(model),
        **with_release("to-ipu", *plain),
        "to-ipu --allow-overflow": new(*plain, "--allow-overflow"),
        "to-ipu, old Python": [settings.old_python, *new(*plain)[1:]],
        "to-ipu, old Python, release": [settings.old_release, *plain, "--no-sync"],
        "to-ipu from .bin": new("to-ipu", "gptj4-bin", OUT, "--tp", 4),
        **with_release("4-bit", *plain, "--quantize-group", 64),
    }
    compare(model, commands)


def from_ipu():
    model, checkpoint = four_layers()
    commands = {
        "cp": copy(checkpoint),
        **with_release("to-hf", "to-hf", checkpoint, OUT),
        "to-hf --format bin": new("to-hf", checkpoint, OUT, "--format", "bin"),
        **with_release("reshard", "reshard", checkpoint, OUT, "--tp", 8),
        "inspect --values": [*GPTMAP, "inspect", checkpoint, "--values"],
        "cp of the float32 model": copy(model),
        "diff with the float32 model": [*GPTMAP, "diff", model, checkpoint],
        "diff, release": [settings.release, "diff", model, checkpoint],
    }
    compare(checkpoint, commands)


def flush():
    model, _ = four_layers()
    plain = [*GPTMAP, "to-ipu", model, OUT, "--tp", 4]
    commands = {
        "to-ipu": plain,
        "to-ipu --no-sync": [*plain, "--no-sync"],
        "to-ipu --no-sync, no kernel": ["env", "GPTMAP_NO_KERNEL=1", *plain, "--no-sync"],
        "cp and sync": ["sh", "-c", f"{' '.join(copy(model))} && sync"],
    }
    compare("Flushing", commands, runs=3)


def conventional():
    model, _ = four_layers()
    compare(model, {"conventional": [*JOB, "conventional", model, OUT]}, runs=2)
    compare(model, {"conventional, 4-bit": [*JOB, "quantize", model, OUT]}, runs=1)
    for other in filter(os.path.exists, ("llama4", "gpt2")):  # which their own parts have made
        compare(other, {"conventional": [*JOB, "conventional", other, OUT]}, runs=1)


def llama():
    model, checkpoint = make_pair("llama4", {**LLAMA_2_7B, "num_hidden_layers": 4})
    commands = {"cp": copy(model), "to-ipu": new("to-ipu", model, OUT, "--tp", 4)}
    commands["to-ipu --allow-overflow"] = [*commands["to-ipu"], "--allow-overflow"]
    compare(model, {**commands, "cp of the checkpoint": copy(checkpoint), "to-hf": new("to-hf", checkpoint, OUT)})


def small():
    if not Path("gpt2").exists():
        measure([*JOB, "download", "openai-community/gpt2", "gpt2"])
    commands = {"cp": copy("gpt2"), **with_release("to-ipu", "to-ipu", "gpt2", OUT, "--tp", 4)}
    commands["inspect, release"] = [settings.release, "inspect", "gpt2"]
    compare("Real GPT-2", {**commands, "inspect": [*GPTMAP, "inspect", "gpt2"], "--help": [*GPTMAP, "--help"]})


def make_shards(model, kind, ranks, with_adam=False):
    name = f"{model}-{kind}-{ranks}"
    if not Path(name).exists():
        measure([*JOB, "save_as_shards", model, name, kind, ranks, "with Adam" if with_adam else ""])
    return name


def sharded():
    """Four layers from four ranks, read in place and after the library's own joining."""
    model, _ = four_layers()
    convert_joined = shlex.join(map(str, new("to-ipu", "joined", OUT, "--tp", 4, "--config", model)))
    for kind in SHARD_KINDS:
        shards = make_shards(model, kind, 4)
        commands = {
            "from safetensors": new("to-ipu", model, OUT, "--tp", 4),
            "in place": new("to-ipu", shards, OUT, "--tp", 4),
        }
        compare(shards, commands)
        if kind == "distributed":
            join = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", shards, "joined"]
        elif settings.zero_to_fp32:
            join = [*shlex.split(settings.zero_to_fp32), shards, "joined", "--max_shard_size", "100GB"]
        else:
            continue
        compare(
            shards, {"joined first": ["sh", "-c", f"{shlex.join(join)} && {convert_joined} && rm -r joined"]}, runs=2
        )


def many_ranks():
    """GPT-J's 28 layers with Adam's state. They are narrow, but have as many chunks as the full model."""
    model = make_model("narrow", {**GPTJ, "n_embd": 512, "n_head": 8, "vocab_size": 1024})
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for kind in SHARD_KINDS:
        for ranks in (64, 512):
            shards = make_shards(model, kind, ranks, with_adam=True)
            convert = new("to-ipu", shards, OUT, "--tp", 4, "--optimizer", shards)
            compare(shards, {"opening": [*convert, "--dry-run"], "to-ipu": convert}, runs=1)


def live():
    subprocess.run([*JOB, "live", four_layers()[0]], check=True)


def verifying(model, checkpoint):
    arguments = ["verify", checkpoint, model]
    return {"verify": [*GPTMAP, *arguments], "verify, release": [settings.release, *arguments]}


def verify():
    compare("gptj4", verifying(*four_layers()), runs=3)


def wide():
    """One of GPT-3 175B's 96 layers, and its embeddings."""
    shape = {"n_layer": 1, "n_embd": 12288, "n_head": 96, "n_positions": 2048}
    model = make_model("gpt3-layer", {**get_preset("gpt2_small").config, **shape})
    mesh = ["--tp", 8, "--tp2", 8]
    measure(new("to-ipu", model, "mapped", *mesh, "--memmap"))
    commands = {"to-ipu --memmap": new("to-ipu", model, OUT, *mesh, "--memmap"), "to-hf": new("to-hf", "mapped", OUT)}
    compare("One layer of GPT-3 175B", {**commands, "reshard": new("reshard", "mapped", OUT, "--tp", 4)}, runs=1)
    shutil.rmtree(model)
    shutil.rmtree("mapped")


def full():
    model, checkpoint = make_pair("gptj28", GPTJ)
    commands = {
        "cp": copy(model),
        "to-ipu": new("to-ipu", model, OUT, "--tp", 4),
        "to-hf": new("to-hf", checkpoint, OUT),
    }
    compare("28 layers", {**commands, **verifying(model, checkpoint)}, runs=1)
    shutil.rmtree(checkpoint)
    measure([*JOB, "save_as_bin", model, "gptj28-bin"])
    shutil.rmtree(model)
    from_bin = new("to-ipu", "gptj28-bin", OUT, "--tp", 4)
    commands = {"to-ipu": from_bin, "to-ipu, old Python": [settings.old_python, *from_bin[1:]]}
    compare("28 layers in one pytorch_model.bin", commands, runs=1)
    shutil.rmtree("gptj28-bin")


if __name__ == "__main__":
    usual = (to_ipu, from_ipu, flush, llama, small, conventional, live, verify, sharded, many_ranks, wide, full)
    parts = {part.__name__: part for part in usual}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch")
    parser.add_argument("parts", nargs="*", default=list(parts), help=" ".join(parts))
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--release", help="the gptmap command of an earlier release, to take turns too")
    parser.add_argument("--old-python", help="a Python 3.8 in which this gptmap is installed")
    parser.add_argument("--old-release", help="The release's command on that Python.")
    parser.add_argument("--zero-to-fp32", help="the command that runs DeepSpeed's own script of that name")
    settings = parser.parse_args()
    os.chdir(settings.scratch)
    for part in settings.parts:
        parts[part]()
