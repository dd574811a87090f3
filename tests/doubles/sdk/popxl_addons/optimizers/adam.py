import probe


class AdamOptimizerStep:
    def create_graph(self, eps):
        probe.seen["epsilon"] = eps
