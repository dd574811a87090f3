from graphs import build
from popxl_addons import TaskSession


def generative_inference(config):
    ir, fwd_vars, _ = build(config, "gpt2-generation")
    return TaskSession((), (), fwd_vars, ir=ir)
