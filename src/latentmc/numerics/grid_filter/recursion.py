"""The recursions of a hidden Markov model whose states are the nodes of a grid.

With gₜ(j) the observation's density at node j, and Wₜ(i, j) the weight of a transition from node i
at time t − 1 to node j at time t:

    backward    fₜ(i) = gₜ(i) · Σⱼ Wₜ₊₁(i, j)·fₜ₊₁(j)
    forward     aₜ(j) = Σᵢ aₜ₋₁(i)·gₜ₋₁(i)·Wₜ(i, j)

A series starts with a = `initial_weights`, and its likelihood is Σⱼ a(j)·f(j) at that time. The
smoothed distribution at time t is proportional to aₜ·fₜ.

W is stored by diagonals, band[(1 + d)·nodes + i] = W(i, i + d − bandwidth). The chain's kernel
`fill_band(key, table, nodes, band)` computes it on demand, and returns `bandwidth`. `keys[t]`
identifies the transition into time t; a key of −1 starts a series. Offsets are unsigned, because
Numba uses SIMD only then.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from latentmc.numerics import Array
from latentmc.numerics.elementary import fast_exp
from latentmc.numerics.kernels import inline_kernel, kernel

FillBandKernel = Callable[[float, Array, Array, Array], int]
fill_band = cast(FillBandKernel, None)  # bound by `specialise_kernel`


@inline_kernel
def _accumulate_banded_product(
    band: Array,
    row: int,
    stride: int,
    values: Array,
    shift: int,
    direction: Any,
    count: int,
    out: Array,
) -> None:
    """Add Σ band[row + d·stride + k]·values[shift + d·direction + k], over d < count, to out[k].

    Each pass handles four diagonals, since the overhead of so short a loop equals its work. The
    `abs` has no numerical effect, but LLVM disables SIMD if it can prove that an offset decreases.
    """
    for d in range(0, count - 3, 4):
        start = abs(shift + d * direction)
        for k in range(np.uint64(len(out))):
            total = out[k]
            for e in range(4):
                index = np.uint64(start + e * direction) + k
                total += band[np.uint64(row + (d + e) * stride) + k] * values[index]
            out[k] = total
    for d in range(count - count % 4, count):
        start = abs(shift + d * direction)
        for k in range(np.uint64(len(out))):
            out[k] += band[np.uint64(row + d * stride) + k] * values[np.uint64(start) + k]


def run_backward_recursion(
    start_time: int, stop_time: int, keys: Array, table: Array, nodes: Array,
    initial_weights: Array, emissions: Array, out_messages: Array, out_log_normalisers: Array,
) -> None:  # fmt: skip
    """Fill `out_messages` (f, scaled to a maximum of 1) and `out_log_normalisers` (sum: log L).

    Process the times from `stop_time` − 1 down to `start_time`. `table` must hold the transitions
    out of those times.
    """
    size = len(nodes)
    band, next_message, summed = np.zeros((2 * size + 1) * size), np.zeros(3 * size), np.empty(size)
    band_key, bandwidth = -1.0, 0
    for t in range(stop_time - 1, start_time - 1, -1):
        is_series_end = t + 1 == len(keys) or keys[t + 1] < 0
        for i in range(size):
            summed[i] = 1.0 if is_series_end else 0.0
        if not is_series_end:
            if keys[t + 1] != band_key:
                band_key, bandwidth = keys[t + 1], fill_band(keys[t + 1], table, nodes, band)
            for j in range(size):
                next_message[np.uint64(size + j)] = out_messages[t + 1, j]
            _accumulate_banded_product(
                band,
                size,
                size,
                next_message,
                size - bandwidth,
                np.int64(1),
                2 * bandwidth + 1,
                summed,
            )
        peak = 0.0
        for i in range(size):
            summed[i] *= emissions[t, i]
            peak = max(peak, abs(summed[i]))
        for i in range(size):
            out_messages[t, i] = summed[i] * (1 / peak)
        if keys[t] < 0:
            peak = 0.0
            for i in range(size):
                peak += initial_weights[i] * summed[i]
        out_log_normalisers[t] = np.log(peak)


def run_forward_recursion(
    start_time: int, stop_time: int, keys: Array, table: Array, nodes: Array,
    initial_weights: Array, inout_emissions: Array, messages: Array, carry: Array,
    out_lag_products: Array,
) -> None:  # fmt: skip
    """Write a, scaled to Σ a·f = 1, to `inout_emissions`, and E[xₜ₋₁·xₜ] to `out_lag_products`.

    Process the transitions out of the times `start_time` to `stop_time` − 1. x denotes `nodes`, and
    `carry` holds a·g from one time to the next, also between calls.
    """
    size = len(nodes)
    band, filtered, tilted = np.zeros((2 * size + 1) * size), np.zeros(3 * size), np.zeros(3 * size)
    summed, moment = np.empty(size), np.empty(size)
    band_key, bandwidth = -1.0, 0
    for t in range(start_time + 1 if start_time else 0, min(stop_time + 1, len(keys))):
        for j in range(size):
            summed[j], moment[j] = initial_weights[j] if keys[t] < 0 else 0.0, 0.0
        if keys[t] >= 0:
            if keys[t] != band_key:
                band_key, bandwidth = keys[t], fill_band(keys[t], table, nodes, band)
            peak = 0.0
            for i in range(size):
                peak = max(peak, abs(carry[i]))
            for i in range(size):
                mass = carry[i] * (1 / peak)
                filtered[np.uint64(size + i)], tilted[np.uint64(size + i)] = mass, mass * nodes[i]
            count, direction = 2 * bandwidth + 1, np.int64(-1)
            _accumulate_banded_product(
                band,
                size + bandwidth,
                size - 1,
                filtered,
                size + bandwidth,
                direction,
                count,
                summed,
            )
            _accumulate_banded_product(
                band, size + bandwidth, size - 1, tilted, size + bandwidth, direction, count, moment
            )
        total, product = 0.0, 0.0
        for j in range(size):
            total += summed[j] * messages[t, j]
            product += moment[j] * messages[t, j] * nodes[j]
        for j in range(size):
            carry[j], inout_emissions[t, j] = (
                summed[j] * inout_emissions[t, j],
                summed[j] * (1 / total),
            )
        out_lag_products[t] = product / total


@kernel
def compute_quantile_as_node_index(log_densities: Array, uniform: float, workspace: Array) -> float:
    """Return the `uniform` quantile, as a fractional node index, of the density `log_densities`.

    The log density is linear in each cell, and raised by the mean difference between the curve and
    its chord. The remaining error is a small oscillation that changes no moment. Distributing each
    node's mass uniformly would instead add step²/12 to every variance.
    """
    cell_count, adjusted, total = len(log_densities) - 1, workspace[2], 0.0
    adjusted[0], adjusted[cell_count] = log_densities[0], log_densities[cell_count]
    for j in range(1, cell_count):
        curvature = log_densities[j - 1] - 2 * log_densities[j] + log_densities[j + 1]
        # The curvature is clipped, since a larger value indicates a discontinuity.
        adjusted[j] = log_densities[j] - min(max(curvature, -6.0), 6.0) / 12
    peak = adjusted.max()
    for j in range(cell_count + 1):
        workspace[0, j] = fast_exp(adjusted[j] - peak)
    for j in range(cell_count):
        slope, low, high = adjusted[j + 1] - adjusted[j], workspace[0, j], workspace[0, j + 1]
        workspace[1, j] = (high - low) / slope if abs(slope) > 1e-6 else (high + low) / 2
    for j in range(cell_count):
        total += workspace[1, j]
    remainder, j = uniform * total, 0
    while j < cell_count - 1 and remainder > workspace[1, j]:
        remainder, j = remainder - workspace[1, j], j + 1
    fraction = min(remainder / workspace[1, j], 1 - 1e-16) if workspace[1, j] > 0 else 0.5
    slope = min(max(adjusted[j + 1] - adjusted[j], -700.0), 700.0)
    return j + (math.log1p(fraction * math.expm1(slope)) / slope if abs(slope) > 1e-6 else fraction)
