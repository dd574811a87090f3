import os

import pytest

# The tests already run on every core, where the threads of torch and numpy would only spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

collect_ignore = ["tests/doubles"]  # they can be imported only once a test has put them together


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    """For the examples in docstrings too."""
    monkeypatch.chdir(tmp_path)
