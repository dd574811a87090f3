"""Seeded damage to torch files. Set GPTMAP_FUZZ_CASES for a longer run, and pass -s to see the counts."""

import argparse
import collections
import math
import os
import pickletools
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from gptmap import GptmapError

from torch_files import FORMS, members_of, read, save, tensors_in, zipped

CASES = int(os.environ.get("GPTMAP_FUZZ_CASES", "400"))


def checkpoint():
    base = torch.arange(24.0).reshape(4, 6)
    model = collections.OrderedDict(a=base, b=base.T, c=base[1:, ::2], d=torch.nn.Parameter(base.bfloat16()))
    return {"model": model, "step": torch.tensor(3), "args": argparse.Namespace(a={1}), "lr": [np.float64(0.1), (1, 2)]}


def damage_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.randrange(len(content))
        length = rng.choice([1, 2, 4, 8])
        flipped = bytes([content[place] ^ 1 << rng.randrange(8)])
        noise = bytes(rng.choice([0, 0xFF, rng.randrange(256)]) for _ in range(length))
        replaced, replacement = rng.choice([(1, flipped), (1, flipped), (length, noise), (0, noise), (length, b"")])
        content[place : place + replaced] = replacement
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content)


def damage_instructions(content, rng):
    """Whole instructions are exchanged, mostly for their like, which gets much further than noise does."""
    starts = [start for _, _, start in pickletools.genops(content)]
    instructions = [content[start:end] for start, end in zip(starts, [*starts[1:], len(content)])]
    for _ in range(rng.choice([1, 1, 2, 3])):
        place = rng.randrange(len(instructions))
        alike = rng.choice([other for other in instructions if other[0] == instructions[place][0]])
        other = rng.choice(instructions)
        instructions[place : place + 1] = rng.choice([[alike], [alike], [other], [other, instructions[place]], []])
    return b"".join(instructions)


def outcome(path):
    """Every tensor, or None for a refusal. Any other exception fails the test."""
    try:
        tensors = list(tensors_in(read(path).content))
        corners = [tensor.block(slice(0, 50), slice(0, 50)) for tensor in tensors]
    except GptmapError:
        return None
    for tensor, corner in zip(tensors, corners):
        assert corner.size == math.prod(min(size, 50) for size in tensor.flat_shape)
    return [(tensor.name, tensor.shape, tensor.dtype, corner.tobytes()) for tensor, corner in zip(tensors, corners)]


def outcomes(make):
    rng = random.Random(0)
    found = []
    for _ in range(CASES):
        found.append(outcome(make(rng)))
    print(f"{CASES} cases: {found.count(None)} refused")
    assert 0 < found.count(None) < CASES
    return [result for result in found if result is not None]


def written(content):
    Path("damaged.pt").write_bytes(content)
    return "damaged.pt"


@pytest.mark.parametrize("is_deflated", [False, True])
def test_a_damaged_archive_is_read_right_or_refused(is_deflated):
    path = save(checkpoint())
    whole = (zipped(members_of(path), zipfile.ZIP_DEFLATED) if is_deflated else path).read_bytes()
    right = outcome(path)
    assert len(right) == 5
    assert all(result == right for result in outcomes(lambda rng: written(damage_bytes(whole, rng))))


def test_a_damaged_old_file_is_read_or_refused():
    """It has no checksums, so its values may be others."""
    wholes = [save(checkpoint(), is_zip, protocol).read_bytes() for is_zip, protocol in FORMS if not is_zip]
    assert outcomes(lambda rng: written(damage_bytes(rng.choice(wholes), rng)))


@pytest.mark.parametrize("damage", [damage_bytes, damage_instructions])
def test_a_damaged_pickle_with_the_right_crc_is_read_or_refused(damage):
    archives = [members_of(save(checkpoint(), is_zip, protocol)) for is_zip, protocol in FORMS if is_zip]

    def make(rng):
        members = rng.choice(archives)
        return zipped({**members, "data.pkl": damage(members["data.pkl"], rng)})

    assert outcomes(make)
