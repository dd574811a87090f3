"""What a model's table is written in."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Mapping

TP, TP2 = 0, 1  # the axes of the mesh; one-dimensional layouts have tp2 = 1


@dataclass(frozen=True)
class Dim:
    """A dimension of a weight, and how the mesh cuts it."""

    size: str  # a field of Sizes
    axis: int | None
    fused: int = 1  # blocks side by side, of which every shard takes a part each
    align: int = 0  # if set, the dimension is padded so that each shard is a multiple of this


HIDDEN = Dim("hidden", TP2)
HEADS = Dim("hidden", TP)
QKV = Dim("hidden", TP, fused=3)
INNER = Dim("inner", TP)
TOKENS = Dim("vocab", TP, align=16)
POSITIONS = Dim("positions", TP, align=16)
LOGITS = Dim("vocab", TP, align=1)
CLASSES = Dim("classes", None)


@dataclass(frozen=True)
class Param:
    """A row of a table. Matrices are (in, out), as the session stores them."""

    ipu: str
    hf: str | tuple[str, ...]  # several names are the fused blocks; none, if Hugging Face lacks the weight
    dims: tuple[Dim, ...]
    transposed: bool = False  # Hugging Face stores it (out, in)
    hf_order: tuple[int, ...] = ()  # the order in which transformers registers the blocks, if it is another
    fill: float = 0.0  # the value of padding
    offsets: str = ""  # the variable that holds each shard's first row

    @property
    def is_linear(self) -> bool:
        return len(self.dims) == 2 and not self.dims[0].align


@dataclass(frozen=True)
class Weight:
    """A row of a table at one layer of one layout."""

    key: str  # the same in every layout
    variable: str  # without `fwd.`
    hf: tuple[str, ...]  # without `transformer.`
    param: Param
    offsets: tuple[str, ...] = ()


class Task(Enum):
    BARE = "bare"
    GENERATION = "generation"
    PRETRAINING = "pretraining"
    CLASSIFICATION = "classification"


@dataclass(frozen=True)
class Layout:
    """How one PopXL application names its variables."""

    name: str
    task: Task
    hf_class: str
    body_prefix: str = ""
    head_prefix: str = ""
    head: tuple[Param, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    loss_offsets: str = ""  # the loss's copy of the word offsets
    fwd: bool = False  # names start with `fwd.` even without optimizer state
    two_dimensional: bool = False

    @property
    def predicts_tokens(self) -> bool:
        return self.task in (Task.GENERATION, Task.PRETRAINING)


WORD_EMBEDDING = "embeddings.word.weight"
FINAL_NORM = (Param("ln_f.weight", "ln_f.weight", (HIDDEN,)), Param("ln_f.bias", "ln_f.bias", (HIDDEN,)))


@dataclass(frozen=True)
class Architecture:
    """A model's table. Rows stand in the order in which transformers registers the parameters."""

    model_type: str
    title: str
    embeddings: tuple[Param, ...]
    block: tuple[Param, ...]
    layouts: tuple[Layout, ...]  # the default comes first; a repeated name is another spelling, read but not written
    defaults: Mapping[str, Any]  # transformers' own
    tied_head: bool = False  # the graphs use the word embedding as the language-model head
    quantizable: bool = False
    optimizer_in_state: bool = False  # the stock training script lists its optimizer variables in session.state

    def layout_for(self, task: Task) -> Layout:
        """The default layout, if none has the task."""
        return next((layout for layout in self.layouts if layout.task is task), self.layouts[0])

    def weights(self, layout: Layout, layers: int) -> list[Weight]:
        def bind(param: Param, prefix: str, scope: str = "", hf_scope: str = "") -> Weight:
            hf_names = (param.hf,) if isinstance(param.hf, str) else param.hf
            offsets = [prefix + param.offsets] if param.offsets else []
            if param.ipu == WORD_EMBEDDING and layout.loss_offsets:
                offsets.append(layout.loss_offsets)
            variable = prefix + scope + layout.renamed.get(param.ipu, param.ipu)
            hf = tuple(hf_scope + name for name in hf_names)
            return Weight(scope + param.ipu, variable, hf, param, tuple(offsets))

        body = layout.body_prefix
        return [
            *(bind(param, body) for param in self.embeddings),
            *(bind(param, body, f"decoder.{n}.", f"h.{n}.") for n in range(layers) for param in self.block),
            *(bind(param, layout.head_prefix) for param in FINAL_NORM + layout.head),
        ]
