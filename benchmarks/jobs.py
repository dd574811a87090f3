"""What run.py starts as processes: the conventional ways of doing gptmap's work, and the set-up."""

import os
import shutil
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

DEGREE = 4
GROUP = 64
ROW_SHARDED = ("wte", "wpe", "embed_tokens", "c_proj", "out_proj", "o_proj", "fc_out", "down_proj")
EMBEDDINGS = ("wte", "wpe", "embed_tokens")


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def is_transposed(model, name):
    return model.config.model_type != "gpt2" and not is_embedding(name)


def is_embedding(name):
    return any(word in name for word in EMBEDDINGS)


def axis_of(name):
    return 0 if any(word in name for word in ROW_SHARDED) else 1


def whole_tensor_mapping(model):
    """The work of Graphcore's mapping, less the small tensors and the fusing of Q, K and V."""
    shards = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            values = parameter.detach().numpy()
            values = np.ascontiguousarray(values.T if is_transposed(model, name) else values, np.float16)
            if is_embedding(name):
                values = np.pad(values, [(0, -len(values) % (16 * DEGREE)), (0, 0)])
            shards[name] = np.stack(np.split(values, DEGREE, axis_of(name)))
    return shards


def whole_tensor_export(shards, model):
    for name, parameter in model.named_parameters():
        if name in shards:
            values = np.concatenate(shards[name], axis_of(name))
            values = values.T if is_transposed(model, name) else values[: len(parameter)]
            parameter.detach().numpy()[...] = np.ascontiguousarray(values)


def save(arrays, out):
    os.mkdir(out)
    for name, array in arrays.items():
        np.savez(f"{out}/{name}.npz", array)


def conventional(folder, out):
    save(whole_tensor_mapping(load(folder)), out)


def quantize(folder, out):
    arrays = whole_tensor_mapping(load(folder))
    for name in [name for name in arrays if "wte" not in name]:
        shards = arrays[name].swapaxes(1, 2) if "lm_head" in name else arrays[name]
        groups = shards.reshape(DEGREE, shards.shape[1], -1, GROUP)
        low = groups.min(-1, keepdims=True)
        scale = (groups.max(-1, keepdims=True) - low) / np.float16(15)
        codes = np.round((groups - low) / scale).astype(np.uint16)
        arrays[name] = codes[..., ::4] << 12 | codes[..., 1::4] << 8 | codes[..., 2::4] << 4 | codes[..., 3::4]
        arrays.update({f"{name}_scale": scale, f"{name}_bias": low})
    save(arrays, out)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def report(title, work):
    """The time of one call in this process, and how far resident memory rose during it."""
    done = threading.Event()
    samples = [resident()]

    def sample():
        while not done.wait(0.01):
            samples.append(resident())

    threading.Thread(target=sample).start()
    start = time.perf_counter()
    result = work()
    done.set()
    print(f"  {title:28}{time.perf_counter() - start:7.2f} s {(max(samples) - samples[0]) / 1e6:+7.0f} MB", flush=True)
    return result


def live(folder):
    import gptmap

    model = load(folder)
    session = gptmap.HostSession(folder, tp=DEGREE)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # from_pretrained may only have mapped it
    gptmap.load_into(session, model)
    config = {"execution": {"tensor_parallel": DEGREE}}
    print(f"A live model: the result is {gptmap.inspect(session).bytes / 1e6:.0f} MB")
    for _ in range(5):
        report("hf_mapping_lm_tp", lambda: gptmap.gptj.hf_mapping_lm_tp(config, session, model))
        report("load_lm_to_hf", lambda: gptmap.gptj.load_lm_to_hf(session, model))
        report("load_into from files", lambda: gptmap.load_into(session, folder))
    for _ in range(2):
        shards = report("numpy mapping", lambda: whole_tensor_mapping(model))
        report("numpy export", partial(whole_tensor_export, shards, model))
        del shards


def download(name, out):
    from huggingface_hub import hf_hub_download

    os.mkdir(out)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(hf_hub_download(name, file), out)


def mapped_tensors(folder):
    """Return a model's tensors mapped from their files, so that it may be larger than the memory."""
    import torch

    from gptmap.formats.safetensors import read_safetensors
    from gptmap.formats.source_file import SourceFile

    tensors = {}
    for file in sorted(Path(folder).glob("*.safetensors")):
        for name, array in read_safetensors(SourceFile(file)).items():
            tensors[name] = torch.from_numpy(np.memmap(file, array.dtype, "c", array.offset, array.shape))
    return tensors


def save_as_bin(folder, out):
    import torch

    os.mkdir(out)
    shutil.copy(f"{folder}/config.json", out)
    torch.save(mapped_tensors(folder), f"{out}/pytorch_model.bin")


def save_as_shards(folder, out, kind, ranks, with_adam=""):
    """Write a model as `distributed`, `zero2` or `zero3` shards."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))
    import shard_writers

    weights = mapped_tensors(folder)
    adam = {name: {"exp_avg": tensor, "exp_avg_sq": tensor**2} for name, tensor in weights.items() if with_adam}
    if kind == "distributed":
        shard_writers.write_distributed(out, weights, int(ranks), adam)
    else:
        shard_writers.write_deepspeed(out, weights, int(ranks), int(kind[-1]), adam)
    shutil.copy(f"{folder}/config.json", out)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
