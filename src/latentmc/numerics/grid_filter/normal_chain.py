"""A normal Markov state, vₜ = ρₜ·vₜ₋₁ + N(0, qₜ), observed through the rows of a response family.

Let lₜ(v) be the log density of the rows at time t, and l̃ₜ its quadratic expansion at the mode.
With l̃ in place of l the model is linear: the Kalman smoother gives its likelihood L̃, and the
states vₜ = mₜ + sₜ·xₜ, where x is a standard normal chain with correlations rₜ. Then, exactly,

    L = L̃ · E[Πₜ exp(lₜ − l̃ₜ)(mₜ + sₜ·xₜ)]

and the filter computes that expectation, on the same nodes x at every time. The sign of sₜ is
chosen so that rₜ ≥ 0. A transition from xᵢ is N(r·xᵢ, 1 − r²), and its weights are

- the trapezoid rule's, if its standard deviation is at least one step;
- for a narrower transition, those that integrate the polynomial through the nine nodes around r·xᵢ.
  The integrand is nearly constant, and the weights are exact at r = 1, so the grid need not grow as
  |ρ| → 1.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from latentmc.numerics import Array
from latentmc.numerics.elementary import LOG_SQRT_2PI, fast_exp
from latentmc.numerics.grid_filter.chain import (
    FilterGrid,
    GridNodes,
    GridSmoother,
    StateChain,
    TransitionChunk,
)
from latentmc.numerics.grid_filter.recursion import compute_quantile_as_node_index
from latentmc.numerics.kernels import kernel, specialise_kernel
from latentmc.numerics.newton import backtrack_block_steps_in_place

STENCIL_RADIUS = 4  # nodes on each side of a narrow transition's central node
STENCIL_SIZE = 2 * STENCIL_RADIUS + 1
# Column k maps the values at the stencil's nodes to their interpolant's coefficient of xᵏ.
INTERPOLATION_COEFFICIENTS = np.linalg.inv(
    np.vander(np.arange(-STENCIL_RADIUS, STENCIL_RADIUS + 1.0), increasing=True)
).T.copy()
SIMD_NODE_MULTIPLE = 16  # a loop's remainder would run one node at a time
MAX_NODE_COUNT = 480  # per time; a transition's cost is quadratic in the node count
MAX_ENTRY_COUNT = 1e7  # nodes × times; two such arrays take 160 MB
MIN_NODE_LIMIT = 64  # nodes, regardless of the series length
MAX_NEWTON_STEPS = 300
MODE_TOLERANCE = 0.1  # in standard deviations; the identity is exact for any centre
# If lowering the degree by 2 changes a narrow transition by this much, its error equals the change.
# A smaller change implies a disproportionately smaller error.
INTERPOLATION_ERROR_SCALE = 1e-4
MIN_LOG_DENSITY = -300.0  # treated as zero density, since subnormal products are slow

row_terms = cast(Callable[..., None], None)  # bound by `specialise_kernel`


class RowResponse(Protocol):
    """The members of `models.families.base.Response` that the filter uses."""

    @property
    def y(self) -> Array: ...

    @property
    def size(self) -> Array: ...

    def compute_row_terms(self, eta: Array) -> tuple[Array, Array, Array]: ...


class ObservationRows[R: RowResponse](NamedTuple):
    """Rows that each add power·log p(yᵢ | offsetᵢ + loading·v) to the log density at their time."""

    response: R
    row_terms: Callable[..., None]  # the response family's kernel
    time_indices: Array
    offset: Array
    loading: float
    power: float = 1.0

    def sum_value_slope_curvature_by_time(self, v: Array) -> Array:
        """Return l, l′ and −l″ at the states `v`, as (3, times)."""
        terms = self.response.compute_row_terms(self.offset + self.loading * v[self.time_indices])
        factors = self.power * self.loading ** np.arange(3)
        return (
            np.array([np.bincount(self.time_indices, term, len(v)) for term in terms])
            * factors[:, None]
        )

    def run_kernel_on_nodes(self, nodes: GridNodes, template: Any, *arguments: Any) -> Array:
        """Specialise `template` to the family, and call it with the rows' η at `nodes`."""
        node_kernel = specialise_kernel(template, "row_terms", self.row_terms)
        centres = self.offset + self.loading * nodes.centre[self.time_indices]
        scales = self.loading * nodes.scale[self.time_indices]
        return node_kernel(
            self.response.y,
            self.response.size,
            self.time_indices,
            centres,
            scales,
            nodes.x,
            *arguments,
        )

    def compute_mean_value_slope_and_slope_x(self, smoother: GridSmoother) -> Array:
        """Return the smoothed means of l, l′ = ∂l/∂η and l′·x, as (3, rows)."""
        return self.run_kernel_on_nodes(
            smoother.nodes,
            _average_value_slope_and_slope_x,
            smoother.predicted_weights_and_lag_products[0],
            smoother.backward_messages,
        )


