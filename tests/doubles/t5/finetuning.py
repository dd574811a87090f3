from graphs import build
from popxl_addons import NamedTensors, TaskSession


def finetuning(config):
    ir, fwd_vars, optimizer = build(config, "t5-lm", trains=True)
    return TaskSession((), (), NamedTensors(fwd=fwd_vars, optim=optimizer), ir=ir, weights_to_host_on_exit=False)
