"""Where `verify` expects each of GPT-2's tensors. It is written apart from the table, so that each checks the other."""

from __future__ import annotations

from typing import NamedTuple

from gptmap.graphs.places import Columns, Place, PooledThirds, Rows, Thirds, weight_and_bias, whole

WORDS, POSITIONS = "embeddings.word", "embeddings.positional"
EMBEDDINGS = (Rows(f"{WORDS}.weight", "wte.weight"), Rows(f"{POSITIONS}.weight", "wpe.weight"))


class Biases(NamedTuple):
    qkv: str
    attention: str
    intermediate: str
    output: str


def biases(number: int, is_2d: bool) -> Biases:
    """The names of a layer's biases, which the two applications spell differently."""
    attention, mlp = f"decoder.{number}.attention", f"decoder.{number}.feed_forward"
    if is_2d:
        return Biases(
            f"{attention}.heads.qkv_bias", f"{attention}.output_bias", f"{mlp}.intermediate_bias", f"{mlp}.output_bias"
        )
    return Biases(f"{attention}.heads.qkv.bias", f"{attention}.bias", f"{mlp}.intermediate.bias", f"{mlp}.bias")


def layer(number: int, is_2d: bool, is_stock: bool) -> list[Place]:
    attention, mlp, source = f"decoder.{number}.attention", f"decoder.{number}.feed_forward", f"h.{number}"
    bias = biases(number, is_2d)
    qkv_bias = PooledThirds if is_stock else Thirds
    return [
        *weight_and_bias(f"{attention}.ln_1", f"{source}.ln_1"),
        Thirds(f"{attention}.heads.qkv.weight", f"{source}.attn.c_attn.weight"),
        qkv_bias(bias.qkv, f"{source}.attn.c_attn.bias"),
        Rows(f"{attention}.output.weight", f"{source}.attn.c_proj.weight"),
        whole(bias.attention, f"{source}.attn.c_proj.bias"),
        *weight_and_bias(f"{mlp}.ln_2", f"{source}.ln_2"),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.c_fc.weight"),
        Columns(bias.intermediate, f"{source}.mlp.c_fc.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.c_proj.weight"),
        whole(bias.output, f"{source}.mlp.c_proj.bias"),
    ]
