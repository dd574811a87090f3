"""Holding a state against a model's config."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.formats.stored import ArraySpec
from gptmap.ipu.sharding import OPTIM, Sharding
from gptmap.model.config import ModelConfig
from gptmap.model.geometry import Geometry
from gptmap.report import Report


def fit(found: Sharding, specs: Mapping[str, ArraySpec], config: ModelConfig, where: str) -> Sharding:
    """The sharding of this model that has exactly these variables. Without `found.moments`, `optim.` is passed over."""
    if found.architecture is not config.architecture:
        raise GptmapError(f"{where} is a {found.architecture.title}, and the model is a {config.architecture.title}.")
    wanted, report = config.sizes._replace(classes=found.sizes.classes), Report()
    for name, label in {"layers": "layers", "hidden": "hidden units", "inner": "feed-forward units"}.items():
        if getattr(found.sizes, name) not in (0, getattr(wanted, name)):
            report.causes.append(f"It has {getattr(found.sizes, name)} {label}; the model has {getattr(wanted, name)}.")
    if config.classes and found.sizes.classes not in (0, config.classes):
        report.causes.append(f"It has {found.sizes.classes} classes; the model has {config.classes}.")
    for name, label in {"vocab": "tokens", "positions": "positions"}.items():
        room, needed = getattr(found.sizes, name), getattr(wanted, name)
        if 0 < room < needed:
            report.causes.append(f"It has room for {room} {label}; the model has {needed}.")
        elif room > _padded(replace(found, sizes=wanted), name):
            wanted = wanted._replace(**{name: room})
    sharding = replace(found, sizes=wanted)
    if not report.causes:
        sharding.check(config.heads)
    compare(sharding, specs, report)
    report.raise_any(f"{where} does not fit this model as {describe(sharding)}.")
    return sharding


def compare(sharding: Sharding, specs: Mapping[str, ArraySpec], report: Report) -> None:
    expected = sharding.variables()
    report.missing += [sharding.state_name(name) for name in expected if name not in specs]
    for name, spec in specs.items():
        if name in expected:
            report.compare(spec.name, str(spec), str(expected[name]))
        elif sharding.moments or not name.startswith(OPTIM):
            report.unknown.append(spec.name)


def describe(sharding: Sharding) -> str:
    tp, tp2 = sharding.mesh
    return f"{sharding.layout.name} at degree {f'{tp} x {tp2}' if sharding.layout.two_dimensional else tp}"


def _padded(sharding: Sharding, size: str) -> int:
    """The least that any variable pads this size to."""
    dims = {dim for weight in sharding.table for dim in weight.param.dims if dim.size == size}
    return min((Geometry((dim,), sharding.sizes, sharding.mesh).columns.padded for dim in dims), default=0)
