"""The kernel that integrates out each group's inner effects, for many draws of the outer effects.

Given draw k, a group's rows have the predictors η = offsetₖ + z·Λ·v, with v ~ N(0, I). A shifted
lattice gives J nodes x with weights m, which the proposal maps to v = centreₖ + root·x. Then

    Lₖ = Σⱼ mⱼₖ·exp(Σᵢ log p(yᵢ | ηᵢⱼₖ) − ½·|vⱼₖ|²).

Each pair (j, k) is a SIMD *lane*, with index j·draws + k. The innermost loops run over lanes.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from latentmc.models.families.base import RowTermsKernel
from latentmc.numerics import Array
from latentmc.numerics.elementary import fast_exp, fast_log
from latentmc.numerics.kernels import inline_kernel

SIMD_STRIDE = 16  # loop lengths are padded to a multiple, since a remainder is not vectorised
MIN_SIMD_DRAW_COUNT = 8  # for fewer draws, the loop overhead exceeds the gain from SIMD

row_terms = cast(RowTermsKernel, None)  # bound by `specialise_for_family`


class GroupIntegrals(NamedTuple):
    """The integrals over inner effects. All but the last two are weighted means over the nodes.

    F = Σᵢ zᵢ·slopeᵢ is the rows' gradient in Λ·v, and G = ΛᵀF − v is the full gradient in v.
    """

    row_slopes: Array  # (rows, draws)
    effect_means: Array  # v, as (groups, dimension, draws)
    effect_gradient: Array  # G, as (groups, dimension, draws)
    scale_gradient: Array  # F·vᵀ = ∂ log L / ∂Λ, as (groups, dimension, dimension, draws)
    root_gradient: Array  # G·xᵀ = ∂ log L / ∂root, with the same shape
    log_likelihood: Array  # log L, as (groups, draws)
    ess: Array  # of the node weights, as (groups, draws)


@inline_kernel
def _broadcast_draw_values_to_lanes(out_lanes: Array, values: Array) -> None:
    """Set each of `out_lanes` to the entry of `values` for its draw."""
    draw_count = len(values)
    if draw_count < MIN_SIMD_DRAW_COUNT:
        for k in range(draw_count):
            for lane in range(k, len(out_lanes), draw_count):
                out_lanes[np.uint64(lane)] = values[k]
        return
    for start in range(0, len(out_lanes), draw_count):
        for k in range(draw_count):
            out_lanes[np.uint64(start + k)] = values[k]


@inline_kernel
def _sum_lane_products_by_draw(out_totals: Array, left: Array, right: Array) -> None:
    """Set `out_totals[k]` to the sum of `left`·`right` over the lanes of draw k."""
    draw_count = len(out_totals)
    if draw_count < MIN_SIMD_DRAW_COUNT:
        for k in range(draw_count):
            total = 0.0
            for lane in range(k, len(left), draw_count):
                total += left[np.uint64(lane)] * right[np.uint64(lane)]
            out_totals[k] = total
        return
    for k in range(draw_count):
        out_totals[k] = left[k] * right[k]
    for start in range(draw_count, len(left), draw_count):
        for k in range(draw_count):
            out_totals[k] += left[np.uint64(start + k)] * right[np.uint64(start + k)]


@inline_kernel
def _add_scaled_to_lanes(lanes: Array, factor: float, values: Array) -> None:
    for lane in range(len(lanes)):
        lanes[lane] += factor * values[lane]


@inline_kernel
def _fill_lanes(lanes: Array, value: float) -> None:
    for lane in range(len(lanes)):
        lanes[lane] = value


@inline_kernel
def _map_to_t_nodes_and_reweight_in_place(
    nodes: Array, weights: Array, lattice: Array, scale: float
) -> None:
    """Map the shifted `lattice` to quantiles with t₄ tails; multiply `weights` by the Jacobian.

    `nodes` holds the shifts on entry and the quantiles on exit. Such tails make the integrand
    smooth and periodic in the uniform variable, so that the error of a shifted lattice decreases
    faster than any power of its size.
    """
    for lane in range(len(nodes)):
        uniform = nodes[lane] + lattice[lane]
        centred = 2 * (uniform - 1 if uniform >= 1 else uniform) - 1
        reciprocal = 1 / max(1 - centred * centred, 1e-12)
        stretch = scale * math.sqrt(math.sqrt(reciprocal))
        nodes[lane] = centred * stretch
        weights[lane] *= stretch * (2 - centred * centred) * reciprocal


@inline_kernel
def _reweight_and_normalise_in_place(
    weights: Array, log_values: Array, scratch: Array, out_log_totals: Array, out_ess: Array
) -> None:
    """Replace `weights` by `weights`·exp(`log_values`), normalised to sum to one in each draw.

    Write each draw's log sum to `out_log_totals` and its ESS to `out_ess`.
    `log_values` is overwritten.
    """
    draw_count, maxima = len(out_log_totals), out_log_totals
    _fill_lanes(maxima, -np.inf)
    for start in range(0, len(log_values), draw_count):
        for k in range(draw_count):
            maxima[k] = max(maxima[k], log_values[np.uint64(start + k)])
    _broadcast_draw_values_to_lanes(scratch, maxima)
    for lane in range(len(log_values)):
        scratch[lane] = fast_exp(log_values[lane] - scratch[lane])
    _sum_lane_products_by_draw(out_ess, weights, scratch)
    for k in range(draw_count):
        out_log_totals[k] += fast_log(out_ess[k])
        out_ess[k] = 1 / out_ess[k]
    _broadcast_draw_values_to_lanes(log_values, out_ess)
    for lane in range(len(log_values)):
        weights[lane] *= scratch[lane] * log_values[lane]
    _sum_lane_products_by_draw(out_ess, weights, weights)
    for k in range(draw_count):
        out_ess[k] = 1 / out_ess[k]


def compute_group_logliks_moments_and_ess(
    y: Array, size: Array, starts: Array, offsets: Array, z: Array, scale: Array,
    centres: Array, roots: Array, lattice_points: Array, shifts: Array, with_moments: bool,
) -> tuple[Array, Array, Array, Array, Array, Array, Array]:  # fmt: skip
    """Return the fields of `GroupIntegrals`; the means are empty unless `with_moments`.

    Group g has the rows `starts[g]:starts[g + 1]`. `offsets` is (rows, draws), and `centres` and
    `shifts` are (groups, dimension, draws). The dimension may be 0, with a one-point lattice.
    """
    (group_count, dimension, draw_count), node_count = centres.shape, len(lattice_points)
    lane_count, moment_count = node_count * draw_count, draw_count if with_moments else 0
    slopes, means = (
        np.empty((len(y), moment_count)),
        np.empty((2, group_count, dimension, moment_count)),
    )
    products = np.empty((2, group_count, dimension, dimension, moment_count))
    log_totals, ess = np.empty((group_count, draw_count)), np.empty((group_count, draw_count))

    max_row_count = (starts[1:] - starts[:-1]).max()
    buffer = np.zeros((6, max_row_count * lane_count + SIMD_STRIDE))
    work = np.empty((6, dimension, lane_count))
    lattice, x, v, u, f, gradient = work[0], work[1], work[2], work[3], work[4], work[5]
    weights, log_values, scratch = np.empty(lane_count), np.empty(lane_count), np.empty(lane_count)
    for a in range(dimension):
        for lane in range(lane_count):
            lattice[a, lane] = lattice_points[lane // draw_count, a]
    node_scale = min(4.0, 2.6 + 0.1 * node_count ** (1 / max(dimension, 1)))

    for g in range(group_count):
        _fill_lanes(weights, 1 / node_count)
        _fill_lanes(log_values, 0.0)
        for a in range(dimension):
            _broadcast_draw_values_to_lanes(x[a], shifts[g, a])
            _map_to_t_nodes_and_reweight_in_place(x[a], weights, lattice[a], node_scale)
        for a in range(dimension):
            _broadcast_draw_values_to_lanes(v[a], centres[g, a])
            for b in range(a, dimension):
                _add_scaled_to_lanes(v[a], roots[g, a, b], x[b])
            _fill_lanes(u[a], 0.0)
            for b in range(a + 1):
                _add_scaled_to_lanes(u[a], scale[a, b], v[b])
            for lane in range(lane_count):
                log_values[lane] -= 0.5 * v[a, lane] * v[a, lane]

        start, row_count = starts[g], starts[g + 1] - starts[g]
        for i in range(row_count):
            lanes = slice(i * lane_count, (i + 1) * lane_count)
            _fill_lanes(buffer[0, lanes], y[start + i])
            _fill_lanes(buffer[1, lanes], size[start + i])
            _broadcast_draw_values_to_lanes(buffer[2, lanes], offsets[start + i])
            for a in range(dimension):
                _add_scaled_to_lanes(buffer[2, lanes], z[start + i, a], u[a])
        padded_count = row_count * lane_count + -(row_count * lane_count) % SIMD_STRIDE
        row_terms(padded_count, buffer[0], buffer[1], buffer[2], buffer[3], buffer[4], buffer[5])
        for i in range(row_count):
            _add_scaled_to_lanes(log_values, 1.0, buffer[3, i * lane_count :])
        _reweight_and_normalise_in_place(weights, log_values, scratch, log_totals[g], ess[g])
        if not with_moments:
            continue

        for a in range(dimension):
            _fill_lanes(f[a], 0.0)
        for i in range(row_count):
            _sum_lane_products_by_draw(slopes[start + i], weights, buffer[4, i * lane_count :])
            for a in range(dimension):
                _add_scaled_to_lanes(f[a], z[start + i, a], buffer[4, i * lane_count :])
        for a in range(dimension):
            _fill_lanes(gradient[a], 0.0)
            _add_scaled_to_lanes(gradient[a], -1.0, v[a])
            for b in range(a, dimension):
                _add_scaled_to_lanes(gradient[a], scale[b, a], f[b])
            _sum_lane_products_by_draw(means[0, g, a], weights, v[a])
            _sum_lane_products_by_draw(means[1, g, a], weights, gradient[a])
            for lane in range(lane_count):
                f[a, lane] *= weights[lane]
                gradient[a, lane] *= weights[lane]
            for b in range(dimension):
                _sum_lane_products_by_draw(products[0, g, a, b], f[a], v[b])
                _sum_lane_products_by_draw(products[1, g, a, b], gradient[a], x[b])
    return slopes, means[0], means[1], products[0], products[1], log_totals, ess
