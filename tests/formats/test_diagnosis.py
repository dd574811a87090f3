"""Files and folders are called what they are."""

import io
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from gptmap import GptmapError
from gptmap.formats.diagnosis import foreign_folder, weights_format
from gptmap.formats.safetensors import read_safetensors
from gptmap.formats.source_file import SourceFile

from torch_files import FORMS, read, save

SAFETENSORS = safetensors.numpy.save({"a": np.ones(2, np.float32)})


def file_of(content, name="model.bin"):
    Path(name).write_bytes(content)
    return SourceFile(Path(name))


def from_numpy(write):
    file = io.BytesIO()
    write(file, np.ones(2))
    return file.getvalue()


@pytest.mark.parametrize(("is_zip", "protocol"), FORMS)
def test_torch_under_any_suffix(is_zip, protocol):
    assert weights_format(file_of(save({}, is_zip, protocol).read_bytes(), "model.safetensors")) == "torch"


@pytest.mark.parametrize("length", [0x280, 0x4B50, 0x120108, 0x61A581])
def test_safetensors_whose_length_looks_like_another_format(length):
    assert weights_format(file_of(struct.pack("<Q", length) + b"{}".ljust(length))) == "safetensors"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git-LFS"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (b"GGUF\3\0\0\0" + b"{" + bytes(7), "GGUF.*ggml"),
        *((start + bytes(20), "ggml") for start in (b"lmgg", b"fmgg", b"tjgg")),
        (struct.pack("<2i", 20240326, 3) + bytes(20), r"llm\.c"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "HDF5.*TensorFlow"),
        (b"\x81\xabtransformer\x84\xa1h", "Flax"),
        (b"\x08\x07\x12\x07pytorch\x1a\x052.0.0", "ONNX"),
        (from_numpy(np.savez), r"\.npz"),
        (from_numpy(np.save), r"\.npy"),
        (b'{"model_type": "any"}', "neither a torch nor a safetensors"),
        (pickle.dumps({"weight": [1.0]}, 2), "neither a torch nor a safetensors"),
        (np.linspace(1, 2, 99).tobytes(), "neither a torch nor a safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(content, words):
    with pytest.raises(GptmapError, match=f"model.bin is .*{words}"):
        weights_format(file_of(content))


def test_a_part_of_a_tensorflow_checkpoint():
    with pytest.raises(GptmapError, match="TensorFlow"):
        weights_format(file_of(bytes(64), "model.ckpt.data-00000-of-00001"))


@pytest.mark.parametrize("form", ["zip", "old", "safetensors"])
def test_a_file_cut_anywhere_is_called_truncated(form):
    whole = SAFETENSORS if form == "safetensors" else save({"a": torch.ones(2)}, form == "zip").read_bytes()

    def read_any(file):
        return read(file.path) if weights_format(file) == "torch" else read_safetensors(file)

    for length in [*range(1, 40), *range(40, len(whole), 7), len(whole) - 1]:
        with pytest.raises(GptmapError, match="truncated"):
            read_any(file_of(whole[:length]))


def test_safetensors_are_not_read_as_torch():
    with pytest.raises(GptmapError, match="is a safetensors file"):
        read(file_of(SAFETENSORS).path)


def folder_of(names):
    for name in names.split():
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).touch()
    return Path("run")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("model.ckpt.index model.ckpt.data-00000-of-00001 hparams.json", "TensorFlow"),
        ("config.json tf_model.h5 flax_model.msgpack", "TensorFlow"),
        ("config.json flax_model.msgpack", "Flax"),
        ("latest global_step9/mp_rank_00_model_states.pt", "without the optim_states.pt files"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", "without the optim_states.pt files"),
        ("params.json consolidated.00.pth", "Meta's own format"),
        ("latest_checkpointed_iteration.txt release/mp_rank_00/model_optim_rng.pt", "Megatron"),
        ("mp_rank_00/model_optim_rng.pt", "Megatron"),
        ("model.gguf", "GGUF"),
        ("model.onnx", "ONNX"),
    ],
)
def test_other_programs_folders(names, words):
    message = foreign_folder(folder_of(names))
    assert message.startswith("run ")
    assert words in message


@pytest.mark.parametrize("names", ["config.json last.ckpt", "params.json best.pth", "latest model.pt"])
def test_ordinary_folders(names):
    assert foreign_folder(folder_of(names)) == ""
