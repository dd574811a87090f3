"""Real MPI, on this host."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gptmap

from support import GPT2, GPTMAP, files, weights, write_model

MPIEXEC = shutil.which("mpiexec", path=str(Path(sys.executable).parent)) or "mpiexec"


def mpi(ranks, *arguments):
    command = [MPIEXEC, "-n", str(ranks), *GPTMAP, *map(str, arguments), "--mpi"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_every_rank_does_its_share_of_an_identical_result(gpt2, convert):
    run, alone = mpi(3, "to-ipu", gpt2, "out", "--tp", 4), convert(gpt2, tp=4)
    assert run.returncode == 0, run.stderr
    assert files(Path("out")) == files(alone)
    assert run.stdout.count("Wrote") == 1
    shares = [float(size) for size in re.findall(r"rank \d: \d+ tensors, ([\d.]+) kB", run.stdout)]
    assert len(shares) == 3
    assert max(shares) < 1.1 * min(shares)


@pytest.mark.parametrize(("command", "options"), [("to-hf", {}), ("reshard", {"tp": 2})])
def test_other_commands(gptj, convert, command, options):
    checkpoint = convert(gptj, tp=4, optimizer="fresh")
    run = mpi(2, command, checkpoint, "out", *(f"--{name}={value}" for name, value in options.items()))
    assert run.returncode == 0, run.stderr
    assert files(Path("out")) == files(convert(checkpoint, getattr(gptmap, command.replace("-", "_")), **options))


@pytest.mark.parametrize(("tp", "words"), [(4, "holds NaN"), (3, "Degrees that fit")])
def test_one_failure_ends_all_with_one_message_and_no_output(tp, words):
    tensors = weights(GPT2)
    tensors["transformer.h.0.mlp.c_proj.weight"][0, 0] = np.nan
    run = mpi(3, "to-ipu", write_model(Path("model"), GPT2, tensors), "out", "--tp", tp)
    assert run.returncode == 2
    assert (run.stderr.count("error:"), run.stderr.count(words)) == (1, 1)
    assert [path.name for path in Path().iterdir()] == ["model"]
