"""Real popxl-addons variables. This needs the Poplar SDK, and has never been run."""

import numpy as np
import pytest

import gptmap

from support import GPT2, assert_same, session_arrays, variables, weights

popxl = pytest.importorskip("popxl", reason="popxl comes only with the Poplar SDK")
addons = pytest.importorskip("popxl_addons", reason="popxl-addons needs the Poplar SDK")


def test_load_into_a_task_session(convert):
    expected = variables(convert(weights(GPT2), config=GPT2, tp=2))
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        sharded = ir.replica_grouping(stride=1, group_size=1)
        state = {}
        for name, array in expected.items():
            grouping = sharded if array.shape[0] == 2 else None
            state[name] = popxl.variable(np.zeros_like(array), name=name.replace(".", "_"), replica_grouping=grouping)
    session = addons.TaskSession([], [], addons.NamedTensors.from_dict(state), ir=ir, device_desc="ipu_model")
    gptmap.load_into(session, weights(GPT2), config=GPT2)
    assert_same(session_arrays(session), expected)
