"""Real MPI, on this host."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gptmap

from support import GPT2, files, weights, write_model
from troubled_runs import command, listing

pytestmark = pytest.mark.any_stack

MPIEXEC = shutil.which("mpiexec", path=str(Path(sys.executable).parent)) or "mpiexec"
RANK = "from mpi4py import MPI\nrank = MPI.COMM_WORLD.Get_rank()\n"

# One rank is slow over its share, and says so once the other has finished its own.
ONE_SLOW_RANK = """
def dawdle(done, total):
    if rank != {slow} and done == total:
        with open("waiting", "w") as file:
            file.write(str(os.getpid()))
    while rank == {slow} and not os.path.exists("waiting"):
        time.sleep(0.01)
    if rank == {slow}:
        time.sleep(0.1)
        print("writing", flush=True)
        time.sleep(0.5)

process._progress_bar = lambda wanted, **_: contextlib.nullcontext(dawdle)
"""

# One rank is still starting when the other, which has a second's lead, waits for it inside MPI's own start.
ONE_LATE_RANK = """
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
    time.sleep(1)
    with contextlib.suppress(KeyboardInterrupt):
        print("late", flush=True)
        time.sleep(60)
    sys.exit(130)
"""

SIGNALS_AFTER_THE_RENAME = """
everyone = MPI.COMM_WORLD.allgather(os.getpid())

def hook(event, arguments):
    if event == "shutil.rmtree":
        print("signalled")
        for process in everyone:
            os.kill(process, signal.SIGINT)
            os.kill(process, signal.SIGTERM)

sys.addaudithook(hook)
"""

RECORDED_FLUSHES = """
record = open(f"flushes.{rank}", "w", buffering=1)
os.fsync = lambda descriptor: record.write(f"{os.fstat(descriptor).st_ino}\\n")
"""

OTHER_INODES = """
from gptmap.formats import source_file

source_file._signature = lambda status, real=source_file._signature: (status.st_ino + rank, *real(status)[1:])
"""


def launch(ranks, *arguments, trouble=""):
    return [MPIEXEC, "-n", str(ranks), *command(trouble and RANK + trouble, *arguments, "--mpi")]


def mpi(ranks, *arguments, trouble=""):
    return subprocess.run(launch(ranks, *arguments, trouble=trouble), capture_output=True, text=True, timeout=120)


def test_every_rank_does_its_share_of_an_identical_result(gpt2, convert):
    run = mpi(3, "to-ipu", gpt2, "out", "--tp", 4)
    alone = convert(gpt2, tp=4)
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
    assert run.stderr.count("error:") == 1
    assert run.stderr.count(words) == 1
    assert [path.name for path in Path().iterdir()] == ["model"]


@pytest.mark.parametrize(("slow", "target"), [(0, "mpiexec"), (1, "mpiexec"), (1, "the waiting rank")])
def test_ctrl_c_ends_every_rank_and_the_run_resumes(gpt2, convert, slow, target):
    arguments = ("to-ipu", gpt2, "out", "--tp", 4, "--jobs", 1)
    slowed = launch(2, *arguments, trouble=ONE_SLOW_RANK.format(slow=slow))
    with subprocess.Popen(slowed, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("writing")
            os.kill(process.pid if target == "mpiexec" else int(Path("waiting").read_text()), signal.SIGINT)
            printed, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert printed.count("writing") < 5  # of a dozen steps
    assert process.returncode != 0
    assert errors.count("interrupted") == 1
    assert errors.count("Traceback") == 0
    assert not Path("out").exists()
    assert "resumed" in mpi(2, *arguments, "--resume").stdout
    assert files(Path("out")) == files(convert(gpt2, tp=4))


def test_ctrl_c_before_every_rank_has_started(gpt2):
    late = [MPIEXEC, "-n", "2", *command(ONE_LATE_RANK, "to-ipu", gpt2, "out", "--tp", 4, "--mpi")]
    with subprocess.Popen(late, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("late")
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode != 0
    assert listing() == ["gpt2"]


def test_signals_after_the_rename_change_no_ranks_status(gpt2, convert):
    gptmap.to_ipu(gpt2, "out", tp=2)
    run = mpi(2, "to-ipu", gpt2, "out", "--tp", 4, "--overwrite", trouble=SIGNALS_AFTER_THE_RENAME)
    assert "signalled" in run.stdout
    assert run.returncode == 0
    assert run.stderr == ""
    assert files(Path("out")) == files(convert(gpt2, tp=4))
    assert listing() == ["gpt2", "out"]


def test_each_rank_flushes_what_it_wrote(gpt2):
    run = mpi(2, "to-ipu", gpt2, "out", "--tp", 4, trouble=RECORDED_FLUSHES)
    written = int(re.search(r"rank 1: (\d+) tensors", run.stdout)[1])
    variables = {str(path.stat().st_ino) for path in Path("out/model").iterdir()}
    assert len(variables.intersection(Path("flushes.1").read_text().split())) == written
    assert variables <= set(Path("flushes.0").read_text().split())  # the leader adds each file's frame


def test_hosts_need_not_agree_on_inodes(gpt2, convert):
    run = mpi(2, "to-ipu", gpt2, "out", "--tp", 4, trouble=OTHER_INODES)
    assert run.returncode == 0, run.stderr
    assert files(Path("out")) == files(convert(gpt2, tp=4))
