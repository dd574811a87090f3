"""Sound input converts whatever the system, torch or other threads do."""

import io
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import gptmap
from gptmap.formats.source_file import WholeReadFile

from families import GPT2
from sources import save_torch
from support import files, succeeds, torch_weights, write_config


def test_a_short_read_is_asked_again():
    class Stingy(io.FileIO):
        def read(self, size=-1):
            return super().read(min(size, 3))

    class Both(WholeReadFile, Stingy):
        pass

    Path("file").write_bytes(b"0123456789")
    with Both("file") as file:
        assert file.read(8) == b"01234567"
        assert file.read(8) == b"89"


def test_a_tensor_with_torchs_negative_bit(convert):
    tensors = torch_weights(GPT2)
    negated = {name: torch._neg_view(-tensor) for name, tensor in tensors.items()}
    assert files(convert(negated, config=GPT2, tp=2)) == files(convert(tensors, config=GPT2, tp=2))


def test_threads_leave_the_warning_filters_alone():
    save_torch(torch_weights(GPT2), write_config(Path("model"), GPT2) / "pytorch_model.bin")
    gptmap.to_ipu("model", "first", tp=2)
    before = warnings.filters, list(warnings.filters)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: gptmap.to_ipu("model", f"out-{number}", tp=2, sync=False), range(24)))
    assert warnings.filters is before[0]
    assert warnings.filters == before[1]


def test_a_tokenizers_own_module_is_named(gpt2):
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_letters.Letters", None]}}
    (gpt2 / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "tokenization_letters" in succeeds("to-ipu", gpt2, "out", "--tp", 2).err
