"""transformers' own modules, built without weights and run one layer at a time on the source's."""

from __future__ import annotations

import re
import threading
from contextlib import contextmanager
from typing import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.module import register_module_parameter_registration_hook

from gptmap.errors import GptmapError
from gptmap.graphs.operations import Rotary

SourceWeights = Callable[[str], Tensor]  # the source's tensors in float32, by transformers' names
ROTARY_MODULE_RELEASE = "4.45"  # from which a model has one module for its rotary tables, of every kind


def need_transformers(version: str, what: str) -> None:
    """An older release either lacks the model, or silently computes another."""
    import transformers

    if release_of(transformers.__version__) < release_of(version):
        raise GptmapError(
            f"Verifying {what} needs transformers {version} or later, and {transformers.__version__} is installed.\n"
            "Upgrade it, or verify on another machine. Converting does not need it."
        )


def release_of(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@contextmanager
def _refusing() -> Iterator[None]:
    import transformers

    try:
        yield
    except Exception as error:  # a setting that it does not understand raises anything
        raise GptmapError(f"transformers {transformers.__version__} cannot compute this model: {error!r}") from error


def build_empty_model(class_name: str, **settings: object) -> nn.Module:
    """Return a model whose buffers are real, and whose parameters take no memory and no time to initialise."""
    import transformers

    builder = threading.get_ident()

    def make_empty(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or threading.get_ident() != builder:
            return parameter
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    model_class = getattr(transformers, class_name)
    # The embedding is not run, so one token is enough.
    settings = {"vocab_size": 1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, **settings}
    with _refusing(), register_module_parameter_registration_hook(make_empty):  # type: ignore[arg-type]
        model: nn.Module = model_class(model_class.config_class(**settings))
    return model.float().eval()


def scaling_settings(scaling: Mapping[str, object] | None, other: Mapping[str, object]) -> dict[str, object]:
    """Scaled rotary angles may depend on the number of positions that the model was trained with."""
    if not scaling:
        return {}
    positions = {key: value for key, value in other.items() if key.endswith("max_position_embeddings")}
    return {"rope_scaling": dict(scaling), **positions}


class ReferenceModel:
    """One stack of a transformers model, cut down to the layers between its embedding and its final norm.

    `layers` and `norms` are the stack's attributes. `prefix` stands before them in the source's names.
    """

    def __init__(self, stack: nn.Module, layers: str, norms: Sequence[str], prefix: str = "") -> None:
        self._stack, self._attribute, self._prefix = stack, layers, prefix
        self._layers = list(stack.get_submodule(layers).children())
        self._norms = {name: stack.get_submodule(name) for name in norms}
        for name in norms:
            setattr(stack, name, nn.Identity())

    def layer(self, number: int, weights: SourceWeights, x: Tensor, **inputs: Tensor) -> Tensor:
        """A stack that was built with one layer runs every layer's weights through that one."""
        layer = self._layers[number % len(self._layers)]
        setattr(self._stack, self._attribute, nn.ModuleList([layer]))
        parameters = _parameters(layer, weights, f"{self._prefix}{self._attribute}.{number}")
        parameters = {f"{self._attribute}.0.{name}": tensor for name, tensor in parameters.items()}
        arguments = {"inputs_embeds": x[None], "use_cache": False, **inputs}
        with _refusing():
            output: Tensor = functional_call(self._stack, parameters, (), arguments)[0]
        return output[0]

    def norm(self, name: str, weights: SourceWeights, x: Tensor) -> Tensor:
        norm = self._norms[name]
        output: Tensor = functional_call(norm, _parameters(norm, weights, f"{self._prefix}{name}"), (x,))
        return output

    def rotary(self, tokens: int) -> Rotary:
        """Return the model's own tables, for angles that a config scales."""
        cos, sin = self._stack.get_submodule("rotary_emb")(torch.zeros(1), torch.arange(tokens)[None])
        return Rotary(cos[0].chunk(2, dim=-1)[0], sin[0].chunk(2, dim=-1)[0])


def _parameters(module: nn.Module, weights: SourceWeights, scope: str) -> dict[str, Tensor]:
    return {name: weights(f"{scope}.{name}") for name, _ in module.named_parameters()}
