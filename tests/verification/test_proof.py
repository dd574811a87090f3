"""The proof's bookkeeping and gates, on a toy graph whose every stage multiplies its input by one weight."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from gptmap import GptmapError
from gptmap.architectures.gptj import mapping as gptj
from gptmap.formats.stored import ArraySpec, MemoryArray
from gptmap.graphs.stages import HeadUse, Stage, StageReading
from gptmap.ipu.probe import overflow_advice
from gptmap.verification.findings import Findings
from gptmap.verification.moments import OptimizerState
from gptmap.verification.proof import CheckpointUnderTest, prove

from families import GPT2
from spoiling import Converted, setting
from support import WTE

TABLE = np.float32([[3.0, 4, 0], [0, 5, 12], [8, 0, 6]])
EMBEDDING = Stage("The embedding", lambda ids: TABLE[ids], lambda _, ids: TABLE[ids])


def layer(number, own=2.0, expected=2.0, **fields):
    return Stage(f"Layer {number}", lambda x: x * own, lambda _, x: x * expected, layer=number, **fields)


def saying(**fields):
    return lambda weights: StageReading(**fields)


def proved(*stages, stored=(), peaks=(), dtype="float16", source_dtype="float32", head=None, optimizer=None):
    """`peaks` has the largest value of each stage after the embedding."""
    taken = iter([{}, *({"residual": value} for value in peaks)])
    variables = SimpleNamespace(stored={array.name: array for array in stored})
    graph = SimpleNamespace(stages=lambda _: [EMBEDDING, *stages], variables=variables, head=head)
    graph.peaks = SimpleNamespace(take=lambda: next(taken, {}))
    source = {"w": MemoryArray("w", np.full(3, 2, np.float16 if source_dtype == "float16" else np.float32))}
    if source_dtype == "bfloat16":  # numpy has none, and no stage reads it
        source = {"w": ArraySpec("w", (3,), source_dtype)}
    overflow = partial(overflow_advice, model_type=gptj.MODEL_TYPE)
    subject = CheckpointUnderTest(graph, OptimizerState({}, {}), dtype, 3, "a toy", overflow)
    return prove(subject, source, optimizer, SimpleNamespace(ids=np.arange(3), source="three"), Findings())


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(("share", "passes"), [(0.95, True), (1.05, False)])
@pytest.mark.parametrize(("number", "expected", "size"), [(0, 5, 4), (0, 1, 0.01), (None, 5, 5)])
def test_an_error_is_relative_to_a_layers_update_or_another_stages_output(number, expected, size, share, passes, sign):
    result = proved(layer(number, expected + sign * share * 2e-3 * size, expected))
    assert result.passed == passes
    assert len(result.layer_errors) == (0 if number is None else 1)


def test_an_output_that_is_no_number_fails():
    assert not proved(layer(0, own=np.nan))


def test_an_output_of_zeros_passes():
    assert proved(layer(None, 0, 0))


def test_after_a_fault_later_layers_are_judged_on_sound_input():
    result = proved(layer(0), layer(1, own=np.nan), layer(2), layer(3), layer(4, own=3))
    assert result.first_divergent_layer == 1
    assert [failure[:12] for failure in result.failures] == ["Layer 1 is t", "Layer 4 has "]
    assert result.layer_errors[2:] == pytest.approx([0, 0, 1])


def test_the_figures_are_of_the_graphs_own_output_after_a_fault_too():
    assert proved(layer(0, own=3), layer(1), head=HeadUse()).logit_error == 12 * (6 - 4)


def test_what_a_reading_finds_is_told():
    result = proved(layer(0, own=9, read=saying(faults=["One.", "Two."], notes=["A note.", "A note."])))
    assert result.failures == ("Layer 0 is the first that diverges: One.", "Two.")
    assert result.notes == ("A note.",)


@pytest.mark.parametrize(("error", "passes"), [(1.9e-3, True), (2.1e-3, False), (np.nan, False)])
def test_a_rewritten_source_must_compute_what_the_source_does(error, passes):
    rewritten = np.full(3, 2 + error, np.float32)
    stage = Stage("A layer", lambda x: x * rewritten, lambda weights, x: x * weights("w"), layer=0)
    result = proved(replace(stage, read=saying(rewritten={"w": rewritten})))
    assert ["computes something else" in failure for failure in result.failures] == ([] if passes else [True])


def test_variables_without_a_source_are_checked_too():
    stored = [MemoryArray(name, np.float32([1, value])) for name, value in {"c": 2, "n": np.inf, "x": 0}.items()]
    constant, new, stranger = proved(layer(0, constants={"c": np.ones(2)}, new=["n"]), stored=stored).failures
    assert "c differs from its formula" in constant
    assert new == "n holds NaN or infinity."
    assert stranger == "The graph has no variable x."


@pytest.mark.parametrize(
    ("peak", "dtype", "passes"), [(65504, "float16", True), (65504.5, "float16", False), (1e9, "float32", True)]
)
def test_the_largest_value_of_float16(peak, dtype, passes):
    assert proved(layer(0), peaks=[peak], dtype=dtype).passed == passes


def test_after_a_fault_the_peaks_of_the_run_on_sound_input_are_not_the_graphs():
    result = proved(layer(0, own=3), layer(1), peaks=[1, 7e4, 2])
    assert [peak.value for peak in result.float16_peaks] == [1, 2]


def test_the_first_overflow_is_named():
    (failure,) = proved(layer(0), layer(1), layer(2), peaks=[1, 7e4, 9e4]).failures
    assert "first in layer 1: 70,000" in failure


@pytest.mark.parametrize(
    ("dtype", "source_dtype", "stored_dtype", "is_lossless"),
    [
        ("float32", "float16", "float32", True),
        ("float16", "float16", "float16", True),
        ("float16", "float32", "float16", False),
        ("float16", "bfloat16", "float16", False),
        ("float32", "float32", "uint16", False),
    ],
)
def test_rounding_is_blamed_only_where_there_is_any(dtype, source_dtype, stored_dtype, is_lossless):
    stages = [layer(0, own=2 + 2**-10, new=["n"]), layer(1)]
    stored = [MemoryArray("n", np.zeros(2, stored_dtype))]
    result = proved(*stages, stored=stored, dtype=dtype, source_dtype=source_dtype, head=HeadUse())
    assert result.rounding_logit_error == (0 if is_lossless else 24 * 2**-10)


@pytest.mark.parametrize(("count", "last"), [(20, "19"), (21, "There are 1 more faults.")])
def test_twenty_faults_are_listed(count, last):
    failures = proved(layer(None, read=saying(faults=list(map(str, range(count)))))).failures
    assert len(failures) == count
    assert failures[-1] == last


def test_an_optimizer_file_needs_optimizer_state():
    assert "no optimizer state" in proved(optimizer=({}, {}, {})).failures[0]


def test_a_variable_that_two_stages_use_has_one_fault():
    result = Converted(GPT2).verify(setting("transformer.embeddings.word.weight", (0, 0, 0), 9))
    assert ["differs from" in failure for failure in result.failures] == [True]


def test_infinity_in_the_source_is_found_behind_an_earlier_fault():
    converted = Converted(GPT2)
    converted.tensors[WTE][0, 0] = 9
    converted.tensors[WTE][-1, -1] = np.inf
    with pytest.raises(GptmapError, match="proves nothing"):
        converted.verify()
