import pytest


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    """For the examples in docstrings too."""
    monkeypatch.chdir(tmp_path)
