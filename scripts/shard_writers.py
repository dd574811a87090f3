"""Writing sharded checkpoints in one process, for the tests and the benchmarks. They need torch.

`weights` maps names to tensors. `adam` maps the same names to dicts with `exp_avg` and `exp_avg_sq`, or is None.
"""

import io
import itertools
import pickle
from pathlib import Path

import torch

SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
STEP = 3


def rows_by_rank(ranks):
    """Return a function that splits a shape as FSDP2 does: into equal blocks of rows, with a shorter last one."""

    def cuts(shape):
        height = -(-shape[0] // ranks)
        return [[*range(0, shape[0], height), shape[0]], *([0, size] for size in shape[1:])]

    return cuts


def write_distributed(folder, weights, ranks, adam=None, cuts=None):
    """Write a checkpoint of torch.distributed.checkpoint. `cuts` gives the chunks' borders along each axis."""
    from torch.distributed.checkpoint import filesystem, metadata

    cuts = cuts or rows_by_rank(ranks)
    items = {("model", name): tensor for name, tensor in weights.items()}
    for name, state in (adam or {}).items():
        for kind, tensor in {**state, "step": torch.tensor(float(STEP))}.items():
            items["optim", "state", name, kind] = tensor
    if adam:
        items["optim", "param_groups"] = [{**SETTINGS, "params": list(adam)}]

    Path(folder).mkdir(parents=True)
    entries = {}
    storage = {}

    def store(key, offsets, value, rank):
        saved = io.BytesIO()
        torch.save(value, saved)
        name = f"__{rank % ranks}_0.distcp"
        with open(Path(folder, name), "ab") as file:
            storage[metadata.MetadataIndex(key, offsets)] = filesystem._StorageInfo(name, file.tell(), saved.tell())
            file.write(saved.getbuffer())

    for path, value in items.items():
        key = ".".join(path)
        if not torch.is_tensor(value):
            entries[key] = metadata.BytesStorageMetadata()
            store(key, None, value, rank=0)
            continue
        spans = [list(zip(borders, borders[1:])) for borders in (cuts(value.shape) if value.ndim else [])]
        chunks = []
        for rank, box in enumerate(itertools.product(*spans)):
            chunk = value[tuple(slice(*span) for span in box)].clone(memory_format=torch.contiguous_format)
            chunks.append(metadata.ChunkStorageMetadata(torch.Size([start for start, _ in box]), chunk.shape))
            store(key, chunks[-1].offsets, chunk, rank)
        properties = metadata.TensorProperties(dtype=value.dtype)
        entries[key] = metadata.TensorStorageMetadata(properties, value.shape, chunks[::-1])
    paths = {".".join(path): path for path in items}
    Path(folder, ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, paths, storage)))
    return Path(folder)


def write_deepspeed(folder, weights, ranks, stage, adam=None, buffers=1):
    """Write a ZeRO checkpoint with two groups, the matrices and the rest. At stage 3, each has so many buffers."""
    save = Path(folder, f"global_step{STEP}")
    save.mkdir(parents=True)
    Path(folder, "latest").write_text(save.name)
    groups = [[name for name, tensor in weights.items() if (tensor.ndim == 2) == wanted] for wanted in (True, False)]
    count = buffers if stage == 3 else 1
    contents = [
        group[len(group) * n // count : len(group) * (n + 1) // count] for group in groups for n in range(count)
    ]
    settings = [{**SETTINGS, "params": list(range(n * count, (n + 1) * count))} for n in range(len(groups))]
    settings[1]["weight_decay"] = 0.0

    def buffer_of(tensors, rank):
        """Return a rank's buffer for these tensors, and how many values at its end are padding."""
        if stage == 3:
            return torch.cat([_part([tensor], rank, ranks, 1)[0] for tensor in tensors]), 0
        return _part(tensors, rank, ranks, 2)

    for rank in range(ranks):
        padded = [buffer_of([weights[name] for name in names], rank) for names in contents]
        state = {}
        for number, names in enumerate(contents if adam else ()):
            moments = {kind: buffer_of([adam[name][kind] for name in names], rank)[0] for kind in adam[names[0]]}
            state[number] = {**moments, "step": torch.tensor(float(STEP))}
        optimizer = {"state": state, "param_groups": settings}
        masters = [buffer[: len(buffer) - padding] for buffer, padding in padded]
        if stage == 3:
            saved = {"fp32_flat_groups": masters, "optimizer_state_dict": optimizer, "partition_count": ranks}
        else:
            saved = {"single_partition_of_fp32_groups": masters, "base_optimizer_state": optimizer}
            saved.update(partition_count=[ranks] * len(groups), group_paddings=[padding for _, padding in padded])
        file = save / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": {**saved, "zero_stage": stage}}, file)

    module = {name: (torch.empty(0) if stage == 3 else tensor).bfloat16() for name, tensor in weights.items()}
    shapes = [{name: weights[name].shape for name in group} for group in groups]
    model = {"module": module, "param_shapes": shapes, "buffer_names": [], "shared_params": {}, "global_steps": STEP}
    for prefix in [f"zero_pp_rank_{rank}_" for rank in range(ranks)] if stage == 3 else [""]:
        torch.save(model, save / f"{prefix}mp_rank_00_model_states.pt")
    return Path(folder)


def _part(tensors, rank, ranks, alignment):
    """Return one rank's equal part of the joined tensors, padded with sevens, and the length of that padding."""
    total = sum(tensor.numel() for tensor in tensors)
    length = -(-total // (ranks * alignment)) * alignment
    pieces = []
    position = -rank * length
    for tensor in tensors:
        pieces.append(tensor.reshape(-1)[max(0, -position) : max(0, length - position)])
        position += tensor.numel()
    padding = length - sum(map(len, pieces))
    return torch.cat([*pieces, torch.full((padding,), 7.0)]), padding
