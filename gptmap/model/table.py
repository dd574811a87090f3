"""A family's table, which lists each PopXL variable with its dimensions and its Hugging Face tensors.

The same table drives the conversion in both directions.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

from gptmap.model.dims import HIDDEN, LOGITS, TOKENS, Axis, Dim, Sizes, shape_of
from gptmap.tensors.matrix import Matrix, concat

ALTERNATIVES = re.compile(r"(.*)\{(.*)\}(.*)")


class Form:
    """How Hugging Face stores one of the IPU's weights: as one tensor, as several joined, or not at all."""

    transposed = False  # the tensors are (out, in)

    def __init__(self, *names: str) -> None:
        self.names = names
        self.registered: Sequence[int] = range(len(names))  # their order in `model.parameters()`

    def shape(self, logical: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of each Hugging Face tensor, given the shape of the whole weight."""
        *rows, columns = logical
        shape = (*rows, columns // len(self.names))
        return shape[::-1] if self.transposed else shape

    def assemble(self, tensors: Sequence[Matrix], sizes: Sizes) -> Matrix:
        """Build the (in, out) matrix from its Hugging Face tensors."""
        return concat([tensor.T if self.transposed else tensor for tensor in tensors], axis=1)

    def disassemble(self, matrix: Matrix, sizes: Sizes) -> list[Matrix]:
        """Split the (in, out) matrix into its Hugging Face tensors."""
        return [block.T if self.transposed else block for block in column_blocks(matrix, len(self.names))]


ABSENT = Form()


class AsIs(Form):
    """A weight that Hugging Face stores as one tensor, with no transpose: a vector, an embedding or a Conv1D weight."""


class Linear(Form):
    """A weight that Hugging Face stores as an `nn.Linear` does, as (out, in)."""

    transposed = True


class Separate(Linear):
    """A weight that is fused on the IPU, and that Hugging Face stores as several `nn.Linear` weights.

    >>> Separate("{q,k,v}.weight").names
    ('q.weight', 'k.weight', 'v.weight')
    """

    def __init__(self, pattern: str, registered: str = "") -> None:
        """Expand a pattern such as "{q,k,v}.weight" into tensor names.

        `registered` gives their order in `model.parameters()`, if that is different.
        """
        before, alternatives, after = ALTERNATIVES.findall(pattern)[0]
        blocks = alternatives.split(",")
        super().__init__(*(before + block + after for block in blocks))
        if registered:
            self.registered = [blocks.index(block) for block in registered.split(",")]


class LinearPart(Linear):
    """A weight that is a slice of a fused `nn.Linear`, such as the keys in Phi-3's `qkv_proj`.

    `own` and `before` name the config's sizes that add up to the slice's width and to its offset.
    """

    def __init__(self, name: str, before: tuple[str, ...], own: tuple[str, ...]) -> None:
        super().__init__(name)
        self._before = before
        self._own = own

    def assemble(self, tensors: Sequence[Matrix], sizes: Sizes) -> Matrix:
        start, width = (sum(sizes[name] for name in names) for names in (self._before, self._own))
        return super().assemble(tensors, sizes)[:, start : start + width]


class Interleaved(Form):
    """A fused QKV bias that Hugging Face stores head by head: the first head's q, k and v, then the second's."""

    def assemble(self, tensors: Sequence[Matrix], sizes: Sizes) -> Matrix:
        return _regrouped(super().assemble(tensors, sizes), outer=sizes["heads"], inner=3)

    def disassemble(self, matrix: Matrix, sizes: Sizes) -> list[Matrix]:
        return super().disassemble(_regrouped(matrix, outer=3, inner=sizes["heads"]), sizes)


class InterleavedLinear(Interleaved):
    """A fused QKV weight that Hugging Face stores head by head, as an `nn.Linear` weight."""

    transposed = True


def column_blocks(matrix: Matrix, count: int) -> list[Matrix]:
    width = matrix.shape[1] // max(1, count)
    return [matrix[:, index * width : (index + 1) * width] for index in range(count)]


def _regrouped(matrix: Matrix, outer: int, inner: int) -> Matrix:
    """Reorder the columns of a fused matrix, for example from (head, QKV) order to (QKV, head) order.

    The columns are `outer` groups of `inner` blocks each, and become `inner` groups of `outer` blocks.
    """
    blocks = column_blocks(matrix, outer * inner)
    return concat([block for first in range(inner) for block in blocks[first::inner]], axis=1)


class Role(Enum):
    """What a weight is for, such as the word embedding or a bias. Code outside a family finds weights by their role."""

    WORD_EMBEDDING = auto()
    LOOKUP = auto()  # any other table that is indexed, not multiplied
    MATRIX = auto()
    GAIN = auto()  # a norm's weight
    BIAS = auto()
    HEAD = auto()  # the language-model head, where it is a variable of its own
    HEAD_BIAS = auto()
    SCORE = auto()  # a classifier's head
    SCORE_BIAS = auto()
    UNUSED = auto()  # the graph has it, and multiplies it by zero


@dataclass(frozen=True)
class Param:
    """The description of one weight: its PopXL name, its dimensions, how Hugging Face stores it, and its purpose."""

    ipu: str
    dims: tuple[Dim, ...]
    form: Form
    role: Role
    fill: float = 0.0  # the value of padding
    offsets: str = ""  # the variable that holds each shard's first row
    pieces: tuple[str, ...] = ("",)  # the endings of the variables among which each shard's columns are divided
    first_layer_only: bool = False  # Hugging Face keeps it in a stack's first layer, and the IPU outside the stack


class Constant(NamedTuple):
    """A variable that is computed from a formula, such as a causal mask. It is never exported."""

    ipu: str
    dims: tuple[Dim, ...]
    make: Callable[[Sizes, str], Matrix]  # its values in this dtype, in the order of its bytes


@dataclass(frozen=True)
class Stack:
    """The description of a stack of identical layers: one layer's weights, and the prefixes of their names.

    There is a prefix for the IPU and one for Hugging Face. In both, `{n}` stands for the layer's number.
    """

    ipu: str
    hf: str
    rows: tuple[Param, ...]
    constants: tuple[Constant, ...] = ()


def matrix(ipu: str, dims: tuple[Dim, Dim], form: Form) -> Param:
    return Param(ipu, dims, form, Role.MATRIX)


def bias(ipu: str, dim: Dim, form: Form) -> Param:
    return Param(ipu, (dim,), form, Role.BIAS)


def rms_norm(ipu: str, hf: str) -> Param:
    return Param(f"{ipu}.weight", (HIDDEN,), AsIs(f"{hf}.weight"), Role.GAIN)


def layer_norm(ipu: str, hf: str) -> tuple[Param, Param]:
    return rms_norm(ipu, hf), bias(f"{ipu}.bias", HIDDEN, AsIs(f"{hf}.bias"))


def word_embedding(hf: str, offsets: str = "") -> Param:
    return Param("embeddings.word.weight", (TOKENS, HIDDEN), AsIs(hf), Role.WORD_EMBEDDING, offsets=offsets)


def head(hf: str) -> Param:
    return Param("head.weight", (HIDDEN, LOGITS), Linear(hf), Role.HEAD)


class Task(Enum):
    BARE = "bare"
    GENERATION = "generation"
    PRETRAINING = "pretraining"
    CLASSIFICATION = "classification"


@dataclass(frozen=True)
class Layout:
    """The set of variables that a particular script creates, with the prefixes of their names."""

    name: str
    task: Task
    body_prefix: str = ""
    head_prefix: str = ""  # of the final norm and the head
    head: tuple[Param, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    has_offsets: bool = True  # if not, the host subtracts them from the ids
    loss_offsets: str = ""  # the loss's copy of the word offsets
    fwd: bool = False  # names start with `fwd.` even without optimizer state
    two_dimensional: bool = False
    truncates_logits: bool = True  # at the session's vocabulary; if not, the graph can choose any padding token
    exact_vocab: Dim | None = None  # the graph can only be built for a vocabulary that this dimension does not pad
    mapped_file: Callable[[str], str] | None = None  # a variable's memory-mapped file, if the application has those
    loaded_by: tuple[str, ...] = ()  # the application's scripts that load a checkpoint of this layout
    mapped_by: tuple[str, ...] = ()  # those that map a folder of it
    misgrouped_bias: str = ""  # the bias that the stock graph groups wrongly, if the layout has a corrected graph too

    @property
    def has_two_graphs(self) -> bool:
        return bool(self.misgrouped_bias)

    @property
    def predicts_tokens(self) -> bool:
        return self.task in (Task.GENERATION, Task.PRETRAINING)

    @property
    def classifies(self) -> bool:
        return self.task is Task.CLASSIFICATION


def language_model_layouts(application: str, head: tuple[Param, ...]) -> tuple[Layout, Layout]:
    """Return the two layouts of an application that has a separate head: one with the head, and one without."""
    with_head = Layout(f"{application}-lm", Task.GENERATION, "transformer.", "lm_head.", head, fwd=True)
    return with_head, Layout(f"{application}-model", Task.BARE)


class Weight(NamedTuple):
    """One weight of a particular layer and layout, with its full PopXL and Hugging Face names."""

    key: str  # the same in every layout
    variable: str  # without `fwd.`
    hf: tuple[str, ...]  # without the family's prefix
    param: Param
    offsets: tuple[str, ...] = ()

    @property
    def role(self) -> Role:
        return self.param.role

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.param.dims


@dataclass(frozen=True)
class Table:
    """All the weights of a family, in the order in which transformers registers its parameters."""

    body: tuple[Param | Stack, ...]
    final_norm: tuple[Param, ...]  # the applications move it into the head
    layouts: tuple[Layout, ...]  # the default comes first; a repeated name is another spelling, read but not written
    session_sizes: Sizes = field(default_factory=dict)  # defaults of the sizes that only a session has

    def with_layer_rows(self, forms: Mapping[str, Form], added_rows: tuple[Param, ...]) -> Table:
        """Return the list of weights for a related model type, such as Qwen2, by changing or adding layer weights."""
        in_layers = {row.ipu for entry in self.body if isinstance(entry, Stack) for row in entry.rows}
        if unknown := sorted(set(forms) - in_layers):
            raise ValueError(f"Only a layer's rows can have other forms, and no layer has {', '.join(unknown)}.")

        def changed(stack: Stack) -> Stack:
            rows = tuple(replace(row, form=forms.get(row.ipu, row.form)) for row in stack.rows)
            return replace(stack, rows=rows + added_rows)

        return replace(self, body=tuple(changed(entry) if isinstance(entry, Stack) else entry for entry in self.body))

    def weights(self, layout: Layout, layers: int) -> list[Weight]:
        weights: list[Weight] = []
        for entry in self.body:
            if isinstance(entry, Stack):
                weights += _stack_weights(entry, layout, layers)
            else:
                weights.append(_bind(entry, layout, layout.body_prefix))
        return weights + [_bind(param, layout, layout.head_prefix) for param in self.final_norm + layout.head]

    def constants(self, layout: Layout, layers: int) -> dict[str, Constant]:
        return {
            layout.body_prefix + stack.ipu.format(n=number) + constant.ipu: constant
            for stack in self.body
            if isinstance(stack, Stack)
            for number in range(layers)
            for constant in stack.constants
        }

    def hf_shapes(self, layout: Layout, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        """Return the shape of each of transformers' tensors, in the order of `model.parameters()`."""
        shapes: dict[str, tuple[int, ...]] = {}
        for weight in self.weights(layout, sizes["layers"]):
            form = weight.param.form
            for block in form.registered:
                name = weight.hf[block]
                (height, *rest) = form.shape(shape_of(weight.dims, sizes))
                shapes[name] = (height + shapes.get(name, (0,))[0], *rest)  # the parts of one tensor add up
        return shapes

    @cached_property
    def sample_weights(self) -> list[Weight]:
        """One example of each kind of weight that the family has, taken from all its layouts."""
        return [weight for layout in self.layouts for weight in self.weights(layout, 1)]

    def hf_name(self, role: Role) -> str | None:
        """Return transformers' name for the weight with a certain purpose, such as the head, if there is one."""
        return next((weight.hf[0] for weight in self.sample_weights if weight.role is role and weight.hf), None)

    def has_axis(self, axis: Axis) -> bool:
        return any(dim.axis is axis for weight in self.sample_weights for dim in weight.dims)


def _stack_weights(stack: Stack, layout: Layout, layers: int) -> Iterator[Weight]:
    for number in range(layers):
        scope = stack.ipu.format(n=number)
        hf_scope = stack.hf.format(n=number)
        for param in stack.rows:
            if not param.first_layer_only:
                yield _bind(param, layout, layout.body_prefix, scope, hf_scope)
            elif number == 0:
                yield _bind(param, layout, layout.body_prefix, hf_scope=hf_scope)


def _bind(param: Param, layout: Layout, prefix: str, scope: str = "", hf_scope: str = "") -> Weight:
    offsets = [prefix + param.offsets] if param.offsets and layout.has_offsets else []
    if param.role is Role.WORD_EMBEDDING and layout.loss_offsets:
        offsets.append(layout.loss_offsets)
    variable = prefix + scope + layout.renamed.get(param.ipu, param.ipu)
    hf_names = tuple(hf_scope + name for name in param.form.names)
    return Weight(scope + param.ipu, variable, hf_names, param, tuple(offsets))
