"""The 2D layout, and its memory-mapped files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import HostSession

from support import (
    GPT2,
    PATCHED,
    assert_refused,
    assert_same,
    exported,
    files,
    put_variable,
    rounded,
    session_arrays,
    succeeds,
    variables,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:The QKV bias")
BIAS = "decoder.0.attention.heads.qkv_bias"


def test_replicas_of_an_uneven_mesh(gpt2, convert):
    found = variables(convert(gpt2, tp=4, tp2=2, dtype="float32", graph="corrected"))
    source = weights(GPT2)
    fused = source["transformer.h.0.attn.c_attn.weight"].reshape(2, 32, 3, 4, 16)
    assert np.array_equal(found["decoder.0.attention.heads.qkv.weight"][3 * 2 + 1], fused[1, :, :, 3].reshape(32, 48))
    assert np.array_equal(found[BIAS][2], source["transformer.h.0.attn.c_attn.bias"].reshape(3, 4, 16)[:, 2].ravel())
    assert found["embeddings.word.offset"].tolist() == [0, 48, 96, 144]


def test_the_state_of_graphcores_layer_tests(gpt2, convert):
    arrays = variables(convert(gpt2, tp=2, tp2=2))
    del arrays["head.loss.fwd.word_offset"]
    arrays = {name[5:] if name.startswith("head.") else f"transformer.{name}": x for name, x in arrays.items()}
    session = HostSession.from_arrays({name: np.zeros_like(array) for name, array in arrays.items()})
    gptmap.load_into(session, gpt2)
    assert_same(session_arrays(session), arrays)
    assert gptmap.verify(session, gpt2).passed
    assert gptmap.inspect(convert(session, gptmap.reshard, tp=1, config=GPT2)).tp2 == 2


@pytest.fixture
def mapped(gpt2):
    return gptmap.to_ipu(gpt2, "mapped", tp=4, tp2=2, dp=2, graph="corrected", memmap=True, optimizer="fresh").path


def test_memmap_files_are_the_variables_bytes(mapped, gpt2, convert):
    expected = variables(convert(gpt2, tp=4, tp2=2, dp=2, optimizer="fresh", graph="corrected", **PATCHED))
    assert len(list(mapped.glob("*.npy"))) == len(expected)
    for file, name in {
        "decoder.1.fwd.attention.heads.qkv.weight": "fwd.decoder.1.attention.heads.qkv.weight",
        "embeddings.fwd.word.offset": "fwd.embeddings.word.offset",
        "head.fwd.loss.fwd.word_offset": "fwd.head.loss.fwd.word_offset",
        "head.optim.head.ln_f.bias.step": "optim.head.head.ln_f.bias.step",
    }.items():
        assert (mapped / f"{file}.npy").read_bytes() == expected[name].tobytes()
    assert_same(variables(convert(mapped, gptmap.reshard, tp=4)), expected)
    assert gptmap.verify(mapped, gpt2).passed


def test_headerless_files_without_a_manifest(mapped, gpt2):
    (mapped / "gptmap.json").unlink()
    assert_refused("to-hf", mapped, "--config", gpt2, saying="--from-tp")
    assert_refused("to-hf", mapped, "--config", gpt2, "--from-tp", 2, "--from-tp2", 4, saying="bytes, expected")
    succeeds("to-hf", mapped, "hf", "--config", gpt2, "--from-tp", 4, "--from-tp2", 2)
    assert_same(exported(Path("hf")), rounded(weights(GPT2)))


def test_every_files_size_is_checked(mapped):
    with open(mapped / "decoder.1.optim.attention.ln_1.bias.first_order.npy", "ab") as file:
        file.write(b"\0\0\0\0")
    assert_refused("to-hf", mapped, saying="ln_1.bias.first_order.npy is 260 bytes, expected 256 bytes")


def test_a_trained_flat_folder_is_stale_and_its_saved_checkpoint_is_not(mapped, gpt2, convert):
    for step in mapped.glob("*.step.npy"):
        np.float32(5).tofile(step)
    assert "intermediate_bias" in succeeds("to-hf", mapped, "stale", "--salvage").err
    saved = Path("saved")
    shutil.copytree(mapped, saved / "model", ignore=shutil.ignore_patterns("*.json"))
    put_variable(saved, "fwd.decoder.0.feed_forward.intermediate_bias", np.ones((4, 64), np.float16))
    folder = convert(saved, gptmap.to_hf, config=gpt2, from_tp=4, from_tp2=2)
    assert exported(folder)["transformer.h.0.mlp.c_fc.bias"].tolist() == [1] * 256
    assert files(folder) != files(Path("stale"))


def test_only_the_2d_layout_has_two_degrees_or_maps_files(gpt2, gptj):
    assert_refused("to-ipu", gpt2, "--tp", 2, "--tp2", 2, "--layout", "gpt2-generation", saying="gpt2-pretraining-2d")
    assert_refused("to-ipu", gpt2, "--tp", 2, "--tp2", 3, saying="1, 2, 4, 8, 16, 32, 64")
    assert_refused("to-ipu", gptj, "--tp", 2, "--memmap", saying="gpt2-pretraining-2d")
