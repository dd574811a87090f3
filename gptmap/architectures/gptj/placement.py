"""Where `verify` expects each of GPT-J's tensors. It is written apart from the table, so that each checks the other."""

from __future__ import annotations

from gptmap.graphs.places import Columns, Place, Rows, weight_and_bias, whole

HEAD = (Columns("head.weight", "lm_head.weight", transposed=True), Columns("head.bias", "lm_head.bias"))


def layer(number: int) -> list[Place]:
    attention, mlp, source = f"decoder.{number}.attention", f"decoder.{number}.feed_forward", f"h.{number}"
    qkv = [f"{source}.attn.{part}_proj.weight" for part in "qkv"]
    return [
        *weight_and_bias(f"decoder.{number}.ln_1", f"{source}.ln_1"),
        Columns(f"{attention}.heads.qkv.weight", *qkv, transposed=True),
        Rows(f"{attention}.output.weight", f"{source}.attn.out_proj.weight", transposed=True),
        Columns(f"{mlp}.intermediate.weight", f"{source}.mlp.fc_in.weight", transposed=True),
        Columns(f"{mlp}.intermediate.bias", f"{source}.mlp.fc_in.bias"),
        Rows(f"{mlp}.output.weight", f"{source}.mlp.fc_out.weight", transposed=True),
        whole(f"{mlp}.bias", f"{source}.mlp.fc_out.bias"),
    ]
