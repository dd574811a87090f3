"""Holding a state against a model's config."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.formats.stored import ArraySpec
from gptmap.ipu.feasibility import check_feasible
from gptmap.ipu.sharding import OPTIM, STOCK, Sharding
from gptmap.model.config import ModelConfig
from gptmap.model.dims import ROOMY_SIZES, counted
from gptmap.report import Report
from gptmap.spelling import option


def check_family(found: Sharding, config: ModelConfig, where: str) -> None:
    if found.architecture is not config.architecture:
        raise GptmapError(f"{where} is a {found.architecture.title}, and the model is a {config.architecture.title}.")


def fit(found: Sharding, specs: Mapping[str, ArraySpec], config: ModelConfig, where: str) -> Sharding:
    """The sharding of this model that has exactly these variables. Without `found.moments`, `optim.` is passed over."""
    check_family(found, config, where)
    wanted, report = config.sizes, Report()
    sharding = replace(found, sizes={**found.architecture.table.session_sizes, **found.sizes, **wanted})
    for name, size in found.sizes.items():
        needed = wanted.get(name)
        if not needed:  # only the session has it
            sharding = sharding.resized(**{name: size})
        elif name not in ROOMY_SIZES:
            if size not in (0, needed):
                report.causes.append(f"It has {counted(found.sizes, name)}; the model has {needed}.")
        elif size < needed:
            report.causes.append(f"It has room for {counted(found.sizes, name)}; the model has {needed}.")
        elif size > sharding.padded_size(name):
            sharding = sharding.resized(**{name: size})
    if not report.causes:
        check_feasible(sharding)
    compare(sharding, specs, report)
    report.raise_any(f"{where} does not fit this model as {sharding.describe()}.")
    return sharding


def compare(sharding: Sharding, specs: Mapping[str, ArraySpec], report: Report) -> None:
    expected = sharding.variables()
    report.missing += [sharding.state_name(name) for name in expected if name not in specs]
    for name, spec in specs.items():
        if name in expected:
            report.compare(spec.name, str(spec), str(expected[name]))
        elif sharding.moments or not name.startswith(OPTIM):
            report.unknown.append(spec.name)


def settle_graph(found: Sharding, given: str | None, option_name: str, where: str, recorded: str | None) -> Sharding:
    """The variables decide which graph a state is for, then the user, then the record. The default is stock."""
    if found.layout.stock_graph is None:
        return found
    if found.graph and given and found.graph != given:
        raise GptmapError(
            f"{where} has the variables of the {found.graph} graph, which contradicts {option(option_name, given)}."
        )
    return replace(found, graph=found.graph or given or recorded or STOCK)
