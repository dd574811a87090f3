from types import SimpleNamespace


class GPTAttentionHeadsTP2D:
    """Each grouping stands for the graph that it gives."""

    rg_tp1 = SimpleNamespace(transpose=lambda: "corrected")
    rg_tp2 = SimpleNamespace(transpose=lambda: "stock")

    def add_variable_input(self, name, values, replica_grouping):
        return replica_grouping

    def build(self):
        return self.add_variable_input("qkv_bias", None, replica_grouping=self.rg_tp2.transpose())
