"""From the logical model into torch: a state dict, or the parameters of a live model."""

from __future__ import annotations

from typing import Any, Mapping

from gptmap.errors import GptmapError
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.names import EMBEDDING, HEAD, HEAD_BIAS, SCORE, bare, saved_name
from gptmap.huggingface.source import Source
from gptmap.huggingface.writer import tensor_steps, without_score_bias
from gptmap.model.logical import Model
from gptmap.model.table import Layout, Task
from gptmap.running.executor import Executor
from gptmap.running.steps import Step
from gptmap.tensors.matrix import same_values


def state_dict(model: Model, dtype: str) -> dict[str, Any]:
    import torch

    model = without_score_bias(model, dtype)
    arrays = Executor().to_arrays(tensor_steps(model, model.weights, dtype))
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if model.layout.predicts_tokens:
        tensors.setdefault(HEAD, tensors[saved_name(EMBEDDING, True)])
    return tensors


def layout_of(live: Source) -> Layout:
    """The layout that has the live model's heads."""
    has_head = HEAD in live.tensors or HEAD_BIAS in live.tensors
    task = Task.CLASSIFICATION if SCORE in live.tensors else Task.GENERATION if has_head else Task.BARE
    return live.config.architecture.layout_for(task)


def fill(live_model: Any, model: Model) -> None:
    """Every value is checked before the first parameter changes."""
    import torch

    parameters = {bare(name): tensor.detach() for name, tensor in live_model.state_dict().items()}
    if any(tensor.is_meta for tensor in parameters.values()):
        raise GptmapError("The model is on the meta device and cannot hold values. Call to_empty() first.")
    dtypes = {name: "float16" if tensor.dtype == torch.float16 else "float32" for name, tensor in parameters.items()}
    model = without_score_bias(model, dtypes["ln_f.bias"])
    steps = {bare(step.targets[0].name): step for step in tensor_steps(model, model.weights, "float32")}
    if HEAD in parameters and parameters[HEAD].data_ptr() != parameters[EMBEDDING].data_ptr():
        steps.setdefault(HEAD, steps[EMBEDDING])
    elif HEAD in steps and not same_values(steps.pop(HEAD).matrix, steps[EMBEDDING].matrix):
        raise GptmapError(
            "The model ties its head to its embedding, but the session's two differ.\n"
            "Build the model with tie_word_embeddings=False."
        )
    executor = Executor()
    _check_values(model, dtypes, executor)

    def write(step: Step) -> None:
        parameter = parameters[step.targets[0].name]
        rows = parameter if parameter.ndim == 2 else parameter[None]
        for (band,) in executor.bands(step):
            rows[: len(band)].copy_(torch.from_numpy(band))
            rows = rows[len(band) :]

    specs = {name: ArraySpec(name, step.targets[0].shape, dtypes[name]) for name, step in steps.items()}
    executor.run([Step.plain(step.source, step.matrix, specs[name]) for name, step in steps.items()], write)


def _check_values(model: Model, dtypes: Mapping[str, str], executor: Executor) -> None:
    """Reading is checking. The logical matrices lie as the session's do, so this costs no transpose."""
    steps = []
    for weight in model.table:
        matrix = model.weights[weight.key]
        for dtype in {dtypes[name] for name in weight.hf}:
            steps.append(Step.plain(weight.key, matrix, ArraySpec(weight.key, matrix.shape, dtype)))

    def read(step: Step) -> None:
        for _ in executor.bands(step):
            pass

    executor.run(steps, read)
