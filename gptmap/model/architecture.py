"""A model family, as shared code sees it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable

from gptmap.errors import GptmapError
from gptmap.model.application import Application
from gptmap.model.conventions import Conventions, HeadTie
from gptmap.model.edits import Classifier
from gptmap.model.layout import Layout, Task
from gptmap.model.rows import Role
from gptmap.model.table import Table

if TYPE_CHECKING:
    from gptmap.model.config import ModelConfig
    from gptmap.model.logical import Model


@dataclass(frozen=True)
class Training:
    """What the application's training script does."""

    optimizer_in_state: bool = True  # it lists its optimizer's variables in session.state
    kept_checkpoints: int = 1


@dataclass(frozen=True, eq=False)
class Architecture:
    model_type: str
    title: str
    config: type[ModelConfig]
    table: Table
    conventions: Conventions
    applications: tuple[Application, ...]
    training: Training | None = None  # None if the application only infers
    classifier: Classifier | None = None
    widen: Callable[[Model, int], Model] | None = None  # gives the model heads that this degree divides

    @property
    def head_is_tied(self) -> bool:
        return self.conventions.tie is HeadTie.IN_GRAPH

    @property
    def quantizable(self) -> bool:
        return any("quantize_group" in application.settings for application in self.applications)

    @cached_property
    def embedding_name(self) -> str:
        """In Hugging Face's tensors."""
        return str(self.table.hf_name(Role.WORD_EMBEDDING))

    @cached_property
    def head_names(self) -> frozenset[str]:
        """Hugging Face's tensors that lie outside the body, and so never have its prefix."""
        own = (name for layout in self.table.layouts for param in layout.head for name in param.form.names)
        return frozenset((self.conventions.head, *own))

    def saved_name(self, name: str, has_head: bool) -> str:
        return self.conventions.prefix + name if has_head and name not in self.head_names else name

    def layout_named(self, name: str) -> Layout:
        for layout in self.table.layouts:
            if layout.name == name:
                return layout
        names = ", ".join(dict.fromkeys(layout.name for layout in self.table.layouts))
        raise GptmapError(f"{self.title} has no layout {name!r}.\nIts layouts: {names}.")

    def layout_for(self, task: Task) -> Layout:
        """The default layout, if none has the task."""
        return next((layout for layout in self.table.layouts if layout.task is task), self.table.layouts[0])

    def application_for(self, two_dimensional: bool) -> Application:
        fitting = [entry for entry in self.applications if entry.two_dimensional == two_dimensional]
        return (fitting or self.applications)[0]

    def load_graph(self) -> Any:
        """The forward pass behind `verify`, which no conversion needs to import."""
        package = self.config.__module__.rpartition(".")[0]
        return import_module(f"{package}.graph").GRAPH
