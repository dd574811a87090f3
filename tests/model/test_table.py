"""What the tables say that no variable's bytes show: order, roles, classes and axes."""

import numpy as np
import pytest
import torch

from gptmap.architectures import parse_config
from gptmap.architectures.bloom.mapping import alibi
from gptmap.architectures.llama import mapping as llama
from gptmap.model.dims import Axis
from gptmap.model.table import Linear, Role

from families import BLOOM, FAMILIES, LAYOUTS
from support import blank_model


def role_in(model, name):
    """As torch's modules tell it."""
    path, _, kind = name.rpartition(".")
    module = model.get_submodule(path)
    if module is model.get_output_embeddings():
        return Role.HEAD if kind == "weight" else Role.HEAD_BIAS
    if isinstance(module, torch.nn.Embedding):
        return Role.WORD_EMBEDDING if module.weight is model.get_input_embeddings().weight else Role.LOOKUP
    if path == "score":
        return Role.SCORE
    if kind == "bias":
        return Role.BIAS
    return Role.MATRIX if module.weight.ndim == 2 else Role.GAIN


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_have_the_order_shapes_and_roles_of_transformers_parameters(name):
    config = parse_config(LAYOUTS[name], "config")
    model_type = config.model_type
    sizes = {**config.sizes, "classes": 3}
    layout = model_type.layout_named(name)
    conventions = model_type.conventions
    model = blank_model(LAYOUTS[name], model_type.hf_class(layout))
    expected = []
    for key, parameter in model.named_parameters():
        bare = conventions.head if key == conventions.live_head() else key.replace(conventions.prefix, "", 1)
        expected.append((bare, tuple(parameter.shape), role_in(model, key)))
    roles = {key: weight.role for weight in model_type.table.weights(layout, 2) for key in weight.hf}
    found = [(key, shape, roles[key]) for key, shape in model_type.table.hf_shapes(layout, sizes).items()]
    if name == "t5-lm" and len(expected) < len(found):  # transformers 5 ties every new one
        assert found.pop() == ("lm_head.weight", (132, 64), Role.HEAD)
    assert found == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_which_families_cut_attention_apart(family):
    table = parse_config(FAMILIES[family], "config").model_type.table
    assert table.has_axis(Axis.ATTENTION) == (family in ("llama", "gptneox"))


@pytest.mark.parametrize("heads", [1, 2, 3, 6, 7, 12, 16, 112])
def test_alibi_is_transformers(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    expected = build_alibi_tensor(torch.ones(1, 5), heads, torch.float32)[:, 0].numpy()
    found = alibi({"heads": heads, "sequence_length": 5}, "float32")
    assert found.read("float32") == pytest.approx(expected, rel=1e-5)
    assert np.array_equal(found[-1:, 2:].read("float32"), found.read("float32")[-1:, 2:])


def test_blooms_sequence_length_is_its_applications_by_default():
    assert parse_config(BLOOM, "config").model_type.table.session_sizes == {"sequence_length": 2048}


@pytest.mark.parametrize("row", ["embeddings.word.weight", "head.weight", "attention.misspelt.weight"])
def test_a_form_for_a_row_outside_the_layers_raises(row):
    with pytest.raises(ValueError, match=f"no layer has {row}"):
        llama.TABLE.with_layer_rows({row: Linear("other.weight")}, ())