def _add_row_log_densities(
    y: Array, size: Array, times: Array, centres: Array, scales: Array, x: Array,
    power: float, out_log_densities: Array,
) -> Array:  # fmt: skip
    """Add `power` times each row's log density to `out_log_densities` (times, nodes); return it."""
    tile = np.empty((6, len(x)))
    ys, sizes, eta, value, slope, curvature = tile[0], tile[1], tile[2], tile[3], tile[4], tile[5]
    for i in range(len(y)):
        for j in range(len(x)):
            ys[j], sizes[j], eta[j] = y[i], size[i], centres[i] + scales[i] * x[j]
        row_terms(len(x), ys, sizes, eta, value, slope, curvature)
        t = times[i]
        for j in range(len(x)):
            out_log_densities[t, j] += power * value[j]
    return out_log_densities


def _average_value_slope_and_slope_x(
    y: Array, size: Array, times: Array, centres: Array, scales: Array, x: Array,
    predicted: Array, messages: Array,
) -> Array:  # fmt: skip
    tile, means = np.empty((6, len(x))), np.empty((3, len(y)))
    ys, sizes, eta, value, slope, curvature = tile[0], tile[1], tile[2], tile[3], tile[4], tile[5]
    for i in range(len(y)):
        for j in range(len(x)):
            ys[j], sizes[j], eta[j] = y[i], size[i], centres[i] + scales[i] * x[j]
        row_terms(len(x), ys, sizes, eta, value, slope, curvature)
        t, value_mean, slope_mean, slope_x_mean = times[i], 0.0, 0.0, 0.0
        for j in range(len(x)):
            mass = predicted[t, j] * messages[t, j]
            value_mean += mass * value[j]
            slope_mean += mass * slope[j]
            slope_x_mean += mass * slope[j] * x[j]
        means[0, i], means[1, i], means[2, i] = value_mean, slope_mean, slope_x_mean
    return means


@kernel
def _exponentiate_residuals_in_place(
    log_emissions: Array, value: Array, slope: Array, curvature: Array, x: Array
) -> None:
    """Overwrite l in `log_emissions` with exp(l − l̃), for l̃ = value + slope·x − ½·curvature·x²."""
    for t in range(len(log_emissions)):
        a, b, c = value[t], slope[t], curvature[t] / 2
        for j in range(len(x)):
            residual = log_emissions[t, j] - (a + (b - c * x[j]) * x[j])
            log_emissions[t, j] = fast_exp(residual) * (residual > MIN_LOG_DENSITY)


class KalmanResult(NamedTuple):
    """The smoother of the model with quadratic row terms, in δ = v − the expansion point."""

    log_likelihood: float  # minus the rows' log density at the expansion point
    mean_shift: Array  # the smoothed mean of δ
    scale: Array  # s
    decay: Array  # 1 − r
    slope: Array  # the rows from t on have the log density slope·δ − ½·precision·δ² in δₜ
    precision: Array


