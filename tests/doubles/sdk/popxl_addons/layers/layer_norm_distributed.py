import probe


def layer_norm_distributed(x, w, b, epsilon):
    probe.seen["weight in the distributed operation"] = w.tolist()
    return b + w * x


def build(x, w, b):
    return layer_norm_distributed(x, w, b, epsilon=1e-5)
