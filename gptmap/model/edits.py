"""Edits of the logical model that only some families have."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Protocol

if TYPE_CHECKING:
    from gptmap.model.dims import Mesh
    from gptmap.model.logical import Model
    from gptmap.model.table import Weight


class StockGraph(Protocol):
    """A published graph that holds some vectors as *entries*: one row for each index along `tp2`."""

    def has_entries(self, weight: Weight) -> bool: ...

    def with_entries(self, model: Model, mesh: Mesh) -> Model:
        """A model that computes the same on this graph, whose vectors are entries."""

    def without_entries(self, model: Model, mesh: Mesh) -> Model:
        """The ordinary model that is nearest to what this graph computes with these entries."""


class Classifier(Protocol):
    """How a language model becomes the IPU's classifier, and that one Hugging Face's."""

    @property
    def new_tokens(self) -> Mapping[str, str]:
        """By their roles in a tokenizer, in the order of their rows."""

    @property
    def default_classes(self) -> int: ...

    @property
    def usual_vocab(self) -> int:
        """The size of the family's own tokenizer."""

    def from_model(self, model: Model, classes: int | None, seed: int) -> Model:
        """Add the new tokens and a score head, where the model lacks them."""

    def without_score_bias(self, model: Model, dtype: str) -> Model:
        """Hugging Face's head has no bias."""
