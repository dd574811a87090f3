from types import SimpleNamespace

trig_table_constants = None


class LlamaAttentionHeads:
    def __init__(self, config):
        self.rotary_pos_emb_base = 10000
        self.q = SimpleNamespace(bias=False)
        self.kv = SimpleNamespace(bias=False)
