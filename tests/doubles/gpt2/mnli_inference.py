from graphs import build
from popxl_addons import TaskSession


def mnli_inference(config):
    ir, fwd_vars, _ = build(config, "gpt2-classification")
    return TaskSession((), (), fwd_vars, ir=ir)
