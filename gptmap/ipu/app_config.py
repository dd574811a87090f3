"""Reading an application's own config, from its live object or from a preset in its YAML file."""

from __future__ import annotations

import math
import os
from numbers import Real
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, cast

import numpy as np

from gptmap import limits
from gptmap.architectures import parse_config
from gptmap.errors import GptmapError, option, warn
from gptmap.formats.documents import read_yaml
from gptmap.ipu.sharding import Sharding
from gptmap.kinds import PathLike
from gptmap.model.application import ONE_DEGREE, TWO_DEGREES, MatchRule, PresetFacts, YamlSchema, YamlSetting
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.dims import EXTENSIBLE_SIZES, Mesh
from gptmap.model.table import Layout
from gptmap.model.unsharded import AdamState

NOT_GIVEN = object()
LIVE_DTYPE = "model.dtype"
USUAL_EPSILONS = 1e-6, 1e-5  # Graphcore's presets and their models have these two


def _are_near_epsilons(first: float, second: float) -> bool:
    """Whether two layer-norm epsilons are nearly equal, or both in the range that published models use."""
    low, high = USUAL_EPSILONS
    return low <= min(first, second) <= max(first, second) <= high or math.isclose(first, second, rel_tol=0.01)


class NearEpsilon(NamedTuple):
    """Records that a preset's layer-norm epsilon differs slightly from the model's, for the probe to test."""

    statement: str  # says which setting has which value
    own: float
    config: ModelConfig  # the model's, with the preset's value


class AppSettings(NamedTuple):
    """The values of an application's settings, as one preset or one live config gives them."""

    schema: YamlSchema
    values: Mapping[str, Any]
    where: str
    trains: bool = False

    def get(self, name: str, default: object = None) -> Any:
        return self.values.get(name, default)

    @property
    def mesh(self) -> Mesh:
        return Mesh.of(self.get("tp", 1), self.get("tp2", 1), self.get("attention_tp"))

    @property
    def adam(self) -> dict[str, Any]:
        """Adam's betas and weight decay, under torch's keys. It is empty unless the config is for training."""
        if not (self.trains and "beta1" in self.values):
            return {}
        return {"betas": [self.get("beta1"), self.get("beta2")], "weight_decay": self.get("weight_decay")}

    def check_continues(self, adam: AdamState) -> None:
        """Refuse a preset whose Adam betas differ from those of the saved optimizer.

        Only warn if its weight decay differs.
        """
        if not (self.adam and adam.groups and adam.step):
            return
        own = self.adam
        run = adam.groups[0]
        if not np.allclose(own["betas"], cast("list[float]", run["betas"]), rtol=1e-6):
            raise GptmapError(
                f"{self.where} has the betas {own['betas']}, and the optimizer's moments were made with "
                f"{run['betas']}, so the next updates would have the wrong size.\n"
                "Give the run's betas as training.optimizer.beta1 and beta2."
            )
        if run.get("weight_decay", own["weight_decay"]) != own["weight_decay"]:
            warn(f"{self.where} has a weight_decay of {own['weight_decay']}, and the run had {run['weight_decay']}.")

    def check_model(self, config: ModelConfig) -> None:
        self.refuse(self.misfits(config), "the model")

    def near_epsilon(self, config: ModelConfig) -> NearEpsilon | None:
        for name, setting, own in self._beside(config):
            given = self.values[name]
            if setting.rule is MatchRule.ADVISED and not math.isclose(given, own):
                return NearEpsilon(
                    f"{self.where} has {setting.path} = {given}", own, config.updated(**{setting.key: given})
                )
        return None

    def misfits(self, config: ModelConfig) -> dict[str, object]:
        """Return the settings that contradict the model, each with the model's own value."""
        wrong: dict[str, object] = {}
        for name, setting, own in self._beside(config):
            has_room = setting.rule is MatchRule.AT_LEAST and self.values[name] > own
            is_slight = setting.rule is MatchRule.ADVISED and _are_near_epsilons(self.values[name], own)
            if self.values[name] != own and not has_room and not is_slight:
                wrong[name] = own
        return wrong

    def misfits_of_form(self, sharding: Sharding) -> dict[str, object]:
        """Compare a preset with a checkpoint's degrees, dtype and sizes. Return the checkpoint's differing values."""
        quantization = sharding.quantization
        layout = sharding.layout
        mesh = sharding.mesh
        own: dict[str, object] = {
            "dtype": sharding.dtype,
            "tp": mesh.tp,
            "attention_tp": mesh.attention_tp,
            "sequence_length": sharding.sizes.get("sequence_length", self.get("sequence_length")),
            "quantize_group": quantization.group if quantization else 0,
        }
        if layout.two_dimensional:
            own["tp2"] = mesh.tp2
        if layout.classifies:
            own["classes"] = sharding.sizes["classes"]
        wrong = {name: value for name, value in own.items() if self.get(name, value) != value}
        if quantization and (self.get("quantize_dim", quantization.dim) == 0) != (quantization.dim == 0):
            wrong["quantize_dim"] = quantization.dim
        for name in EXTENSIBLE_SIZES:
            if name in self.values and sharding.resized(**{name: self.get(name)}).variables() != sharding.variables():
                wrong[name] = f"shapes for {sharding.sizes[name]}"
        return wrong

    def describe(self, wrong: Mapping[str, object], other: str) -> list[str]:
        settings = self.schema.settings
        return [f"{settings[name].path} is {self.get(name)}; {other} has {own}" for name, own in wrong.items()]

    def _beside(self, config: ModelConfig) -> Iterator[tuple[str, YamlSetting, Any]]:
        """Pair each model setting in the preset with the corresponding value in the Hugging Face config."""
        for name, setting in self.schema.settings.items():
            if setting.key and name in self.values:
                # A classifier's vocabulary may be given with its new tokens or without.
                own = config.vocab_without_new_tokens if name == "vocab" else getattr(config, setting.key)
                yield name, setting, own

    def refuse(self, wrong: Mapping[str, object], other: str) -> None:
        if wrong:
            lines = [f"  {line}" for line in self.describe(wrong, other)]
            raise GptmapError("\n".join([f"{self.where} does not fit {other}:", *lines]))

    def model_config(self, model_type: ModelType) -> ModelConfig:
        """Return the Hugging Face config of the model that the application builds."""
        fields = {setting.key: self.get(name) for name, setting in self.schema.settings.items() if setting.key}
        if self.schema.complete_config:
            self.schema.complete_config(fields)
        return parse_config({**fields, "model_type": model_type.name}, self.where)


