"""Two runs never mix, and a killed run does not block the next. Other systems are simulated, by taking calls away."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gptmap
from gptmap import GptmapError
from gptmap.execution.staging import Claim

from support import cli, files, succeeds
from troubled_runs import PARTIAL, failing, killed_run, listing, paused_run, troubled_run

pytestmark = pytest.mark.any_stack

OTHER_HOST = "import socket\nsocket.gethostname = lambda: 'elsewhere'\n"


@pytest.fixture(params=["locks", "ENOSYS", "ENOLCK"])
def system(request):
    return "" if request.param == "locks" else failing("flock", getattr(errno, request.param))


def test_a_living_run_keeps_others_out_and_a_killed_one_does_not(gpt2, convert, system):
    succeeds("to-ipu", gpt2, "out", "--tp", 1)
    replace = ("to-ipu", gpt2, "out", "--tp", 4, "--overwrite")
    with paused_run(*replace, trouble=system) as process:
        before = files(PARTIAL)
        assert "Another gptmap run" in troubled_run(system, *replace).stderr
        assert "Another gptmap run" in cli(*replace).err  # from a mount that has locks
        assert files(PARTIAL) == before
        process.kill()
    run = troubled_run(system, *replace, "--resume")
    assert run.returncode == 0
    assert run.stderr == ""
    assert "resumed" in run.stdout
    assert files(Path("out")) == files(convert(gpt2, tp=4))
    assert listing() == ["gpt2", "out"]


def test_with_locks_a_run_that_was_killed_on_another_host_does_not_block(gpt2):
    killed_run("to-ipu", gpt2, "out", "--tp", 4, trouble=OTHER_HOST)
    assert "resumed" in succeeds("to-ipu", gpt2, "out", "--tp", 4, "--resume").out


def test_without_locks_it_does_until_its_claim_is_deleted(gpt2):
    killed_run("to-ipu", gpt2, "out", "--tp", 4, trouble=OTHER_HOST + failing("flock", errno.ENOSYS))
    (claim,) = PARTIAL.glob("*.elsewhere.claim")
    assert f"delete {claim.resolve()}" in cli("to-ipu", gpt2, "out", "--tp", 4).err
    claim.unlink()
    assert "resumed" in succeeds("to-ipu", gpt2, "out", "--tp", 4, "--resume").out


def test_a_run_that_is_taken_for_dead_stops_and_leaves_the_folder_to_its_successor(gpt2):
    successor = Claim(PARTIAL)
    left = {}

    def take_over(done, total):
        next(PARTIAL.glob("*.claim")).unlink()
        assert successor.acquire() is None
        left.update({name: data for name, data in files(PARTIAL).items() if name.endswith(".part")})

    with pytest.raises(GptmapError, match="has taken"):
        gptmap.to_ipu(gpt2, "out", tp=2, jobs=1, progress=take_over)
    assert {path.name: path.read_bytes() for path in PARTIAL.glob("*.part")} == left
    assert successor.is_held
    assert not Path("out").exists()


@pytest.mark.parametrize("has_locks", [True, False])
def test_runs_that_start_together_never_hold_the_folder_together(monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr("gptmap.execution.staging._lock", lambda path, locks: False)
    start = threading.Barrier(4)
    holders = set()
    most = []

    def contend(_):
        claim = Claim(PARTIAL)
        start.wait(timeout=30)
        if claim.acquire() is None:
            holders.add(claim)
            time.sleep(0.01)
            most.append(len(holders))
            holders.remove(claim)
            claim.withdraw()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(20)))
    assert max(most) == 1
