from types import SimpleNamespace

import probe
from graphs import build
from popxl_addons import NamedTensors, TaskSession


def finetuning(config):
    probe.seen["in the norm"] = []
    global_norm_reduce(
        config, probe.seen["in the norm"], NamedTensors.from_dict({"accum.w": 2, "mean_accum_counter": 64})
    )
    ir, fwd_vars, optimizer = build(config, "gptj-lm", trains=True)
    return TaskSession(
        (),
        (),
        NamedTensors(fwd=fwd_vars, optim=optimizer) if config.checkpoint.optim_state else NamedTensors(fwd=fwd_vars),
        ir=ir,
    )


ops = SimpleNamespace(add_=list.append)


def global_norm_reduce(config, grad_norm, grads):
    for g in grads.tensors:
        ops.add_(grad_norm, g)
