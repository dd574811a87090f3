"""Adapting the graph of Graphcore's Llama application to newer models, at run time."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np

from gptmap.api.drop_in import ModelLike, open_for_application
from gptmap.architectures.llama.config import LlamaConfig
from gptmap.architectures.llama.mapping import MODEL_TYPE
from gptmap.errors import GptmapError, os_errors
from gptmap.graphs.rotary import Rotary, scaled_frequencies
from gptmap.ipu.app_config import AppConfig
from gptmap.ipu.session import ADAPTATION
from gptmap.model.config import ModelConfig
from gptmap.model.mismatches import ConfigMismatch, Severity, check_cache, check_possible, scaling_kind

MODULE = "modelling.attention"
HEADS = "LlamaAttentionHeads"
TABLES = "trig_table_constants"
MENDED = ("rope_theta", "rope_scaling", "QKV biases", "sequence_length")
# With the cache, the graph makes its angles from one base for each frequency, and so the first must be 1.
SCALINGS_WITH_CACHE = ("default", "llama3")
SCALINGS = ("default", "llama3", "linear", "yarn")


@os_errors()
def adapt(config: Any, source: ModelLike) -> None:
    """Make Graphcore's Llama graph compute this model, in every session that is then built from this config.

    That covers any `rope_theta`, Llama 3's scaling and Qwen2's biases. Without the key-value cache it also covers
    linear and YaRN scaling, and keeps the rotary tables exact beyond 2048 positions. No file is changed.

    Args:
        config: The application's own config. Call this before a session is built from it.
        source: A transformers model, a path, a Hub id, or a PopXL checkpoint of any degree.

    Raises:
        GptmapError: The graph cannot be made to compute the model, the config does not describe it, or the
            application's code is not as expected. Nothing is changed then.
    """
    opened = open_for_application(source, AppConfig(config), MODEL_TYPE)
    if not isinstance(opened.config, LlamaConfig):
        raise GptmapError("This model does not run on Llama's graph.")
    adaptation = LlamaAdaptation(opened.config)
    adaptation.check_fits(config)
    patch_attention()
    setattr(config, ADAPTATION, adaptation)


class _Base(float):
    """A number that serves as the application's `rope_theta`, with the model's config attached.

    gptmap's replacement for the function that builds rotary tables reads that config.
    """

    model: LlamaConfig


class _Bases(np.ndarray):
    """An array that serves as the application's `rope_theta`, with the model's config attached.

    It has a separate base for each frequency, which is how rope scaling is expressed.
    """

    model: LlamaConfig


@dataclass
class LlamaAdaptation:
    """The changes that make Graphcore's Llama graph compute one particular model."""

    model: LlamaConfig
    was_built: bool = False

    def __deepcopy__(self, memo: object) -> LlamaAdaptation:
        return self  # a copy of the config is for the same model

    def __call__(self, config: ModelConfig, mismatches: list[ConfigMismatch]) -> list[ConfigMismatch]:
        own = self.model.arithmetic()
        given = config.arithmetic()
        other = [key for key in {**own, **given} if own.get(key) != given.get(key)]
        if other or config.model_type is not self.model.model_type:
            differing = ", ".join(other) or "model_type"
            raise GptmapError(f"The graph was adapted to a model that differs from this one in {differing}.")
        return [entry for entry in mismatches if entry.key not in MENDED]

    def check_fits(self, config: Any) -> None:
        """Refuse an application config with which the adapted graph could not compute the model.

        This runs again when the graph is built, since a script may change its config after `adapt`.
        """
        model = self.model
        settings = AppConfig(config).settings(self.model.model_type)
        settings.check_model(model)
        if not hasattr(config, "execution"):
            raise _unexpected("its config has no execution")
        dtype = settings.get("dtype", "float16")
        has_cache = bool(settings.get("use_cache"))
        check_cache(has_cache, dtype)
        mismatches = [*model.mismatches(), *model.length_mismatches(settings.get("sequence_length"), dtype)]
        check_possible(mismatches)
        obstacles = [entry.text for entry in self(model, mismatches) if entry.severity is Severity.ADAPT]
        kind = scaling_kind(model.rotary_scaling)
        if kind not in (SCALINGS_WITH_CACHE if has_cache else SCALINGS):
            way_out = "; set execution.use_cache to false" if kind in SCALINGS else ""
            obstacles.append(f"the graph cannot have rope_scaling of the type {kind}{way_out}")
        elif has_cache and self._frequencies()[0] != 1:
            obstacles.append(
                "rope_scaling changes the first frequency, which the key-value cache fixes at 1; "
                "set execution.use_cache to false"
            )
        if obstacles:
            raise GptmapError("\n  ".join(["gptmap.llama.adapt cannot make the graph compute this model:", *obstacles]))
        self._base()

    def apply(self, heads: Any) -> None:
        has_parts = all(hasattr(getattr(heads, name, None), "bias") for name in ("q", "kv"))
        if not has_parts or not hasattr(heads, "rotary_pos_emb_base"):
            raise _unexpected(f"{HEADS} lacks q, kv or rotary_pos_emb_base")
        heads.rotary_pos_emb_base = self._base()
        if self.model.has_qkv_biases:
            heads.q.bias = heads.kv.bias = True
        self.was_built = True

    def _frequencies(self) -> np.ndarray:
        model = self.model
        return scaled_frequencies(model.head_size, model.rope_theta, model.rotary_scaling, tokens=1)[0]

    def _base(self) -> _Base | _Bases:
        model = self.model
        base: _Base | _Bases = _Base(model.rope_theta)
        if model.rotary_scaling:
            exponents = np.arange(2, model.head_size, 2) / model.head_size
            base = np.append(model.rope_theta, self._frequencies()[1:] ** (-1 / exponents)).view(_Bases)
        base.model = model
        return base


