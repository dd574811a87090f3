"""From the logical model to Hugging Face's tensors."""

from __future__ import annotations

from typing import Mapping

from gptmap.formats.stored import ArraySpec
from gptmap.model.conventions import HeadTie
from gptmap.model.layout import Task
from gptmap.model.logical import Model
from gptmap.model.rows import Role
from gptmap.running.steps import Step
from gptmap.tensors.matrix import Matrix, same_values


def hf_tensors(model: Model, matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """The model's weights, or their moments, under transformers' names without the prefix."""
    tensors: dict[str, Matrix] = {}
    sizes = model.config.sizes
    for weight in model.table:
        if weight.hf:
            tensors.update(zip(weight.hf, weight.param.form.disassemble(matrices[weight.key], sizes)))
    return tensors


def tensor_steps(model: Model, matrices: Mapping[str, Matrix], dtype: str, suffix: str = "") -> dict[str, Step]:
    """A step for each of transformers' parameters, in their order and under the same names."""
    architecture, tensors = model.config.architecture, hf_tensors(model, matrices)
    sources = {name: model.names.get(weight.key, weight.key) for weight in model.table for name in weight.hf}
    steps = {}
    for name, shape in architecture.table.hf_shapes(model.layout, model.config.sizes).items():
        saved_name = architecture.saved_name(name, has_head=model.layout.task is not Task.BARE)
        steps[name] = Step.plain(sources[name], tensors[name], ArraySpec(saved_name + suffix, shape, dtype), "joined")
    return steps


def head_equals_embedding(model: Model) -> bool:
    """This reads both, up to their first difference."""
    head, embedding = model.matrix_of(Role.HEAD), model.matrix_of(Role.WORD_EMBEDDING)
    return head is not None and embedding is not None and same_values(head.T, embedding)


def may_stay_tied(model: Model) -> bool:
    """Whether the model has a head that is a copy of its embedding, unless training has changed one."""
    can_be_tied = model.config.architecture.conventions.tie is HeadTie.WHILE_EQUAL
    return can_be_tied and model.config.is_tied and model.layout.predicts_tokens
