"""Truncated and corrupted files give the right result or a GptmapError, and nothing else."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gptmap

from support import GPT2, files, torch_weights, variables, weights, write_config, write_model

pytestmark = pytest.mark.any_stack

TINY = {**GPT2, "n_embd": 8, "n_layer": 1}
NPZ = "model/transformer.embeddings.word.weight.npz"


def torch_folder(is_zip):
    path = write_config(Path("source"), TINY) / "pytorch_model.bin"
    torch.save(torch_weights(TINY), path, _use_new_zipfile_serialization=is_zip)
    return path.parent


def checkpoint(is_compressed=False, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The QKV bias")
        folder = gptmap.to_ipu(weights(TINY), "source", config=TINY, tp=2, **options).path
    if is_compressed:
        name = Path(NPZ).stem
        np.savez_compressed(folder / NPZ, **{name: variables(folder)[name]})
    return folder


def outcome(convert, folder, path, content):
    """The output's files, or None for a refusal."""
    path.write_bytes(content)
    try:
        is_checkpoint = (folder / "gptmap.json").exists()
        return files(convert(folder, gptmap.to_hf) if is_checkpoint else convert(folder, tp=2))
    except gptmap.GptmapError:
        return None


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: write_model(Path("source"), TINY), "model.safetensors"),
        (lambda: write_model(Path("source"), TINY), "config.json"),
        (lambda: torch_folder(is_zip=True), "pytorch_model.bin"),
        (lambda: torch_folder(is_zip=False), "pytorch_model.bin"),
        (checkpoint, NPZ),
        (lambda: checkpoint(is_compressed=True), NPZ),
        (checkpoint, "gptmap.json"),
        (lambda: checkpoint(tp2=2, memmap=True), "embeddings.fwd.word.weight.npy"),
    ],
)
def test_truncation(convert, make, name):
    folder = make()
    whole = (folder / name).read_bytes()
    right = outcome(convert, folder, folder / name, whole)
    assert right

    @given(st.integers(0, len(whole) - 1) | st.integers(len(whole) - 100, len(whole) - 1))
    def check(length):
        assert outcome(convert, folder, folder / name, whole[:length]) in (None, right)

    check()


@pytest.mark.parametrize("is_compressed", [False, True])
def test_flipped_bits_in_an_npz(convert, is_compressed):
    folder = checkpoint(is_compressed)
    whole = (folder / NPZ).read_bytes()
    right = outcome(convert, folder, folder / NPZ, whole)
    assert right

    @settings(max_examples=300)
    @given(st.integers(0, len(whole) - 1) | st.integers(-220, 230), st.integers(0, 7))
    def check(place, bit):
        content = bytearray(whole)
        content[place] ^= 1 << bit
        assert outcome(convert, folder, folder / NPZ, content) in (None, right)

    check()
