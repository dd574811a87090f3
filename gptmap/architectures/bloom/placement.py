"""Where `verify` expects each of BLOOM's tensors. It is written apart from the table, so that each checks the other."""

from __future__ import annotations

from gptmap.graphs.places import Columns, Interleaved, Piece, Place, Rows, weight_and_bias, whole
from gptmap.graphs.variables import Variable

WORDS = "word_embeddings.weight"


class Half(Place):
    """The left (0) or right (1) half of the columns of each replica's part of the embedding."""

    def __init__(self, side: int, source: str) -> None:
        super().__init__(f"embedding.weight_{side + 1}", source)
        self._side = side

    def pieces(self, i: int, j: int, variable: Variable, source_width: int) -> list[Piece]:
        return [Piece(self.sources[0], i * variable.height, (2 * j + self._side) * variable.width, variable.width)]


def halves(source: str = WORDS) -> list[Place]:
    return [Half(0, source), Half(1, source)]


EMBEDDING_NORM = weight_and_bias("embedding.post_embedding_norm", "word_embeddings_layernorm")
FINAL_NORM = weight_and_bias("ln_f", "ln_f")


def layer(number: int, head_size: int) -> list[Place]:
    attention, mlp, source = f"decoder.{number}.attention", f"decoder.{number}.feed_forward", f"h.{number}"
    return [
        *weight_and_bias(f"{attention}.ln_1", f"{source}.input_layernorm"),
        Interleaved(f"{attention}.qkv.weight", f"{source}.self_attention.query_key_value.weight", head_size),
        Interleaved(f"{attention}.qkv_bias", f"{source}.self_attention.query_key_value.bias", head_size),
        Rows(f"{attention}.output.weight", f"{source}.self_attention.dense.weight", transposed=True),
        whole(f"{attention}.output_bias", f"{source}.self_attention.dense.bias"),
        *weight_and_bias(f"{mlp}.ln_2", f"{source}.post_attention_layernorm"),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.dense_h_to_4h.weight", transposed=True),
        Columns(f"{mlp}.intermediate_bias", f"{source}.mlp.dense_h_to_4h.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.dense_4h_to_h.weight", transposed=True),
        whole(f"{mlp}.output_bias", f"{source}.mlp.dense_4h_to_h.bias"),
    ]
