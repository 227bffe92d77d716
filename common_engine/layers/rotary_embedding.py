"""Rotary position embeddings (RoPE), with linear, Llama 3, YaRN and proportional scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Floats = npt.NDArray[np.floating[Any]]
# These have the keys of `rope_parameters` in transformers' configs.
RopeParameters = Mapping[str, Any]


@dataclass
class RotaryEmbedding:
    """The table of angles by which `Attention` rotates queries and keys. With no parameters, it rotates nothing.

    It rotates the first `rotary_dim` values of a head. Under multi-axis RoPE, `mrope_axes` says whether each frequency
    follows a token's time, height or width. For text, the three are equal.
    """

    rotary_dim: int
    rope_parameters: RopeParameters | None
    cos_sin_cache: torch.Tensor = field(init=False, compare=False, repr=False)
    mrope_axes: torch.Tensor = field(init=False, compare=False, repr=False)

    def allocate(self, num_positions: int, device: torch.device) -> None:
        """Computes the table. The worker calls this once the KV cache's size has settled the longest context."""
        table = compute_cos_sin_cache(self.rope_parameters, self.rotary_dim, num_positions)
        self.cos_sin_cache = torch.from_numpy(table).to(device)
        self.mrope_axes = torch.from_numpy(_interleaved_axes(self.rope_parameters or {}, self.rotary_dim)).to(device)


def _interleaved_axes(rope: RopeParameters, rotary_dim: int) -> npt.NDArray[np.int32]:
    """The frequencies take the axes in rotation. Once height and width have their shares, time takes the rest."""
    axes = np.zeros(rotary_dim // 2, np.int32)
    for axis, num_frequencies in enumerate(rope.get("mrope_section", ())):
        axes[axis : 3 * num_frequencies : 3] = axis
    return axes


def partial_rotary_embedding(head_dim: int, rope: RopeParameters) -> RotaryEmbedding:
    """Returns the RoPE of an architecture that follows its config's `partial_rotary_factor`."""
    return RotaryEmbedding(int(head_dim * rope.get("partial_rotary_factor", 1)), rope)


def deinterleave(rows: list[int], head_dim: int, rotary_dim: int | None = None) -> list[int]:
    """Reorders the rows of a query or key projection whose RoPE rotates neighbouring values together.

    The kernels rotate the first half of the rotated values with the second. Queries and keys get the same new order,
    so their products do not change.
    """
    rotary_dim = rotary_dim or head_dim
    reordered = []
    for start in range(0, len(rows), head_dim):
        head = rows[start : start + head_dim]
        reordered += head[0:rotary_dim:2] + head[1:rotary_dim:2] + head[rotary_dim:]
    return reordered


def compute_cos_sin_cache(rope: RopeParameters | None, rotary_dim: int, num_positions: int) -> Floats:
    """Returns float32 [num_positions, rotary_dim], with each position's cosines before its sines."""
    if rope is None:
        return np.empty((num_positions, 0), np.float32)
    inv_freq = float(rope["rope_theta"]) ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    if rope["rope_type"] == "proportional":
        # The slowest frequencies do not turn at all.
        inv_freq[int(rope.get("partial_rotary_factor", 1) * rotary_dim // 2) :] = 0
        inv_freq /= rope.get("factor", 1)
    elif rope["rope_type"] != "default":
        interpolation = _INTERPOLATIONS[rope["rope_type"]](rope, inv_freq)
        inv_freq = inv_freq * (1 - interpolation + interpolation / rope["factor"])
    attention_factor = _yarn_attention_factor(rope) if rope["rope_type"] == "yarn" else 1.0
    # The angles are rounded to float32, as in training. The functions run in float64, so that libraries agree on them.
    angles = np.outer(np.arange(num_positions, dtype=np.float32), inv_freq.astype(np.float32))
    table = np.empty((num_positions, 2, rotary_dim // 2), np.float32)
    table[:, 0] = np.cos(angles, dtype=np.float64) * attention_factor
    table[:, 1] = np.sin(angles, dtype=np.float64) * attention_factor
    return table.reshape(num_positions, rotary_dim)


# Each kind of scaling says how far each frequency is interpolated: 0 keeps it, and 1 divides it by the whole factor.


def _linear_interpolation(rope: RopeParameters, inv_freq: Floats) -> Floats:
    return np.ones_like(inv_freq)


def _llama3_interpolation(rope: RopeParameters, inv_freq: Floats) -> Floats:
    num_rotations = rope["original_max_position_embeddings"] * inv_freq / math.tau
    return np.asarray(np.interp(num_rotations, (rope["low_freq_factor"], rope["high_freq_factor"]), (1, 0)))


def _yarn_interpolation(rope: RopeParameters, inv_freq: Floats) -> Floats:
    def correction_dim(num_rotations: float) -> float:
        """Returns the index of the frequency that makes this many rotations over the trained context."""
        positions_per_radian = rope["original_max_position_embeddings"] / (num_rotations * math.tau)
        return len(inv_freq) * math.log(positions_per_radian, rope["rope_theta"])

    low = correction_dim(rope.get("beta_fast") or 32)
    high = correction_dim(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * len(inv_freq) - 1)
    ramp_length = 1e-3 if high == low else high - low
    return np.asarray(np.clip((np.arange(len(inv_freq)) - low) / ramp_length, 0, 1))


def yarn_mscale(rope: RopeParameters, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))


def _yarn_attention_factor(rope: RopeParameters) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_mscale(rope, rope["mscale"]) / yarn_mscale(rope, rope["mscale_all_dim"])
    return yarn_mscale(rope, 1)


_INTERPOLATIONS = {"linear": _linear_interpolation, "llama3": _llama3_interpolation, "yarn": _yarn_interpolation}
