"""Where `verify` expects each of Llama's tensors. It is written apart from the table, so that each checks the other."""

from __future__ import annotations

from gptmap.graphs.places import Columns, Place, Rows, whole

FINAL_NORM = (whole("ln_f.weight", "norm.weight"),)


def layer(number: int) -> list[Place]:
    attention, mlp, source = f"decoder.{number}.attention", f"decoder.{number}.feed_forward", f"layers.{number}"
    query, key, value, output = (f"{source}.self_attn.{part}_proj.weight" for part in "qkvo")
    return [
        whole(f"decoder.{number}.ln_1.weight", f"{source}.input_layernorm.weight"),
        Columns(f"{attention}.heads.q.weight", query, transposed=True),
        Columns(f"{attention}.heads.kv.weight", key, value, transposed=True),
        Rows(f"{attention}.output.weight", output, transposed=True),
        whole(f"decoder.{number}.ln_2.weight", f"{source}.post_attention_layernorm.weight"),
        Columns(f"{mlp}.gate_proj.weight", f"{source}.mlp.gate_proj.weight", transposed=True),
        Columns(f"{mlp}.up_proj.weight", f"{source}.mlp.up_proj.weight", transposed=True),
        Rows(f"{mlp}.down_proj.weight", f"{source}.mlp.down_proj.weight", transposed=True),
    ]