@kernel
def _compute_kalman_result_fields(
    rho: Array, q: Array, v: Array, slopes: Array, curvatures: Array
) -> tuple[float, Array, Array, Array, Array, Array]:
    """Return `KalmanResult`'s fields for the expansion with `slopes` and `curvatures` at `v`.

    Run the information filter backwards, then the smoother forwards. Neither divides by `q`.
    """
    shift, scale, decay = np.empty(len(v)), np.empty(len(v)), np.empty(len(v))
    slope, precision = np.empty(len(v)), np.empty(len(v))
    loglik, b, p = 0.0, 0.0, 0.0
    for t in range(len(v) - 1, -1, -1):
        b, p = b + slopes[t], p + curvatures[t]
        slope[t], precision[t] = b, p
        k, e = 1 / (1 + q[t] * p), v[t] - rho[t] * v[t - 1]
        loglik += 0.5 * math.log(k) + k * (0.5 * q[t] * b * b - b * e - 0.5 * p * e * e)
        b, p = rho[t] * k * (b + p * e), rho[t] ** 2 * k * p
    mean, s = 0.0, 1.0
    for t in range(len(v)):
        k, e = 1 / (1 + q[t] * precision[t]), v[t] - rho[t] * v[t - 1]
        mean, propagated_sd = k * (rho[t] * mean - e + q[t] * slope[t]), k * rho[t] * s
        variance = propagated_sd * propagated_sd + k * q[t]
        s = math.copysign(math.sqrt(variance), propagated_sd)
        shift[t], scale[t], decay[t] = mean, s, k * q[t] / (variance + propagated_sd * s)
    return loglik, shift, scale, decay, slope, precision


@lru_cache(maxsize=8)
def _tabulate_narrow_band_polynomials(step: float, node_count: int) -> Array:
    """Return a table whose entry [k, p] is the coefficient of (1 − r)ᵖ in a transition's band.

    k is the shift, in nodes, of the transition's mean from the outermost node. The stencil shifts
    with the mean, to avoid extrapolation.
    """
    x, node = step * (np.arange(node_count) - (node_count - 1) / 2), np.arange(node_count)
    shift_count = 2 + int((1 - math.sqrt(1 - step**2)) * x[-1] / step)
    table = np.zeros((shift_count, STENCIL_SIZE, STENCIL_SIZE + 2 * shift_count, node_count))
    for max_shift in range(shift_count):
        # A transition N(μ, σ²), in steps, has the moments Mₖ = μ·Mₖ₋₁ + (k − 1)·σ²·Mₖ₋₂.
        # With ε = 1 − r, μ = shift − ε·x / step and σ² = (2ε − ε²) / step². Axes: k, p, node.
        shift = np.round(max_shift * x / x[-1]).astype(int)
        moments = np.zeros((STENCIL_SIZE, STENCIL_SIZE, node_count))
        moments[0, 0] = 1
        for k in range(1, STENCIL_SIZE):
            variance_term = (k - 1) * moments[k - 2] / step**2
            moments[k] = shift * moments[k - 1]
            moments[k, 1:] += 2 * variance_term[:-1] - x / step * moments[k - 1, :-1]
            moments[k, 2:] -= variance_term[:-2]
        diagonals = max_shift - shift + np.arange(STENCIL_SIZE)[:, None]
        table[max_shift][:, diagonals, node] = np.einsum(
            "dk,kpi->pdi", INTERPOLATION_COEFFICIENTS, moments
        )
    return table.reshape(shift_count, STENCIL_SIZE, -1)


@kernel
def _fill_band_and_get_bandwidth(decay: float, table: Array, x: Array, band: Array) -> int:
    """Fill `band` for the correlation r = 1 − `decay`, and return its bandwidth."""
    size, step, variance = len(x), x[1] - x[0], decay * (2 - decay)
    if variance < step * step:
        max_shift = int(decay * x[-1] / step + 0.25)
        for k in range(np.uint64((STENCIL_SIZE + 2 * max_shift) * size)):
            weight = table[max_shift, STENCIL_SIZE - 1, k]
            for power in range(STENCIL_SIZE - 2, -1, -1):
                weight = weight * decay + table[max_shift, power, k]
            band[np.uint64(size) + k] = weight
        return STENCIL_RADIUS + max_shift
    # The band covers the ellipse of (xₜ₋₁, xₜ) that is tangent to the ends of the grid.
    bandwidth = min(size - 1, int(x[-1] * math.sqrt(2 * decay) / step) + 1)
    # Each diagonal is the previous one times a factor, which avoids exponentials. The first row of
    # `band` is only ever multiplied by zeros, so it stores the node-dependent part of that factor.
    middle, normaliser = np.uint64((1 + bandwidth) * size), step / math.sqrt(2 * math.pi * variance)
    ratio, unsigned_size = 1 / (2 - decay), np.uint64(size)
    for k in range(unsigned_size):
        band[middle + k] = normaliser * fast_exp(-0.5 * decay * ratio * x[k] * x[k])
    for k in range(unsigned_size):
        band[k] = fast_exp(-step * ratio * x[k])
    base_factor = math.exp(-0.5 * step * step / variance)
    factor = base_factor
    for d in range(1, bandwidth + 1):
        row, previous = np.uint64((1 + bandwidth + d) * size), np.uint64((bandwidth + d) * size)
        for k in range(unsigned_size):
            band[row + k] = band[previous + k] * band[k] * factor
        mirrored, end = np.uint64((1 + bandwidth - d) * size), row + unsigned_size - np.uint64(1)
        for k in range(unsigned_size):
            band[mirrored + k] = band[end - k]
        factor *= base_factor * base_factor
    return bandwidth


