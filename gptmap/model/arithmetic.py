"""Whether a config asks for the arithmetic that the stock graphs do."""

from __future__ import annotations

from typing import Any

from gptmap.errors import GptmapError, warn
from gptmap.model.config import ModelConfig

STOCK_GRAPH: dict[str, Any] = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "pruned_heads": {},
}
EXACT_GELU = ("gelu", "gelu_python")


def differences(config: ModelConfig) -> dict[str, Any]:
    """The graph's value of each field in which the config differs."""
    return {name: stock for name, stock in STOCK_GRAPH.items() if config.fields.get(name, stock) != stock}


def check_arithmetic(config: ModelConfig, allow_mismatch: bool) -> None:
    fields, sizes, differing = config.fields, config.sizes, differences(config)
    if fields["activation_function"] in EXACT_GELU:
        del differing["activation_function"]
        warn(
            "The model uses the exact GELU and the stock graph the tanh form, so outputs differ slightly. "
            "popxl.ops.geluerf is the exact one."
        )
    if sizes.inner != 4 * sizes.hidden:
        warn(
            f"n_inner is {sizes.inner}, not 4 x n_embd = {4 * sizes.hidden}. "
            "The stock graph's feed-forward layer must be given that size."
        )
    lines = [f"  {name} is {fields[name]!r}; the graph has {stock!r}" for name, stock in differing.items()]
    if fields.get("rotary_dim", 0) is None:
        lines.append("  rotary_dim is null; the graph needs a number")
    if lines:
        message = "\n".join(["The stock graph would compute another model:", *lines])
        if not allow_mismatch:
            raise GptmapError(f"{message}\nIf your graph is adapted to this, pass --allow-config-mismatch.")
        warn(message)
