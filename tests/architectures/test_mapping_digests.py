"""Every variable against the digests of what Graphcore's own mapping produces."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from support import DATA, succeeds, variables, write_model

CASES = [
    pytest.param(case, id=path.stem, marks=[pytest.mark.hub] * ("source" in case))
    for path in sorted((DATA / "cases").glob("*.json"))
    for case in [json.loads(path.read_text())]
]


@pytest.mark.parametrize("case", CASES)
def test_variables_are_graphcores(case):
    source = case.get("source") or write_model(Path("source"), case["hf_config"])
    flags = [f"--{k.replace('_', '-')}={'fresh' if v is True else v}" for k, v in case["options"].items()]
    succeeds("to-ipu", source, "out", "--layout", case["layout"], "--pad-rows", "zero", *flags)

    found = variables(Path("out"))
    assert sorted(found) == sorted(case["variables"])
    for name, expected in case["variables"].items():
        array = found[name]
        digest = expected["sha256"]
        assert (list(array.shape), array.dtype.name) == (expected["shape"], expected["dtype"]), name
        if "sha256_new_rows_zeroed" in expected:
            digest = expected["sha256_new_rows_zeroed"]
            new_rows = array.reshape(-1, 64)[131:134]
            assert 0.015 < new_rows.astype(float).std() < 0.02
            assert np.abs(new_rows).max() <= np.float16(0.04)
            new_rows[:] = 0
        assert digest in (None, hashlib.sha256(array.tobytes()).hexdigest()), name
