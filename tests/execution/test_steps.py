"""Steps whose targets have another dtype than their bands, and files that cannot be preallocated."""

import platform
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gptmap
from gptmap.execution.executor import Executor
from gptmap.execution.steps import FolderPlan, Step
from gptmap.execution.writer import StagedFiles
from gptmap.formats.safetensors import SafetensorsContainer
from gptmap.formats.stored import ArraySpec
from gptmap.tensors import four_bit
from gptmap.tensors.matrix import from_array

pytestmark = pytest.mark.any_stack

VALUES = np.random.RandomState(0).standard_normal((40, 24)).astype(np.float32)


def to_bfloat16(values):
    return Step.plain("w", from_array("w", values).T, ArraySpec("x", values.T.shape, "bfloat16"))


def test_bfloat16_is_torchs_in_memory_and_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("gptmap.execution.executor.BAND_BYTES", 700)
    monkeypatch.setattr("gptmap.execution.executor.ENCODED_BYTES", 500)
    step = to_bfloat16(VALUES)
    expected = torch.from_numpy(VALUES).T.bfloat16().contiguous()
    array = Executor().to_arrays([step])["x"]
    assert array.dtype == np.uint16
    assert array.tobytes() == expected.view(torch.int16).numpy().tobytes()
    parts = StagedFiles(FolderPlan("x", [step], [SafetensorsContainer("file", step.targets)]), tmp_path)
    saved = load_file(parts.seal(parts.write(step, Executor().bands(step)))["file"])["x"]
    assert saved.dtype == torch.bfloat16
    assert torch.equal(saved, expected)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "w holds NaN"), (3.4e38, "w holds .* range of bfloat16")])
def test_what_bfloat16_cannot_hold_is_refused(value, cause):
    with pytest.raises(gptmap.GptmapError, match=cause):
        Executor().to_arrays([to_bfloat16(np.float32([[1, value]]))])


def test_encoded_bands_are_widened_to_their_targets():
    targets = [ArraySpec(name, (40, 3, 1), "float32") for name in ("scale", "bias")]
    targets.insert(0, ArraySpec("codes", (40, 3, 2), "uint16"))
    step = Step("w", from_array("w", VALUES), "float16", tuple(targets), encode=partial(four_bit.encode, "w", 8))
    narrow = four_bit.encode("w", 8, VALUES.astype(np.float16))
    for target, band, expected in zip(targets, next(Executor().bands(step)), narrow):
        assert band.tobytes() == expected.astype(target.dtype).tobytes()


WITHOUT_FALLOCATE = """
import ctypes, errno, os, struct
import gptmap

LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW, FALLOCATE = 0x50000, 0x7FFF0000, 285
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2
rules = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, FALLOCATE), (RETURN, 0, 0, FAIL | errno.EOPNOTSUPP)]
rules.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc = ctypes.CDLL(None, use_errno=True)
assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert libc.prctl(SECCOMP, FILTER, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
assert libc.fallocate(os.open("probe", os.O_CREAT | os.O_WRONLY), 0, 0, 1) == -1
assert ctypes.get_errno() == errno.EOPNOTSUPP

def interrupt(done, total):
    if done > total / 2:
        raise KeyboardInterrupt

try:
    gptmap.to_hf("ipu", "out", progress=interrupt)
except KeyboardInterrupt:
    gptmap.to_hf("ipu", "out", resume=True)
"""


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs seccomp on x86-64")
def test_export_and_resume_on_a_file_system_without_fallocate(gptj):
    gptmap.to_ipu(gptj, "ipu", tp=2)
    gptmap.to_hf("ipu", "expected")
    subprocess.run([sys.executable, "-c", WITHOUT_FALLOCATE], check=True)
    assert Path("out/model.safetensors").read_bytes() == Path("expected/model.safetensors").read_bytes()