class AppConfig(NamedTuple):
    """An application's config: either its live object, or one preset from its YAML file."""

    node: object
    where: str = "The application's config"
    file_name: str = ""  # of a preset, whose omitted settings have the application's defaults

    @property
    def is_two_dimensional(self) -> bool:
        return any(self._given(setting.path) is not None for setting in TWO_DEGREES.values())

    @property
    def trains(self) -> bool:
        return _lookup(self.node, "training") is not NOT_GIVEN

    def facts(self, config: ModelConfig) -> PresetFacts:
        vocab = self._given("model.embedding.vocab_size")
        return PresetFacts(
            self.file_name,
            trains=self.trains,
            spare_tokens=int(vocab) - config.vocab_size if isinstance(vocab, (int, float)) and vocab % 1 == 0 else None,
            is_classifier=bool(config.classes) or config.default_layout.classifies,
        )

    def settings(self, model_type: ModelType, layout: Layout | None = None) -> AppSettings:
        has_two_degrees = layout.two_dimensional if layout else self.is_two_dimensional
        schema = model_type.application.schema_for(has_two_degrees or self.is_two_dimensional)
        values = {}
        for name, setting in schema.settings.items():
            value = self._value(name, setting, has_two_degrees)
            if value is not NOT_GIVEN and (value is not None or setting.null_is_a_value):
                values[name] = _checked(f"{setting.path} in {self.where}", value, setting.kind)
        if not values:
            raise GptmapError(f"{self.where} has none of an application's fields, such as model.layers.")
        if self.file_name:
            for name, setting in schema.settings.items():
                if setting.default is not None:
                    values.setdefault(name, setting.default)
        return AppSettings(schema, values, self.where, self.trains)

    def _given(self, path: str) -> object:
        value = _lookup(self.node, path)
        return None if value is NOT_GIVEN else value

    def _value(self, name: str, setting: YamlSetting, has_two_degrees: bool) -> object:
        if name == "tp":
            return self._degree(has_two_degrees)
        if name == "dtype":
            return self._dtype(setting)
        return _lookup(self.node, setting.path)

    def _degree(self, has_two_degrees: bool) -> object:
        """Return the tensor-parallel degree, from `tensor_parallel` or from `tensor_parallel_1`."""
        only = self._given(ONE_DEGREE["tp"].path)
        first = self._given(TWO_DEGREES["tp"].path)
        preferred, other = (first, only) if has_two_degrees else (only, first)
        return other if preferred is None else preferred

    def _dtype(self, setting: YamlSetting) -> object:
        """Return the name of the config's dtype, which may be popxl's, numpy's, an enum member or a string."""
        dtype = self._given(LIVE_DTYPE) or self._given(setting.path)
        if hasattr(dtype, "as_numpy"):
            dtype = dtype.as_numpy()
        if isinstance(dtype, type):
            return np.dtype(dtype).name
        return dtype and str(dtype).rpartition(".")[2]


def _lookup(node: object, path: str) -> object:
    for key in path.split("."):
        node = node.get(key, NOT_GIVEN) if isinstance(node, Mapping) else getattr(node, key, NOT_GIVEN)
    return node


def _checked(what: str, value: object, kind: type) -> object:
    if value is None or kind not in (int, float):
        return value
    if kind is int:
        return limits.check_size(what, value, limits.DIMENSION)
    try:
        # PyYAML reads 1e-5, which has no decimal point, as text.
        number = float(value) if isinstance(value, (str, Real)) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise GptmapError(f"{what} is {value!r}; it must be a number, and not negative.")
    return limits.whole(number)


def read_presets(file: PathLike) -> dict[str, AppConfig]:
    path = Path(os.path.expanduser(file))
    presets = _lookup(read_yaml(path), "release")
    if not isinstance(presets, Mapping):
        raise GptmapError(f"{path} has no presets under `release`.")
    return {str(name): AppConfig(node, f"The preset {name} in {path}", path.name) for name, node in presets.items()}


def read_preset(file: PathLike | None, name: str | None, option_name: str = "preset") -> AppConfig | None:
    if file is None:
        if name is not None:
            raise GptmapError(
                f"{option(option_name)} names an entry of the file that {option('app_config')} gives. Pass both."
            )
        return None
    presets = read_presets(file)
    if name is None or name not in presets:
        problem = f"{file} has no preset {name!r}" if name else f"{option('app_config')} needs {option(option_name)}"
        raise GptmapError(f"{problem}.\nThe presets: {', '.join(presets)}.")
    return presets[name]
