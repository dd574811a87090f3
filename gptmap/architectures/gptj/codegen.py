"""CodeGen: a GPT-J that stores Q, K and V in one tensor, in an order of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from gptmap.architectures.gptj.config import GPTJConfig
from gptmap.architectures.gptj.mapping import APPLICATION, GPTJConventions
from gptmap.model.config import HfClasses, ModelType
from gptmap.model.dims import Sizes
from gptmap.model.mismatches import ConfigMismatch, refused_if
from gptmap.model.table import Layout, Linear, column_blocks
from gptmap.tensors.matrix import Matrix, concat

QUARTERS = 4
# Where the queries, the keys and the values of each quarter of the heads are stored: as Q, V, K, quarter by quarter.
PLACES = [3 * quarter + part for part in (0, 2, 1) for quarter in range(QUARTERS)]


class QuarteredLinear(Linear):
    def assemble(self, tensors: Sequence[Matrix], sizes: Sizes) -> Matrix:
        blocks = column_blocks(super().assemble(tensors, sizes), len(PLACES))
        return concat([blocks[place] for place in PLACES], axis=1)

    def disassemble(self, matrix: Matrix, sizes: Sizes) -> list[Matrix]:
        blocks = dict(zip(PLACES, column_blocks(matrix, len(PLACES))))
        return super().disassemble(concat([blocks[place] for place in sorted(blocks)], axis=1), sizes)


@dataclass(frozen=True)
class CodeGenConfig(GPTJConfig):
    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        text = f"n_head is {self.n_head}; CodeGen stores its heads in {QUARTERS} equal groups"
        return [*super().mismatches(layout), *refused_if(self.n_head % QUARTERS, "n_head", text)]


class CodeGenConventions(GPTJConventions):
    buffers = (*GPTJConventions.buffers, "h.{n}.attn.causal_mask")

    def parameter_orders(self, names: Sequence[str]) -> list[list[str]]:
        """Return the two orders that CodeGen's parameters can have.

        transformers 5 puts out_proj before qkv_proj, and transformers 4 puts it after.
        """
        places = [place for place, name in enumerate(names) if ".attn." in name]
        newer = list(names)
        older = list(names)
        for first, second in zip(places[::2], places[1::2]):
            out_proj, qkv_proj = sorted((names[first], names[second]))
            newer[first] = out_proj
            newer[second] = qkv_proj
            older[first] = qkv_proj
            older[second] = out_proj
        return [newer, older]


FORMS = {"attention.heads.qkv.weight": QuarteredLinear("attn.qkv_proj.weight")}
CLASSES = HfClasses("CodeGenForCausalLM", "CodeGenModel", since="4.21")
MODEL_TYPE = ModelType("codegen", "CodeGen", APPLICATION, CodeGenConfig, CodeGenConventions(), CLASSES, FORMS)