@kernel
def _average_message_derivative_ratios(
    predicted: Array, messages: Array, x: Array, narrow_times: Array
) -> Array:
    """Return the smoothed means of f′/f, x·f′/f, f″/f and f″/2f's highest term, as (4, times).

    The last is in units of steps. Only `narrow_times` are computed; the other times are 0.
    """
    means, step = np.zeros((4, len(messages))), x[1] - x[0]
    size = np.uint64(len(x))
    padded, sums = np.zeros(len(x) + 2 * STENCIL_RADIUS), np.empty((3, len(x)))
    for t in narrow_times:
        for j in range(size):
            padded[np.uint64(STENCIL_RADIUS) + j] = messages[t, j]
        for j in range(size):
            first, second, highest = 0.0, 0.0, 0.0
            for d in range(STENCIL_SIZE):
                value = padded[np.uint64(d) + j]
                first += INTERPOLATION_COEFFICIENTS[d, 1] * value
                second += INTERPOLATION_COEFFICIENTS[d, 2] * value
                highest += INTERPOLATION_COEFFICIENTS[d, STENCIL_SIZE - 1] * value
            sums[0, j], sums[1, j], sums[2, j] = first, second, highest
        slope, slope_x, curvature, term = 0.0, 0.0, 0.0, 0.0
        for j in range(size):
            slope += predicted[t, j] * sums[0, j]
            slope_x += predicted[t, j] * sums[0, j] * x[j]
            curvature += predicted[t, j] * sums[1, j]
            term += predicted[t, j] * sums[2, j]
        means[0, t], means[1, t] = slope / step, slope_x / step
        means[2, t], means[3, t] = 2 * curvature / step**2, math.gamma(STENCIL_RADIUS) ** 2 * term
    return means


class ChainWarmStart(NamedTuple):
    mode: Array
    expansion_point: Array
    loading: float


