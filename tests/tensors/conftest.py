import shutil

import pytest

from gptmap.compiled import build, library


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """The kernel as this processor runs it, and as one without AVX2 does."""
    paths = {
        "native": build.compile_kernel(tmp_path_factory.mktemp("native"), ["-Wall", "-Werror"]),
        "portable": build.compile_kernel(tmp_path_factory.mktemp("portable"), ["-Wall", "-Werror", "-DPORTABLE"]),
    }
    return {name: path and library.load(path) for name, path in paths.items()}


@pytest.fixture(params=["numpy", "native", "portable"])
def engine(request, monkeypatch):
    """Runs a test with each way of doing the inner loops."""
    kernel = None
    if request.param in ("native", "portable"):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        kernel = request.getfixturevalue("builds")[request.param]
        assert kernel
    monkeypatch.setattr(library, "kernel", kernel)
    return request.param
