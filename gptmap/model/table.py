"""A family's table, and its rows at each layer of a layout."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator

from gptmap.model.dims import Axis, Dim, Sizes, shape_of
from gptmap.model.layout import Layout
from gptmap.model.rows import Constant, Param, Role, Stack


@dataclass(frozen=True)
class Weight:
    """A row of a table at one layer of one layout."""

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
    """Rows stand in the order in which transformers registers the parameters."""

    body: tuple[Param | Stack, ...]
    final_norm: tuple[Param, ...]  # the applications move it into the head
    layouts: tuple[Layout, ...]  # the default comes first; a repeated name is another spelling, read but not written
    session_sizes: Sizes = field(default_factory=dict)  # defaults of the sizes that only a session has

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
        """In the order of `model.parameters()`."""
        shapes = {}
        for weight in self.weights(layout, sizes["layers"]):
            form = weight.param.form
            for block in form.registered:
                shapes[weight.hf[block]] = form.shape(shape_of(weight.dims, sizes))
        return shapes

    def sample_weights(self) -> Iterator[Weight]:
        """Every row of every layout, in a model of one layer."""
        for layout in self.layouts:
            yield from self.weights(layout, 1)

    def hf_name(self, role: Role) -> str | None:
        """Of the one weight that has this role, if any has."""
        return next((weight.hf[0] for weight in self.sample_weights() if weight.role is role and weight.hf), None)

    def has_axis(self, axis: Axis) -> bool:
        return any(dim.axis is axis for weight in self.sample_weights() for dim in weight.dims)


def _stack_weights(stack: Stack, layout: Layout, layers: int) -> Iterator[Weight]:
    for number in range(layers):
        scope, hf_scope = stack.ipu.format(n=number), stack.hf.format(n=number)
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
