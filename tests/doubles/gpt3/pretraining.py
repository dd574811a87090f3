import numpy as np
import probe
from graphs import build
from modelling.attention import GPTAttentionHeadsTP2D
from popxl_addons import TaskSession
from popxl_addons.layers import layer_norm_distributed


def pretraining(config):
    probe.seen["norm"] = layer_norm_distributed.build(np.array([2.0]), np.array([3.0]), np.array([4.0])).tolist()
    graph = GPTAttentionHeadsTP2D().build()
    ir, fwd_vars, _ = build(
        config, "gpt2-pretraining-2d", trains=True, graph=graph, memmap_dir=config.checkpoint.memmap_dir
    )
    return TaskSession((), (), fwd_vars, ir=ir)
