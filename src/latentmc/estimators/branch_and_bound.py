"""The global maximum of f(u) = K(u) − u²/2, where K(u) = log Σ count·exp(u·x).

This is equation 8 in standard units. K is convex, so its chord bounds f on an interval; and K′ is
increasing, so the stationary points u = K′(u) in [a, b] lie in [K′(a), K′(b)]. Branch and bound on
these two facts leaves a few short intervals, and Newton's method maximises f in each.
"""

import math

import numpy as np

from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel

MAX_LEAF_INTERVAL_WIDTH = 0.25  # the objective is a mixture of normal densities of unit width
MIN_RELATIVE_LOG_WEIGHT = -36.0  # smaller weights are below the rounding error of the largest


@kernel
def _compute_cgf_slope_and_curvature(
    x: Array, log_counts: Array, u: float, out_weights: Array
) -> tuple[float, float, float]:
    """Return K, K′ and K″ at `u`, and write the unnormalised weights to `out_weights`."""
    offset = -math.inf
    for k in range(len(x)):
        out_weights[k] = log_counts[k] + u * x[k]
        offset = max(offset, out_weights[k])
    for k in range(len(x)):
        out_weights[k] = (
            math.exp(out_weights[k] - offset)
            if out_weights[k] - offset > MIN_RELATIVE_LOG_WEIGHT
            else 0.0
        )
    total = moment1 = moment2 = 0.0
    for k in range(len(x)):
        total += out_weights[k]
        moment1 += out_weights[k] * (x[k] - u)
        moment2 += out_weights[k] * (x[k] - u) ** 2
    return offset + math.log(total), u + moment1 / total, moment2 / total - (moment1 / total) ** 2


@kernel
def _find_argmax_and_max_in_bracket(
    x: Array, log_counts: Array, a: float, b: float, start: float, work_array: Array
) -> tuple[float, float]:
    """Return the maximiser of f in [`a`, `b`], where f′ changes sign, and f there.

    Safeguarded Newton steps start from `start`. `work_array` is a work array.
    """
    value = -math.inf
    for _ in range(100):
        k, slope, curvature = _compute_cgf_slope_and_curvature(x, log_counts, start, work_array)
        value = k - 0.5 * start * start
        a, b = (start, b) if slope > start else (a, start)
        step = (slope - start) / (1 - curvature)
        if curvature < 1 and abs(step) < 1e-7:
            return start + step, value
        start = start + step if a < start + step < b else 0.5 * (a + b)
    return start, value


@kernel
def _find_argmax_by_branch_and_bound(
    x: Array, log_counts: Array, lower: float, upper: float, work_array: Array
) -> float:
    """Return the global maximiser of f in [`lower`, `upper`]. `work_array` is a work array."""
    k_a, slope_a, _ = _compute_cgf_slope_and_curvature(x, log_counts, lower, work_array)
    k_b, slope_b, _ = _compute_cgf_slope_and_curvature(x, log_counts, upper, work_array)
    best, best_value = lower, k_a - 0.5 * lower * lower
    if k_b - 0.5 * upper * upper > best_value:
        best, best_value = upper, k_b - 0.5 * upper * upper
    lower_bound = best_value
    intervals = [(lower, k_a, slope_a, upper, k_b, slope_b)]
    for a, k_a, slope_a, b, k_b, slope_b in intervals:  # the list grows: a breadth-first search
        if b <= a or slope_a > b or slope_b < a:
            continue
        chord = (k_b - k_a) / (b - a)
        argmax = min(max(chord, a), b)
        if k_a + chord * (argmax - a) - 0.5 * argmax * argmax < lower_bound - 1e-9:
            continue
        if b - a > MAX_LEAF_INTERVAL_WIDTH:
            middle = 0.5 * (a + b)
            k, slope, _ = _compute_cgf_slope_and_curvature(x, log_counts, middle, work_array)
            lower_bound = max(lower_bound, k - 0.5 * middle * middle)
            intervals.append((a, k_a, slope_a, middle, k, slope))
            intervals.append((middle, k, slope, b, k_b, slope_b))
        elif slope_a > a and slope_b <= b:
            secant = a + (b - a) * (slope_a - a) / (slope_a - a - slope_b + b)
            u, value = _find_argmax_and_max_in_bracket(x, log_counts, a, b, secant, work_array)
            lower_bound = max(lower_bound, value)
            if value > best_value:
                best, best_value = u, value
    return best


@kernel
def find_argmax_information_variance_and_ess(
    x: Array, counts: Array, lower: float, upper: float
) -> tuple[float, float, float, float]:
    """Return the maximiser in [`lower`, `upper`], and there −f″, the variance of f′ and the ESS."""
    log_counts, weights = np.log(counts), np.empty(len(x))
    a, b = min(max(x.min(), lower), upper), max(min(x.max(), upper), lower)
    u = _find_argmax_by_branch_and_bound(x, log_counts, a, b, weights)
    _, slope, curvature = _compute_cgf_slope_and_curvature(x, log_counts, u, weights)
    total = weights.sum()
    sum_of_squares = variance = 0.0
    for k in range(len(x)):
        weight = weights[k] / total
        square = weight * (weight / counts[k])
        sum_of_squares += square
        variance += square * (x[k] - slope) ** 2
    return u, 1 - curvature, variance, 1 / sum_of_squares