def _unexpected(what: str) -> GptmapError:
    return GptmapError(f"The application is not as gptmap.llama.adapt expects: {what}.")


def _attention_module() -> Any:
    try:
        module = sys.modules.get(MODULE) or import_module(MODULE)
    except ImportError as error:
        raise _unexpected(f"{MODULE} cannot be imported ({error}). Run the script in the Llama application") from error
    if not all(hasattr(module, name) for name in (HEADS, TABLES)):
        raise _unexpected(f"{MODULE} lacks {HEADS} or {TABLES}")
    constructor = inspect.unwrap(getattr(module, HEADS).__init__)
    if list(inspect.signature(constructor).parameters)[1:2] != ["config"]:
        raise _unexpected(f"{HEADS} does not take the config first")
    if "rotary_pos_emb_base" not in constructor.__code__.co_names:
        raise _unexpected(f"{HEADS} sets no rotary_pos_emb_base")
    return module


def patch_attention() -> None:
    """Patch Llama's attention so that it applies the changes which `adapt` has recorded in a config.

    Other configs are not affected.
    """
    module = _attention_module()
    heads_class = getattr(module, HEADS)
    stock_tables = getattr(module, TABLES)
    stock_init = heads_class.__init__
    if hasattr(stock_init, ADAPTATION):
        return

    @wraps(stock_init)
    def initialise(heads: Any, config: Any, *arguments: Any, **options: Any) -> None:
        stock_init(heads, config, *arguments, **options)
        adaptation = getattr(config, ADAPTATION, None)
        if adaptation:
            adaptation.check_fits(config)
            adaptation.apply(heads)
            # A session keeps its IR, and so shows what it was built for.
            if hasattr(getattr(module, "popxl", None), "gcg"):
                setattr(module.popxl.gcg().ir, ADAPTATION, adaptation)

    @wraps(stock_tables)
    def tables(length: int, size: int, base: Any, dtype: Any) -> Any:
        if not isinstance(base, (_Base, _Bases)):
            return stock_tables(length, size, base, dtype)
        rotary = Rotary.of(length, size, base.model.rope_theta, base.model.rotary_scaling)
        popxl = module.popxl
        return tuple(popxl.constant(table.astype(dtype.as_numpy()), dtype) for table in (rotary.sin, rotary.cos))

    setattr(initialise, ADAPTATION, True)
    heads_class.__init__ = initialise
    setattr(module, TABLES, tables)
