import probe
from graphs import build
from modelling.attention import LlamaAttentionHeads
from popxl_addons import TaskSession


def inference(config):
    probe.seen["rotary base"] = LlamaAttentionHeads(config).rotary_pos_emb_base
    ir, fwd_vars, _ = build(config, "llama-lm")
    return TaskSession((), (), fwd_vars, ir=ir)
