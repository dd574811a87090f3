"""Assembling gptmap's unsharded model from transformers' tensors, and taking it apart into them again."""

from __future__ import annotations

from functools import partial
from typing import Mapping

from gptmap.errors import warn
from gptmap.execution.steps import Step
from gptmap.formats.stored import ArraySpec, LazyArray
from gptmap.huggingface.key_check import check_keys, check_ties
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.model.config import HeadTie
from gptmap.model.dims import Sizes
from gptmap.model.table import Layout, Role, Task, Weight
from gptmap.model.unsharded import Model
from gptmap.tensors.matrix import ArrayMatrix, Matrix, concat, same_values


def assemble_model(source: HfStateDict, layout: Layout) -> Model:
    """Check a state dict, and build an unsharded model with the weights that this layout needs.

    A score head that the source lacks is not added here.
    """
    check_keys(source, layout)
    config = source.config_for(layout)
    tensors = source.tensors
    sizes = source.config.sizes
    if layout.classifies and config.default_layout.classifies and not config.classes:
        warn("The config is a classifier's, but the weights have no score head. The new one is untrained.")
    table = config.model_type.table.weights(layout, sizes["layers"])
    present = [weight for weight in table if weight.hf and weight.hf[0] in tensors]
    return Model(
        config,
        layout,
        weights={weight.key: assemble(weight, tensors, sizes) for weight in present},
        names={weight.key: " + ".join(tensors[name].name for name in weight.hf) for weight in present},
        origin=source.origin,
        tokenizer_files=source.tokenizer_files,
        checks=(partial(check_ties, source, layout),),
    )


def assemble(weight: Weight, tensors: Mapping[str, LazyArray], sizes: Sizes) -> Matrix:
    """Build one weight's (in, out) matrix from its Hugging Face tensors."""
    return weight.param.form.assemble([ArrayMatrix(tensors[name]) for name in weight.hf], sizes)


def hf_tensors(model: Model, matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """Rename a model's weights, or one of Adam's moments for them, to transformers' names without the prefix."""
    tensors: dict[str, Matrix] = {}
    sizes = model.config.sizes
    for weight in model.table:
        if weight.hf:
            for name, part in zip(weight.hf, weight.param.form.disassemble(matrices[weight.key], sizes)):
                tensors[name] = concat([tensors[name], part]) if name in tensors else part
    return tensors


def tensor_steps(model: Model, matrices: Mapping[str, Matrix], dtype: str, suffix: str = "") -> dict[str, Step]:
    """Return the instructions for writing each of transformers' tensors, in the order of `model.parameters()`."""
    model_type = model.config.model_type
    tensors = hf_tensors(model, matrices)
    sources = {name: model.names.get(weight.key, weight.key) for weight in model.table for name in weight.hf}
    steps = {}
    for name, shape in model_type.table.hf_shapes(model.layout, model.config.sizes).items():
        saved_name = model_type.saved_name(name, has_head=model.layout.task is not Task.BARE)
        steps[name] = Step.plain(sources[name], tensors[name], ArraySpec(saved_name + suffix, shape, dtype), "joined")
    return steps


def head_equals_embedding(model: Model) -> bool:
    """Whether the head has the same values as the embedding. Reading stops at the first difference."""
    head = model.matrix_of(Role.HEAD)
    embedding = model.matrix_of(Role.WORD_EMBEDDING)
    return head is not None and embedding is not None and same_values(head.T, embedding)


def may_stay_tied(model: Model) -> bool:
    """Whether an export should tie the head to the embedding if the two are still equal.

    That is so if the config ties them, in a family such as Llama whose graph stores them separately.
    """
    can_be_tied = model.config.model_type.conventions.tie is HeadTie.WHILE_EQUAL
    return can_be_tied and model.config.is_tied and model.layout.predicts_tokens
