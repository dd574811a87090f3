"""Where `verify` expects each of GPT-NeoX's tensors. It is apart from the table, so that each checks the other."""

from __future__ import annotations

from gptmap.graphs.places import Columns, Interleaved, Place, Rows, weight_and_bias, whole

FINAL_NORM = weight_and_bias("ln_f", "final_layer_norm")


def layer(number: int, head_size: int) -> list[Place]:
    attention, mlp, source = f"decoder.{number}.attention", f"decoder.{number}.feed_forward", f"layers.{number}"
    return [
        *weight_and_bias(f"decoder.{number}.ln_1", f"{source}.input_layernorm"),
        Interleaved(f"{attention}.heads.qkv.weight", f"{source}.attention.query_key_value.weight", head_size),
        Interleaved(f"{attention}.heads.qkv.bias", f"{source}.attention.query_key_value.bias", head_size),
        Rows(f"{attention}.output.weight", f"{source}.attention.dense.weight", transposed=True),
        whole(f"{attention}.output_bias", f"{source}.attention.dense.bias"),
        *weight_and_bias(f"decoder.{number}.ln_2", f"{source}.post_attention_layernorm"),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.dense_h_to_4h.weight", transposed=True),
        Columns(f"{mlp}.intermediate.bias", f"{source}.mlp.dense_h_to_4h.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.dense_4h_to_h.weight", transposed=True),
        whole(f"{mlp}.bias", f"{source}.mlp.dense_4h_to_h.bias"),
    ]
