"""How a family's tensors are spelled and tied on Hugging Face's side. Each family subclasses this."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar, Collection, Mapping

from gptmap.formats.stored import Stored

if TYPE_CHECKING:
    from gptmap.model.config import ModelConfig


class HeadTie(Enum):
    IN_GRAPH = auto()  # the graph uses the word embedding as its head
    NEVER = auto()  # the head is a variable, and every export has it
    WHILE_EQUAL = auto()  # the head is a variable, and a tied model stays tied until the two differ


class Conventions:
    """Names are without the prefix, and `{n}` in one stands for any layer's number."""

    prefix: ClassVar[str] = ""  # of the body's names, in a model that has a head
    tie: ClassVar[HeadTie] = HeadTie.WHILE_EQUAL
    head: ClassVar[str] = "lm_head.weight"
    buffers: ClassVar[tuple[str, ...]] = ()  # tensors that are no weights
    aliases: ClassVar[Mapping[str, str]] = {}  # a name that stands in place of the usual one
    copies: ClassVar[Mapping[str, str]] = {}  # a name that a live model has as well, for the same tensor

    def head_is_embedding(self, config: ModelConfig, names: Collection[str]) -> bool:
        """Whether the embedding stands for the head, in a file that has none."""
        return config.is_tied

    def embedding_is_head(self, config: ModelConfig) -> bool:
        """Whether the head stands for the embedding, in a file that has none."""
        return config.is_tied

    def live_head(self) -> str:
        """What the installed transformers calls the head in a state dict."""
        return self.head

    def embedded_config(self, saved: Mapping[object, object]) -> Mapping[str, object] | None:
        """The config that a training script saved among its tensors, if it did."""
        return None

    def omitted(self, saved: Mapping[object, object], config: ModelConfig) -> Collection[str]:
        """The tensors that such a script leaves out because they are zero."""
        return ()

    def flipped(self, tensors: Mapping[str, Stored], config: ModelConfig) -> Collection[str]:
        """The matrices that are stored transposed, against transformers' custom."""
        return ()
