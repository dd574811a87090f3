"""What each application's graph does with its variables, which the variables of a conversion need not show."""

import numpy as np
import pytest

from gptmap.architectures import MODEL_TYPES
from gptmap.architectures.bloom.mapping import causal_mask
from gptmap.model.dims import LOGITS, TOKENS
from gptmap.model.table import Task

from families import GPTJ
from spoiling import Converted

EVERY_LAYOUT = [layout for model_type in MODEL_TYPES for layout in model_type.table.layouts]
BY_NAME = {layout.name: layout for layout in reversed(EVERY_LAYOUT)}


def names(condition):
    return {layout.name for layout in EVERY_LAYOUT if condition(layout)}


def test_tasks():
    assert names(lambda layout: layout.task is Task.BARE) == names(lambda layout: layout.name.endswith("-model"))
    assert names(lambda layout: layout.task is Task.PRETRAINING) == {"gpt2-pretraining", "gpt2-pretraining-2d"}


def test_which_graphs_have_two_degrees():
    assert names(lambda layout: layout.two_dimensional) == {"gpt2-pretraining-2d", "bloom-lm", "bloom-model"}


def test_which_graphs_keep_the_logits_of_padding():
    expected = {"gpt2-pretraining", "gpt2-pretraining-2d", "t5-lm", "bloom-lm"}
    assert names(lambda layout: not layout.truncates_logits) == expected


def test_which_graphs_cannot_be_built_for_a_vocabulary_that_needs_padding():
    found = {layout.name: layout.exact_vocab for layout in EVERY_LAYOUT if layout.exact_vocab}
    assert found == {"gptj-lm": LOGITS, "t5-lm": LOGITS, "bloom-lm": TOKENS}


def test_which_graph_may_leave_the_offsets_to_the_host():
    assert names(lambda layout: not layout.has_offsets) == {"gpt2-generation"}


@pytest.mark.parametrize(
    ("layout", "variable", "file"),
    [
        ("gpt2-pretraining-2d", "decoder.11.attention.ln_1.bias", "decoder.11.fwd.attention.ln_1.bias.npy"),
        ("gpt2-pretraining-2d", "optim.embeddings.word.weight.step", "embeddings.optim.word.weight.step.npy"),
        ("bloom-lm", "transformer.embedding.weight_1", "embedding.weight_1.npy"),
    ],
)
def test_mapped_files(layout, variable, file):
    assert BY_NAME[layout].mapped_file(variable) == file


def test_padding_is_zero_but_for_the_bias_of_a_head():
    arrays = Converted({**GPTJ, "vocab_size": 130}, dtype="float32").arrays
    assert arrays["lm_head.head.bias"].ravel()[130:].tolist() == [-1e4, -1e4]
    assert not arrays["lm_head.head.weight"][-1, :, -2:].any()
    assert not arrays["transformer.embeddings.word.weight"].reshape(-1, 64)[130:].any()


def test_blooms_mask_in_float32():
    found = causal_mask({"sequence_length": 2}, "float32").read("float32")
    assert np.array_equal(found, [[0, -1e4], [0, 0]])
