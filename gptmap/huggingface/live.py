"""Copying an unsharded model into torch, either as a new state dict or into the parameters of a live model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Mapping, cast

from gptmap.classifier import without_score_bias
from gptmap.errors import GptmapError
from gptmap.execution.executor import Executor
from gptmap.execution.steps import Step
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.assembly import head_equals_embedding, tensor_steps
from gptmap.huggingface.configs import unwrapped
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.model.config import HeadTie
from gptmap.model.table import Task
from gptmap.model.unsharded import Model

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel


def state_dict(model: Model, dtype: str) -> dict[str, torch.Tensor]:
    """Return the model's weights as the state dict of its transformers class."""
    import torch

    model = without_score_bias(model, dtype)
    model_type = model.config.model_type
    conventions = model.config.model_type.conventions
    steps = tensor_steps(model, model.weights, dtype)
    arrays = Executor().to_arrays(list(steps.values()))
    model.origin.check_unchanged()
    tensors = {name: torch.from_numpy(arrays[step.targets[0].name]) for name, step in steps.items()}
    if dtype == "bfloat16":
        tensors = {name: bits.view(torch.bfloat16) for name, bits in tensors.items()}
    tensors.update({name: tensors[original] for name, original in conventions.copies.items()})
    head = tensors.pop(conventions.head, tensors[model_type.embedding_name])
    has_head = model.layout.task is not Task.BARE
    named = {model_type.saved_name(name, has_head): tensor for name, tensor in tensors.items()}
    return {**named, conventions.live_head(): head} if model.layout.predicts_tokens else named


def fill(module: torch.nn.Module, target: HfStateDict, model: Model) -> None:
    """Copy a model's weights into a live transformers model, after checking every value.

    `module` is the model to fill, and `target` is the result of `open_source` for it.
    """
    import torch

    parameters = _parameters(module, target)
    if any(tensor.is_meta for tensors in parameters.values() for tensor in tensors):
        raise GptmapError("The model is on the meta device and cannot hold values. Call to_empty() first.")
    own_dtypes = {name: str(tensors[0].dtype).rpartition(".")[2] for name, tensors in parameters.items()}
    dtypes = {name: "float16" if dtype == "float16" else "float32" for name, dtype in own_dtypes.items()}
    model_type = model.config.model_type
    head = model_type.conventions.head
    embedding = model_type.embedding_name
    model = without_score_bias(model, dtypes[embedding])
    steps = tensor_steps(model, model.weights, "float32")

    is_tied = head in parameters and parameters[head][0].data_ptr() == parameters[embedding][0].data_ptr()
    must_untie = is_tied and head in steps and not head_equals_embedding(model)
    if must_untie and model_type.conventions.tie is not HeadTie.WHILE_EQUAL:
        raise GptmapError(
            "The model ties its head to its embedding, but the session's two differ.\n"
            "Build the model with tie_word_embeddings=False."
        )
    if is_tied and not must_untie:
        steps.pop(head, None)
    elif head in parameters:
        steps.setdefault(head, steps[embedding])
    executor = Executor()
    _check_values(model, dtypes, executor)
    if must_untie:
        parameters[head] = [_untie(module, target.tensors[head].name)]

    def write(step: Step) -> None:
        top = 0
        for (band,) in executor.bands(step):
            for parameter in parameters[step.targets[0].name]:
                rows = parameter if parameter.ndim == 2 else parameter[None]
                rows[top : top + len(band)].copy_(torch.from_numpy(band))
            top += len(band)

    specs = {name: replace(step.targets[0], name=name, dtype=dtypes[name]) for name, step in steps.items()}
    executor.run([Step.plain(step.source, step.matrix, specs[name]) for name, step in steps.items()], write)


def _parameters(module: torch.nn.Module, target: HfStateDict) -> dict[str, list[torch.Tensor]]:
    """Return the torch tensors to fill for each name.

    A name has several if the model keeps separate copies of a weight, as T5 may for its embedding.
    """
    state = module.state_dict()
    parameters = {}
    for name, stored in target.tensors.items():
        if name not in target.implied:
            tensors = (state[entry.name].detach() for entry in (stored, *target.copies.get(name, ())))
            distinct = {tensor.data_ptr(): tensor.T if name in target.flipped else tensor for tensor in tensors}
            parameters[name] = list(distinct.values())
    return parameters


def _untie(module: torch.nn.Module, parameter_name: str) -> torch.Tensor:
    """Give the head a parameter of its own, so that it no longer shares memory with the embedding."""
    import torch

    owner_name, _, attribute = parameter_name.rpartition(".")
    owner = module.get_submodule(owner_name)
    tied = getattr(owner, attribute)
    own = torch.nn.Parameter(torch.empty_like(tied), requires_grad=tied.requires_grad)
    setattr(owner, attribute, own)
    cast("PreTrainedModel", unwrapped(module)).config.tie_word_embeddings = False
    return own.detach()


def _check_values(model: Model, dtypes: Mapping[str, str], executor: Executor) -> None:
    """Read every weight, and refuse one that is not finite in the dtype that it is going to have."""
    steps = []
    for weight in model.table:
        for dtype in {dtypes[name] for name in weight.hf}:
            matrix = model.weights[weight.key]
            steps.append(Step.plain(weight.key, matrix, ArraySpec(weight.key, matrix.shape, dtype)))

    executor.check(steps)
