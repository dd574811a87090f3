"""Writing checkpoints and adapters as people have them, and reading the model that gptmap finds in one."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gptmap.huggingface.assembly import assemble_model
from gptmap.huggingface.source import SourceOptions, open_source

from families import FAMILIES, seeded, weights
from support import assert_same, write_config

each_family = pytest.mark.parametrize("family", FAMILIES)

PREFIXES = {"gpt2": "transformer.", "gptj": "transformer.", "llama": "model.", "gptneox": "gpt_neox.", "t5": ""}
PREFIXES["bloom"] = "transformer."
EMBEDDINGS = {
    "gpt2": "transformer.wte",
    "gptj": "transformer.wte",
    "llama": "model.embed_tokens",
    "gptneox": "gpt_neox.embed_in",
    "t5": "shared",
    "bloom": "transformer.word_embeddings",
}
HEADS = {**dict.fromkeys(FAMILIES, "lm_head"), "gptneox": "embed_out"}
ATTENTIONS = {  # one module of each
    "gpt2": "transformer.h.1.attn.c_attn",
    "gptj": "transformer.h.1.attn.v_proj",
    "llama": "model.layers.1.self_attn.k_proj",
    "gptneox": "gpt_neox.layers.1.attention.query_key_value",
    "t5": "decoder.block.1.layer.1.EncDecAttention.v",
    "bloom": "transformer.h.1.self_attention.query_key_value",
}


def logical(source, config=None, layout=None, **choice):
    """The float32 matrices that every destination is written from."""
    opened = open_source(source, SourceOptions(config, **choice))
    model_type = opened.config.model_type
    model = assemble_model(opened, model_type.layout_named(layout) if layout else opened.config.default_layout)
    model.run_checks()
    return {key: matrix.read("float32") for key, matrix in model.weights.items()}


def assert_clean(family, source, **options):
    config = FAMILIES[family]
    assert_same(logical(source, **options), logical(weights(config), config))


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def save_tensors(tensors, path):
    save_file({name: np.ascontiguousarray(array) for name, array in tensors.items()}, str(path), {"format": "pt"})


def save_torch(content, path, **options):
    """With tensors in place of arrays."""
    import torch

    def converted(value):
        if isinstance(value, dict):
            return {key: converted(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [converted(inner) for inner in value]
        return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value

    torch.save(converted(content), path, **options)
    return Path(path)


def write_shards(folder, config, names, index=None, save=save_tensors):
    tensors = weights(config)
    write_config(folder, config)
    places = {key: names[number % len(names)] for number, key in enumerate(tensors)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def lora_pair(family, module, rank=4):
    shape = weights(FAMILIES[family])[f"{module}.weight"].shape
    outputs, inputs = shape[::-1] if family == "gpt2" else shape
    shapes = {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
    return {name: seeded(name, shape) for name, shape in shapes.items()}


def write_adapter(tensors, folder="lora", **settings):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 12, **settings}))
    save_tensors(under("base_model.model.", tensors), folder / "adapter_model.safetensors")
    return folder
