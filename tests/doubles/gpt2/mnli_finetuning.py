from graphs import build
from popxl_addons import TaskSession


def mnli_finetuning(config):
    ir, fwd_vars, _ = build(config, "gpt2-classification", trains=True)
    return TaskSession((), (), fwd_vars, ir=ir)
