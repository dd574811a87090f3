"""Right conversions that a test can damage."""

import warnings
from unittest import mock

import numpy as np
import pytest
import transformers

import gptmap
from gptmap import HostSession

from support import session_arrays, weights

EXPECTED_WARNINGS = "The QKV bias of|The stock graph would compute|The model uses the exact GELU"


def skip_unless_computable(config):
    if config["model_type"] == "llama" and not hasattr(transformers, "LlamaModel"):
        pytest.skip(f"transformers {transformers.__version__} has no Llama")


class Converted:
    """The variables of a right conversion, by their names without `fwd.`."""

    def __init__(self, config, tensors=None, adapted=False, pad_rows=None, **options):
        skip_unless_computable(config)
        self.config = config
        self.tensors = weights(config) if tensors is None else tensors
        self.options = {"config": config, "graph": options.get("graph"), "allow_config_mismatch": adapted}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", EXPECTED_WARNINGS)
            options = {"tp": 4, **options}
            if "vocab_size" not in options:
                degrees = {name: options[name] for name in ("tp", "tp2", "attention_tp", "layout") if name in options}
                options["vocab_size"] = gptmap.plan(self.tensors, config=config, **degrees).degrees[0].vocab_size
            session = HostSession(config, **options)
            gptmap.load_into(session, self.tensors, pad_rows=pad_rows, allow_overflow=True, **self.options)
        self.arrays = {name[4:] if name.startswith("fwd.") else name: x for name, x in session_arrays(session).items()}

    def verify(self, spoil=None, tokens=24, **options):
        """`spoil` changes a copy of the variables. Few tokens keep the tests quick."""
        arrays = {name: array.copy() for name, array in self.arrays.items()}
        if spoil:
            spoil(arrays)
        with warnings.catch_warnings(), mock.patch("gptmap.graphs.stages.MOST_TOKENS", tokens):
            warnings.filterwarnings("ignore", EXPECTED_WARNINGS)
            return gptmap.verify(HostSession.from_arrays(arrays), self.tensors, **{**self.options, **options})

    def faults(self, spoil, **options):
        """Of a result that must have failed."""
        result = self.verify(spoil, **options)
        assert not result
        return " ".join(result.failures)


def setting(name, index, value):
    def spoil(arrays):
        arrays[name][index] = value

    return spoil


def stepping(name, index, steps=1):
    """Move an element away from zero by this many of its last bit."""

    def spoil(arrays):
        arrays[name].view(f"u{arrays[name].itemsize}")[index] += np.uint8(steps)

    return spoil
