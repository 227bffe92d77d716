"""The table of rotary position angles."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.floating[Any]]


def compute_cos_sin_cache(rope: dict[str, Any] | None, head_size: int, positions: int) -> Floats:
    """[positions, head_size] in fp32: a position's cosines, then its sines. With no RoPE, it turns nothing."""
    if rope is None:
        return np.tile(np.array([1, 0], np.float32).repeat(head_size // 2), (positions, 1))
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    amplitude = 1.0
    if rope["rope_type"] != "default":
        stretch = _STRETCHES[rope["rope_type"]](rope, frequencies)
        frequencies = frequencies * (1 - stretch + stretch / rope["factor"])
    if rope["rope_type"] == "yarn":
        amplitude = _yarn_amplitude(rope)
    # Angles are rounded to fp32, as in training. The functions run in fp64, so that libraries agree on them.
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
    table = np.empty((positions, 2, head_size // 2), np.float32)
    table[:, 0] = np.cos(angles, dtype=np.float64) * amplitude
    table[:, 1] = np.sin(angles, dtype=np.float64) * amplitude
    return table.reshape(positions, head_size)


# Each scaling gives every frequency a share, from 0 (kept) to 1 (slowed by the whole factor).


def _linear_stretch(rope: dict[str, Any], frequencies: Floats) -> Floats:
    return np.ones_like(frequencies)


def _llama3_stretch(rope: dict[str, Any], frequencies: Floats) -> Floats:
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    return np.asarray(np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1, 0)))


def _yarn_stretch(rope: dict[str, Any], frequencies: Floats) -> Floats:
    def pair_that_makes(turns: float) -> float:
        return len(frequencies) * math.log(rope["original_max_position_embeddings"] / (turns * math.tau), base)

    base = rope["rope_theta"]
    first, last = pair_that_makes(rope.get("beta_fast") or 32), pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    return np.asarray(np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1))


def _yarn_amplitude(rope: dict[str, Any]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


_STRETCHES = {"linear": _linear_stretch, "llama3": _llama3_stretch, "yarn": _yarn_stretch}