class GaussianChain(StateChain):
    """A normal chain. ρ is 0 where `is_series_start`; `log_constant` is the term free of v."""

    fill_band = _fill_band_and_get_bandwidth
    max_half_width = 26.0  # exp(−x²/2), and the tails that cancel it, must fit in a float
    grid_size_hint = "the variance grows without bound"

    def __init__(
        self, rho: Array, q: Array, is_series_start: Array, rows: list[ObservationRows],
        log_constant: float, v: Array, tolerance: float = MODE_TOLERANCE,
    ) -> None:  # fmt: skip
        """Find the mode to `tolerance` SDs, by Newton's method with step halving from `v`."""
        self.rho, self.q, self.is_series_start, self.rows = rho, q, is_series_start, rows
        self.log_constant, self.time_count = log_constant, len(q)
        log_density, terms = self._evaluate_log_joint_and_terms_by_time(v)
        for _ in range(MAX_NEWTON_STEPS):
            self.expansion_point, self.observation_terms = v, terms
            self.kalman_result = KalmanResult(
                *_compute_kalman_result_fields(rho, q, v, terms[1], terms[2])
            )
            step = self.kalman_result.mean_shift
            if (distance := np.abs(step / self.kalman_result.scale).max()) < tolerance:
                self.mode = v + step
                return
            if not math.isfinite(distance):
                break
            (log_density, terms), _ = backtrack_block_steps_in_place(
                self._evaluate_log_joint_and_terms_by_time,
                log_density - 1e-12 * abs(log_density),
                v,
                step,
            )
            v = v + step
        raise FloatingPointError("the mode of the latent values was not found")

    def _evaluate_log_joint_and_terms_by_time(self, v: Array) -> tuple[float, Array]:
        terms = np.sum([rows.sum_value_slope_curvature_by_time(v) for rows in self.rows], axis=0)
        terms[2] = np.maximum(terms[2], 0)  # rows with a negative power can be convex
        innovations = v - self.rho * np.roll(v, 1)
        return terms[0].sum() - 0.5 * innovations @ (innovations / self.q), terms

    def make_warm_start(self, smoother: GridSmoother) -> ChainWarmStart:
        return ChainWarmStart(self.mode, self.expansion_point, self.rows[0].loading)

    def count_required_and_max_nodes(self, grid: FilterGrid) -> tuple[int, float]:
        node_count = SIMD_NODE_MULTIPLE * math.ceil(
            (2 * grid.half_width / grid.step + 1) / SIMD_NODE_MULTIPLE
        )
        return node_count, min(
            MAX_NODE_COUNT, max(MIN_NODE_LIMIT, MAX_ENTRY_COUNT / self.time_count)
        )

    def build_nodes_and_fill_scaled_emissions(
        self, grid: FilterGrid, emissions: Array
    ) -> GridNodes:
        count = emissions.shape[1]
        x = grid.step * (np.arange(count) - (count - 1) / 2)
        kalman, (value, slope, curvature) = self.kalman_result, self.observation_terms
        nodes = GridNodes(
            x, self.mode, kalman.scale, np.where(self.is_series_start, -1.0, kalman.decay),
            grid.step * np.exp(-0.5 * x**2 - LOG_SQRT_2PI),
            self.log_constant + value.sum() + kalman.log_likelihood,
        )  # fmt: skip
        emissions.fill(0)
        for rows in self.rows:
            rows.run_kernel_on_nodes(nodes, _add_row_log_densities, rows.power, emissions)
        mode_value = value + (slope - 0.5 * curvature * kalman.mean_shift) * kalman.mean_shift
        mode_slope = (slope - curvature * kalman.mean_shift) * kalman.scale
        _exponentiate_residuals_in_place(
            emissions, mode_value, mode_slope, curvature * kalman.scale**2, x
        )
        return nodes

    def iter_transition_chunks(
        self, nodes: GridNodes, backwards: bool
    ) -> Iterator[TransitionChunk]:
        yield TransitionChunk(
            0,
            self.time_count,
            _tabulate_narrow_band_polynomials(nodes.x[1] - nodes.x[0], len(nodes.x)),
        )

    def _get_variances_and_derivative_ratios(self, smoother: GridSmoother) -> tuple[Array, Array]:
        """Return each transition's variance in steps², and `_average_message_derivative_ratios`."""
        if "narrow" not in smoother.chain_cache:
            x, decay = smoother.nodes.x, self.kalman_result.decay
            variance = decay * (2 - decay) / (x[1] - x[0]) ** 2
            narrow_times = np.flatnonzero(variance < 1)
            means = _average_message_derivative_ratios(
                smoother.predicted_weights_and_lag_products[0],
                smoother.backward_messages,
                x,
                narrow_times,
            )
            smoother.chain_cache["narrow"] = variance, means
        return smoother.chain_cache["narrow"]

    def estimate_extra_discretisation_error(self, smoother: GridSmoother) -> float:
        """Estimate the narrow transitions' error from the effect of lowering the degree by 2."""
        variance, means = self._get_variances_and_derivative_ratios(smoother)
        changes = variance * means[3]
        errors = changes * np.minimum(np.cbrt(np.abs(changes) / INTERPOLATION_ERROR_SCALE), 1)
        return float(abs(errors.sum()) + np.linalg.norm(errors))  # the sum alone may cancel

    def compute_mean_slope_and_slope_times_state(
        self, smoother: GridSmoother
    ) -> tuple[Array, Array]:
        """Return each row's smoothed means of l′ = ∂l/∂η and of l′·v.

        The mean gradient of the log density in v is zero, so a Newton step on it is a control
        variate. That removes the rounding error, which dominates l′ for counts of 10⁸.
        """
        (rows,) = self.rows
        _, slopes, slopes_x = rows.compute_mean_value_slope_and_slope_x(smoother)
        slope_sums = rows.loading * np.bincount(rows.time_indices, slopes, self.time_count)
        step = _compute_kalman_result_fields(
            self.rho, self.q, smoother.mean, slope_sums, self.observation_terms[2]
        )[1]
        curvatures = rows.response.compute_row_terms(
            rows.offset + rows.loading * self.expansion_point[rows.time_indices]
        )[2]
        slopes -= curvatures * rows.loading * step[rows.time_indices]
        mode, scale = self.mode[rows.time_indices], self.kalman_result.scale[rows.time_indices]
        return slopes, slopes * mode + slopes_x * scale

    def compute_rho_score_by_time(self, smoother: GridSmoother) -> Array:
        """Return dℓ/dρₜ at each time, where q = 1 − ρ².

        By Fisher's identity it is E[ρ/q + e·vₜ₋₁/q − ρ·e²/q²], with e = vₜ − ρ·vₜ₋₁. For a narrow
        transition those terms cancel. Integration by parts then gives E[v·F′/F − F″/F] / ρ, where
        F(v) is the density of the rows from t on: f times its normal approximation.
        """
        kalman = self.kalman_result
        rho, q, m, s = self.rho, self.q, self.mode, kalman.scale
        mean, square = smoother.node_moments_and_errors[:2]
        m0, s0, mean0, square0 = (np.roll(array, 1) for array in (m, s, mean, square))
        product, e_offset, lag_scale = (
            smoother.predicted_weights_and_lag_products[1],
            m - rho * m0,
            rho * s0,
        )
        e_mean = e_offset + s * mean - lag_scale * mean0
        e_lagged = e_offset * mean0 + s * product - lag_scale * square0  # E[e·xₜ₋₁]
        e_square = (
            e_offset * e_mean
            + s * (e_offset * mean + s * square - lag_scale * product)
            - lag_scale * e_lagged
        )
        scores = (rho + m0 * e_mean + s0 * e_lagged - rho * e_square / q) / q

        variance, (slope, slope_x, curvature, _) = self._get_variances_and_derivative_ratios(
            smoother
        )
        # The normal approximation has the logarithmic derivative a − c·x.
        a, c = kalman.slope - kalman.precision * kalman.mean_shift, kalman.precision * s
        normal_term = (
            (m - a) * (a - c * mean) + (s + c) * (a * mean - c * square) + kalman.precision
        )
        message_term = ((m - 2 * a) * slope + (s + 2 * c) * slope_x) / s - curvature / s**2
        return np.divide(normal_term + message_term, rho, out=scores, where=variance < 1)

    def draw_paths(self, smoother: GridSmoother, uniforms: Array) -> Array:
        log_messages = np.log(np.maximum(smoother.backward_messages, np.finfo(float).tiny))
        x = _draw_standardised_paths(
            self.kalman_result.decay, log_messages, smoother.nodes.x, uniforms
        )
        return self.mode[:, None] + self.kalman_result.scale[:, None] * x


