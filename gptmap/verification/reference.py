"""The reference that `verify` compares with: transformers' own model, built empty and run one layer at a time."""

from __future__ import annotations

import copy
import threading
from contextlib import contextmanager
from typing import Any, Iterator, Mapping, Sequence
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.graphs.operations import as_graph_has_it
from gptmap.graphs.stages import SourceWeights, StackNames
from gptmap.model.config import ACTIVATION_KEYS, ModelConfig
from gptmap.version import installed_release, release_of

NEWER_KEYS = ("rope_parameters", "scale_decoder_outputs")  # releases before 5 pass over these in silence
# These say how to load or to call a model, and not what it computes.
LOADING_KEYS = ("model_type", "dtype", "torch_dtype", "attn_implementation", "_attn_implementation", "return_dict")


def as_tensor(values: np.ndarray) -> Tensor:
    """Return an array as a torch tensor. It is copied only if torch cannot share its memory."""
    return torch.from_numpy(np.require(values, requirements=["C", "A", "W"]))


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except GptmapError:
        raise
    except Exception as error:  # a setting that it does not understand raises anything
        raise GptmapError(f"transformers {transformers.__version__} cannot compute this model: {error!r}") from error


class ReferenceModel:
    """transformers' model for the source's config, whose layers and norms can be run one by one."""

    def __init__(self, config: ModelConfig, stacks: Sequence[StackNames], tokens: int) -> None:
        """Build the model without weights, from the config as the user gave it and not as gptmap has parsed it."""
        _check_release(config)
        with _refusing():
            model_class = getattr(transformers, config.model_type.classes.body)
            self.settings = model_class.config_class.from_dict(_fields_for_this_release(config))
            model = _built_empty(model_class, _for_one_layer_at_a_time(self.settings, stacks[0], tokens))
        self._stacks = {names.module: _ReferenceStack(model, names, tokens) for names in stacks}

    @property
    def output_scale(self) -> float:
        settings = self.settings
        is_older = installed_release("transformers") < (5,)
        says_so = settings.tie_word_embeddings if is_older else getattr(settings, "scale_decoder_outputs", False)
        return float(settings.hidden_size**-0.5) if says_so and len(self._stacks) > 1 else 1.0

    def layer(
        self, number: int, weights: SourceWeights, x: np.ndarray, stack: str = "", memory: np.ndarray | None = None
    ) -> np.ndarray:
        inputs = {} if memory is None else {"encoder_hidden_states": as_tensor(memory)[None]}
        return self._stacks[stack].layer(number, weights, as_tensor(x), inputs).numpy()

    def norm(self, name: str, weights: SourceWeights, x: np.ndarray, stack: str = "") -> np.ndarray:
        return self._stacks[stack].norm(name, weights, as_tensor(x)).numpy()


def _check_release(config: ModelConfig) -> None:
    """Refuse a release of transformers that is too old to compute this model correctly."""
    import transformers  # it replaces its own module as its models are imported

    version, what = config.oldest_transformers()
    if release_of(transformers.__version__) < release_of(version):
        raise GptmapError(
            f"Verifying {what} needs transformers {version} or later, and {transformers.__version__} is installed.\n"
            "Upgrade it, or verify on another machine. Converting does not need it."
        )


def _fields_for_this_release(config: ModelConfig) -> dict[str, Any]:
    has_newer_tie = config.as_given.get("tie_word_embeddings", config.is_tied) != config.is_tied
    is_newer = has_newer_tie or any(key in config.as_given for key in NEWER_KEYS)
    is_too_old = is_newer and installed_release("transformers") < (5,)
    given: dict[str, Any] = copy.deepcopy(dict(config.fields if is_too_old else config.as_given))
    # transformers 5 checks the types of numbers, and some JSON writers make 2.0 of 2, or 0 of 0.0.
    for key, kind in config.declared_keys().items():
        if isinstance(given.get(key), (int, float)) and kind in (int, float, bool):
            given[key] = limits.whole(given[key]) if kind is int else kind(given[key])
    config.translate(given)
    fields = {key: value for key, value in given.items() if key not in LOADING_KEYS}
    # The embedding is not run, so its tokens do not matter.
    return {**fields, "vocab_size": 1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}


def _for_one_layer_at_a_time(settings: Any, names: StackNames, tokens: int) -> Any:
    if not names.has_numbered_layers:
        setattr(settings, "num_layers" if settings.is_encoder_decoder else "num_hidden_layers", 1)
        settings.num_decoder_layers = 1
        if getattr(settings, "layer_types", None):  # the narrowest attention of any layer
            settings.layer_types = [max(settings.layer_types, key=lambda kind: kind != "full_attention")]
    if hasattr(settings, "n_positions"):  # older releases make a mask of this size in each layer
        settings.n_positions = tokens
    elif hasattr(settings, "max_position_embeddings") and installed_release("transformers") < (4, 45):
        settings.max_position_embeddings = tokens  # likewise; they are not trusted with scalings, which depend on it
    for key in ACTIVATION_KEYS if names.has_tanh_gelu else ():
        if hasattr(settings, key):
            setattr(settings, key, as_graph_has_it(getattr(settings, key)))
    return settings


def _built_empty(model_class: Any, settings: object) -> nn.Module:
    """Build a model whose parameters take no memory. Its buffers, such as rotary tables, are real."""
    builder = threading.get_ident()

    register = nn.Module.register_parameter

    def register_empty(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not parameter.is_meta and threading.get_ident() == builder:
            parameter = nn.Parameter(parameter.to("meta"), requires_grad=False)
        register(module, name, parameter)

    with mock.patch.object(nn.Module, "register_parameter", register_empty):  # torch 1.13 has no hook for this
        model: nn.Module = model_class(settings)
    return model.float().eval()


class _ReferenceStack:
    def __init__(self, model: nn.Module, names: StackNames, tokens: int) -> None:
        self._stack = model.get_submodule(names.module)
        self._attribute = names.layers
        self._prefix = names.module and f"{names.module}."
        self._layers = list(self._stack.get_submodule(names.layers).children())
        self._norms = {name: self._stack.get_submodule(name) for name in names.norms}
        for name in names.norms:
            setattr(self._stack, name, nn.Identity())
        if names.positions:
            width = self._stack.get_parameter(f"{names.positions}.weight").shape[1]
            setattr(self._stack, names.positions, nn.Embedding.from_pretrained(torch.zeros(tokens, width)))  # type: ignore[no-untyped-call]

    def layer(self, number: int, weights: SourceWeights, x: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Run one layer of transformers' model with the source's weights for that layer."""
        layer = self._layers[number % len(self._layers)]
        setattr(self._stack, self._attribute, nn.ModuleList([layer]))
        with _filled(layer, weights, f"{self._prefix}{self._attribute}.{number}"), _refusing():
            output: Tensor = self._stack(inputs_embeds=x[None], use_cache=False, **inputs)[0]
        return output[0]

    def norm(self, name: str, weights: SourceWeights, x: Tensor) -> Tensor:
        norm = self._norms[name]
        with _filled(norm, weights, f"{self._prefix}{name}"):
            output: Tensor = norm(x)
        return output


@contextmanager
def _filled(module: nn.Module, weights: SourceWeights, scope: str) -> Iterator[None]:
    """Put the source's weights into an empty module for the duration of the block."""

    def assign(name: str, parameter: nn.Parameter) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, parameter)

    empty = dict(module.named_parameters())
    try:
        for name in empty:
            assign(name, nn.Parameter(as_tensor(weights(f"{scope}.{name}")), requires_grad=False))
        yield
    finally:
        for name, parameter in empty.items():
            assign(name, parameter)
