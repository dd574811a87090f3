import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gptmap

from support import GPT2, GPTJ, write_model

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # torch and transformers are imported by now, and each full garbage collection would visit their million objects.
    gc.freeze()


@pytest.fixture
def gpt2():
    return write_model(Path("gpt2"), GPT2)


@pytest.fixture
def gptj():
    return write_model(Path("gptj"), GPTJ)


@pytest.fixture
def convert(tmp_path_factory):
    """Call a converting function into a new folder, and return that."""

    def run(source, function=gptmap.to_ipu, **options):
        return function(source, tmp_path_factory.mktemp("converted") / "out", **{"sync": False, **options}).path

    return run
