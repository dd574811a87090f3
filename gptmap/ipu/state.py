"""A state: the variables of a checkpoint or a session, and what is known about them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping

from gptmap.classifier import with_heads_of
from gptmap.errors import GptmapError, option
from gptmap.formats.stored import ALL, FLOATS, LazyArray
from gptmap.ipu.manifest import Manifest
from gptmap.ipu.recognition import fit_to_model, resolve_graph
from gptmap.ipu.sharding import CORRECTED, OPTIM, STEP, STOCK, Sharding
from gptmap.model.config import ModelConfig
from gptmap.model.table import Layout
from gptmap.model.unsharded import Origin


@dataclass(frozen=True)
class State:
    """The variables of a checkpoint or a session, which are read on demand, with their sharding and related files."""

    where: str
    variables: Mapping[str, LazyArray]  # by their names without `fwd.`
    form: Sharding  # as the variables themselves show it
    origin: Origin
    manifest: Manifest | None = None
    tokenizer_files: Mapping[str, Path] = field(default_factory=dict)
    training_files: Mapping[str, Path] = field(default_factory=dict)
    is_mapped_folder: bool = False  # a session trains such a folder in place, and leaves its gptmap.json as it was
    graph_is_assumed: bool = False  # neither the variables, the user nor gptmap.json has named the graph
    sequence_length: int | None = None  # the session's, where its variables, its record or the session itself tell it

    @property
    def layout(self) -> Layout:
        return self.form.layout

    @property
    def has_unasked_moments(self) -> bool:
        """Whether this is a memory-mapped folder to which a training run may have added Adam's moments by itself."""
        return self.is_mapped_folder and not (self.manifest and self.manifest.has_optimizer)

    def with_graph(self, given: str | None, option_name: str) -> State:
        """Return a copy of the state in which the graph (stock or corrected) and the data-parallel degree are known.

        Where the shapes do not show these, they come from the user's option or from gptmap.json.
        """
        manifest = self.manifest
        shown = self.form.graph
        if manifest and shown and shown != manifest.graph and not self.is_mapped_folder:
            raise manifest.stale(f"is damaged: it records the {manifest.graph} graph, and the shapes are the {shown}'s")
        form = resolve_graph(self.form, given, option_name, self.where, manifest.graph if manifest else None)
        if manifest and not form.shows_dp:
            form = replace(form, dp=manifest.dp)
        return replace(self, form=form, graph_is_assumed=not (shown or given or manifest))

    def config_as_stored(self, config: ModelConfig) -> ModelConfig:
        """Return the config of the stored model. For a classifier, it includes the classes and PAD, SEP and CLS."""
        return with_heads_of(config, self.layout, self.form.sizes.get("classes", 0))

    def fit_to_model(self, config: ModelConfig, with_optimizer: bool) -> tuple[ModelConfig, Sharding]:
        """Check the variables against a config. Return two things: the stored model's config, and the sharding."""
        form = self.form if with_optimizer else replace(self.form, moments=None)
        config = self.config_as_stored(config)
        sharding = fit_to_model(form, self.variables, config, self.where)
        return config, self.manifest.confirm(config, sharding) if self.manifest else sharding

    def check_graphs_agree(self, option_name: str) -> None:
        """Refuse a checkpoint if gptmap cannot tell whether its graph is stock or corrected, and the choice matters."""
        if not self.graph_is_assumed:
            return
        for weight in filter(self.form.has_bias_rows, self.form.table):
            variable = self.variables[weight.variable]
            bias_rows = variable.block(ALL, ALL)
            if (bias_rows[1:] != bias_rows[0]).any():
                raise GptmapError(
                    f"{self.where} does not show which graph it is for, and the two read {variable.name} as different "
                    f"models.\nPass {option(option_name, STOCK)} if Graphcore's published graph ran it, or "
                    f"{option(option_name, CORRECTED)} if you have corrected that graph."
                )

    def steps(self) -> dict[str, float]:
        """Return the optimizer's step count for each weight's variable."""
        steps = {}
        for weight in self.form.table:
            count = self.variables.get(OPTIM + weight.variable + STEP)
            if count is not None and not count.shape and count.dtype in FLOATS:
                steps[weight.variable] = float(count.read())
        return steps
