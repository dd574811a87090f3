"""Rotary position embeddings, with the scalings that a Hugging Face config can ask for."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple

import numpy as np

from gptmap.errors import GptmapError


class Rotary(NamedTuple):
    """The tables of rotary embeddings: a cosine and a sine for every position and every pair of features."""

    cos: np.ndarray
    sin: np.ndarray

    @classmethod
    def of(cls, tokens: int, features: int, base: float, scaling: Mapping[str, Any] | None = None) -> Rotary:
        """Build the cosine and sine tables for this many tokens.

        `scaling` is the model's rope scaling, if it has any.
        """
        frequencies, gain = scaled_frequencies(features, base, scaling or {}, tokens)
        angles = np.outer(np.arange(tokens), frequencies)
        return cls((gain * np.cos(angles)).astype(np.float32), (gain * np.sin(angles)).astype(np.float32))

    def turn_halves(self, heads: np.ndarray) -> np.ndarray:
        """Apply the rotation, pairing each feature of the first half with the matching one of the second half."""
        pairs = self.cos.shape[1]
        return self._turn(heads, slice(0, pairs), slice(pairs, 2 * pairs))

    def turn_neighbours(self, heads: np.ndarray) -> np.ndarray:
        """Apply the rotation, pairing each even feature with the next one."""
        features = 2 * self.cos.shape[1]
        return self._turn(heads, slice(0, features, 2), slice(1, features, 2))

    def _turn(self, heads: np.ndarray, first: slice, second: slice) -> np.ndarray:
        turned = heads.copy()
        turned[..., first] = heads[..., first] * self.cos - heads[..., second] * self.sin
        turned[..., second] = heads[..., second] * self.cos + heads[..., first] * self.sin
        return turned


def scaled_frequencies(features: int, base: float, scaling: Mapping[str, Any], tokens: int) -> tuple[np.ndarray, float]:
    """Return the rotary frequency of each pair of features, and the factor that multiplies the sines and cosines."""
    kind = scaling.get("rope_type", scaling.get("type"))
    plain = _frequencies(features, base)
    try:
        if kind is None:
            return plain, 1.0
        if kind == "linear":
            return plain / scaling["factor"], 1.0
        if kind == "dynamic":
            return _dynamic(features, base, scaling, tokens), 1.0
        if kind == "llama3":
            return _by_wavelength(plain, scaling), 1.0
        if kind == "yarn":
            return _yarn(plain, base, scaling)
        if kind == "longrope":
            return _longrope(plain, scaling, tokens)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise GptmapError(f"rope_scaling of the type {kind!r} is incomplete or wrong: {error!r}.") from error
    raise GptmapError(f"rope_scaling has the type {kind!r}, which gptmap cannot compute.")


def _frequencies(features: int, base: float) -> np.ndarray:
    return np.asarray(float(base) ** (-np.arange(0, features, 2) / features))


def _original_length(scaling: Mapping[str, Any]) -> int:
    return int(scaling.get("original_max_position_embeddings") or scaling["max_position_embeddings"])


def _dynamic(features: int, base: float, scaling: Mapping[str, Any], tokens: int) -> np.ndarray:
    """Return the frequencies of dynamic scaling, whose base grows once the input is longer than the trained length."""
    stretch = 1 + scaling["factor"] * max(0, tokens / scaling["max_position_embeddings"] - 1)
    return _frequencies(features, base * stretch ** (features / (features - 2)))


def _by_wavelength(plain: np.ndarray, scaling: Mapping[str, Any]) -> np.ndarray:
    """Return the rotary frequencies with Llama 3's scaling, which lowers all but the high frequencies."""
    turns = _original_length(scaling) * plain / (2 * math.pi)
    kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return np.asarray(plain * (kept + (1 - kept) / scaling["factor"]))


def _yarn(plain: np.ndarray, base: float, scaling: Mapping[str, Any]) -> tuple[np.ndarray, float]:
    length = _original_length(scaling)
    pairs = len(plain)
    factor = scaling.get("factor") or scaling["max_position_embeddings"] / length

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(length / (2 * math.pi * times)) / math.log(base)

    def gain_for(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    first = pair_that_turns(scaling.get("beta_fast") or 32)
    last = pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    weights = scaling.get("mscale"), scaling.get("mscale_all_dim")
    gain = gain_for(scaling["mscale"]) / gain_for(scaling["mscale_all_dim"]) if all(weights) else gain_for(1)
    return plain * (1 - stretched + stretched / factor), scaling.get("attention_factor") or gain


def _longrope(plain: np.ndarray, scaling: Mapping[str, Any], tokens: int) -> tuple[np.ndarray, float]:
    length = _original_length(scaling)
    factor = scaling.get("factor") or scaling["max_position_embeddings"] / length
    gain = math.sqrt(1 + math.log(max(1, factor)) / math.log(length))
    divisors = np.array(scaling["long_factor" if tokens > length else "short_factor"], float)
    return plain / divisors, scaling.get("attention_factor") or gain