@kernel
def _draw_standardised_paths(decay: Array, log_f: Array, x: Array, uniforms: Array) -> Array:
    """Return paths xₜ = r·xₜ₋₁ + √(1 − r²)·ξ, where ξ has the density N(0, 1) times fₜ(xₜ).

    ξ is discretised on the nodes `x`, and `log_f` is interpolated between its nodes by cubics.
    """
    size, step = len(x), x[1] - x[0]
    paths, log_densities, workspace = np.zeros(uniforms.shape), np.empty(size), np.empty((3, size))
    for t in range(len(decay)):
        r, sd = 1 - decay[t], math.sqrt(decay[t] * (2 - decay[t]))
        for k in range(uniforms.shape[1]):
            centre = r * paths[t - 1, k]
            for j in range(size):
                position = min(max((centre + sd * x[j] - x[0]) / step, 1.0), size - 2.0)
                i = min(int(position), size - 3)
                u, low, high = position - i, log_f[t, i], log_f[t, i + 1]
                curvature = (2 - u) * (log_f[t, i - 1] - 2 * low + high)
                curvature += (1 + u) * (low - 2 * high + log_f[t, i + 2])
                # Clipped, since the cubic overshoots next to a node where f is 0.
                cubic_term = min(-u * (1 - u) * curvature / 6, 1.0)
                log_densities[j] = low + u * (high - low) + cubic_term - 0.5 * x[j] * x[j]
            xi = x[0] + step * compute_quantile_as_node_index(
                log_densities, uniforms[t, k], workspace
            )
            paths[t, k] = centre + sd * xi
    return paths
