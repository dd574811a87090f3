import pytest

from launching import DOUBLES, forget_sdk


@pytest.fixture(autouse=True)
def probe(monkeypatch):
    """Put the doubles of the Poplar SDK on the path, and return their record."""
    monkeypatch.syspath_prepend(DOUBLES / "sdk")
    import probe

    yield probe
    forget_sdk()
