from graphs import build
from popxl_addons import TaskSession


def inference(config):
    ir, fwd_vars, _ = build(config, "gptj-lm")
    return TaskSession((), (), fwd_vars, ir=ir)
