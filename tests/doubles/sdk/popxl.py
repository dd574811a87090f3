"""Stands in for popxl. Its tensors are numpy arrays."""

import numpy as np

float16 = np.float16
float32 = np.float32


def constant(values, dtype):
    return np.asarray(values, dtype)
