from graphs import build
from popxl_addons import TaskSession


def pretraining(config):
    ir, fwd_vars, _ = build(config, "gpt2-pretraining", trains=True)
    return TaskSession((), (), fwd_vars, ir=ir)
