from graphs import build
from popxl_addons import TaskSession


def inference(config):
    ir, fwd_vars, _ = build(config, "bloom-lm", memmap_dir=config.execution.memmap_dir)
    return TaskSession((), (), fwd_vars, ir=ir)
