"""The variables of a checkpoint or a session, and what is known about them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping

from gptmap.errors import warn
from gptmap.formats.stored import FLOATS, Stored
from gptmap.ipu.fitting import fit, settle_graph
from gptmap.ipu.manifest import Manifest
from gptmap.ipu.sharding import OPTIM, STEP, Sharding
from gptmap.model.config import ModelConfig
from gptmap.model.dims import ROOMY_SIZES, counted
from gptmap.model.logical import Origin


@dataclass(frozen=True)
class State:
    where: str
    variables: Mapping[str, Stored]  # by their names without `fwd.`
    found: Sharding  # as the variables themselves show it
    origin: Origin
    manifest: Manifest | None = None
    companions: Mapping[str, Path] = field(default_factory=dict)
    training_files: Mapping[str, Path] = field(default_factory=dict)
    is_mapped_folder: bool = False  # a session trains such a folder in place, and leaves its gptmap.json as it was
    graph_is_assumed: bool = False

    def with_graph(self, given: str | None, option_name: str) -> State:
        """Decide what the shapes leave open: the graph, and the data-parallel degree."""
        manifest, shown = self.manifest, self.found.graph
        if manifest and shown and shown != manifest.graph and not self.is_mapped_folder:
            raise manifest.stale(f"is damaged: it records the {manifest.graph} graph, and the shapes are the {shown}'s")
        found = settle_graph(self.found, given, option_name, self.where, manifest.graph if manifest else None)
        if manifest and not found.shows_dp:
            found = replace(found, dp=manifest.dp)
        origin = replace(self.origin, reading=f"{found.mesh} {found.graph}")
        return replace(self, found=found, origin=origin, graph_is_assumed=not (shown or given or manifest))

    def held_config(self, config: ModelConfig) -> ModelConfig:
        """The config with the heads that this state has."""
        if not self.found.layout.classifies:
            return replace(config, classes=0)
        return replace(config.with_new_tokens(), classes=config.classes or self.found.sizes.get("classes", 0))

    def fit(self, config: ModelConfig, with_optimizer: bool) -> tuple[ModelConfig, Sharding]:
        """The model that this state holds, and its sharding."""
        found = self.found if with_optimizer else replace(self.found, moments=None)
        config = self.held_config(config)
        sharding = fit(found, self.variables, config, self.where)
        if self.manifest:
            return config, self.manifest.confirm(config, sharding)
        roomy = [name for name in ROOMY_SIZES if name in config.sizes]
        if any(sharding.sizes[name] > config.sizes[name] for name in roomy):
            left = " and ".join(counted(config.sizes, name) for name in roomy)
            warn(
                f"{self.where} has more embedding rows than this config needs. "
                f"They are dropped as padding, leaving {left}."
            )
        return config, sharding

    def step_counts(self) -> list[float]:
        """The distinct values of the optimizer's step variables, in rising order."""
        steps = (array for name, array in self.variables.items() if name.startswith(OPTIM) and name.endswith(STEP))
        return sorted({float(step.read()) for step in steps if not step.shape and step.dtype in FLOATS})
