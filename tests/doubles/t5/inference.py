from graphs import build
from popxl_addons import TaskSession


def inference(config):
    ir, fwd_vars, _ = build(config, "t5-lm")
    return TaskSession((), (), fwd_vars, ir=ir)
