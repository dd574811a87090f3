"""Working out where a Trainer's learning-rate schedule has got to.

Its files hold the present rate, but not the schedule: that is in training_args.bin, which is code. So each of the
usual schedules is tried with every length of warm-up, and the answer counts only if all that fit agree on it.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

LONGEST_WARM_UP = 10**6
MOST_LOGGED_RATES = 16

# From the share of the steps after the warm-up that are done, to the share of the full rate.
DECAYS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda done: np.maximum(0, 1 - done),
    lambda done: (1 + np.cos(np.pi * done)) / 2,
    np.ones_like,
)


def share_at(step: int, total: int, now: tuple[int, float], logged: Sequence[tuple[int, float]]) -> float | None:
    """The share of the full rate at this step, given the present step and share, and logged ones. None if unknown."""
    answers = []
    for decay in DECAYS:
        warm_ups = np.arange(min(total, LONGEST_WARM_UP) + 1)
        warm_ups = warm_ups[_are_close(_shares(decay, now[0], total, warm_ups), now[1])]
        for when, share in logged[:: len(logged) // MOST_LOGGED_RATES + 1]:
            # Some releases log the rate that a step used, and others the next.
            used, following = (_shares(decay, at, total, warm_ups) for at in (when - 1, when))
            warm_ups = warm_ups[_are_close(used, share) | _are_close(following, share)]
        answers += _shares(decay, step, total, warm_ups).tolist()
    return float(answers[0]) if answers and _are_close(np.array(answers), answers[0]).all() else None


def _shares(decay: Callable[[np.ndarray], np.ndarray], step: int, total: int, warm_ups: np.ndarray) -> np.ndarray:
    done = (step - warm_ups) / np.maximum(1, total - warm_ups)
    return np.where(step < warm_ups, step / np.maximum(1, warm_ups), decay(done))


def _are_close(shares: np.ndarray, share: float) -> np.ndarray:
    return np.asarray(np.abs(shares - share) <= 1e-12)
