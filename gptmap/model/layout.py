"""How one PopXL application names its variables, and what its graph does with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Callable, Mapping

from gptmap.model.dims import Dim
from gptmap.model.rows import Param

if TYPE_CHECKING:
    from gptmap.model.edits import StockGraph


class Task(Enum):
    BARE = "bare"
    GENERATION = "generation"
    PRETRAINING = "pretraining"
    CLASSIFICATION = "classification"


@dataclass(frozen=True)
class Layout:
    name: str
    task: Task
    hf_class: str
    body_prefix: str = ""
    head_prefix: str = ""  # of the final norm and the head
    head: tuple[Param, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    has_offsets: bool = True  # if not, the host subtracts them from the ids
    loss_offsets: str = ""  # the loss's copy of the word offsets
    fwd: bool = False  # names start with `fwd.` even without optimizer state
    two_dimensional: bool = False
    cuts_logits: bool = True  # at the session's vocabulary; if not, the graph can choose any padding token
    exact_vocab: Dim | None = None  # the graph can only be built for a vocabulary that this dimension does not pad
    mapped_file: Callable[[str], str] | None = None  # a variable's memory-mapped file, if the application has those
    stock_graph: StockGraph | None = None  # if the published graph is not the corrected one

    @property
    def predicts_tokens(self) -> bool:
        return self.task in (Task.GENERATION, Task.PRETRAINING)

    @property
    def classifies(self) -> bool:
        return self.task is Task.CLASSIFICATION


def language_model_layouts(
    family: str, lm_class: str, bare_class: str, head: tuple[Param, ...]
) -> tuple[Layout, Layout]:
    """The pair that applications with a head of their own have: the session's state, and the bare body."""
    with_head = Layout(f"{family}-lm", Task.GENERATION, lm_class, "transformer.", "lm_head.", head, fwd=True)
    return with_head, Layout(f"{family}-model", Task.BARE, bare_class)
