"""A sample of any size of binary latent values, represented by a few thousand weighted points.

The zᵢ are independent, with logit P(zᵢ = 1) = a + b·xᵢ, and a draw matters only through
T = (Σz, Σz·x). With A(a, b) = Σ log(1 + exp(a + b·xᵢ)) and λ = (a, b), Daniels's (1954) saddlepoint
density under λ₀ is

    p(T) = exp(A(λ) − A(λ₀) − (λ − λ₀)·T) / (2π·√det A″(λ)),   at T = A′(λ).

With the next term of its series, the relative error is O(1/n²) uniformly in T. The points form a
lattice in Σz and in b, which extends to where s·p(T) is negligible. The points' counts are then
drawn as those of s draws.
"""

import math
from typing import NamedTuple

import numpy as np

from latentmc.models.capabilities import BernoulliLatent
from latentmc.numerics import Array
from latentmc.numerics.elementary import fast_exp, fast_log1p
from latentmc.numerics.kernels import kernel
from latentmc.sampling.collapsed import draw_multinomial_counts
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError

# The lattice spacing, in standard deviations. The maximum gives the trapezoid rule an error of
# 10⁻³⁴; the minimum resolves the extreme draws for any s at which direct sampling is feasible.
MIN_LATTICE_STEP, MAX_LATTICE_STEP = 1 / 4, 1 / 2
STEPS_PER_RADIUS = 32
LOGIT_BIN_WIDTH = 1 / 2  # on the logit scale; two nodes represent all observations in a bin
MIN_EXPECTED_COUNT = 1e-6  # a point with a smaller expected count is omitted
# Var(Σz) is the effective number of uncertain states, and replaces n in the error. Above this value
# the approximation shifts an estimate by less than 0.005 standard errors.
MIN_COUNT_VARIANCE = 5.0
COUNT_VARIANCE_RATIO = 5.0  # Var(Σz·x | Σz) is about a fifth of Var(Σz) at means 4 sd apart
DEGENERATE_COUNT_VARIANCE = 0.5
MAX_STEPS_PER_ROW = 400  # 10³⁰⁰ normal draws extend to 75 steps


def compute_effective_variance_of_latent_sum(problem: BernoulliLatent, theta: Array) -> float:
    """Return Var(Σz) at `theta`, reduced if Σz almost determines Σz·x.

    That occurs when the observations with uncertain states have similar x.
    """
    x, intercept, slope = problem.compute_logit_x_intercept_and_slope(theta)
    variances = 0.5 / (1 + np.cosh((intercept + slope * x).clip(-50, 50)))
    conditional_variance = variances @ (x - variances @ x / variances.sum()) ** 2
    return float(min(variances.sum(), COUNT_VARIANCE_RATIO * conditional_variance))


def estimate_saddlepoint_bias_in_se(count_variance: float) -> float:
    """Return the shift in an estimate due to collapsing, in standard errors.

    The second term is due to binning. The constants were calibrated against the exact MLE, over
    mixtures of many sizes and shapes.
    """
    return 0.1 / count_variance**2 + 2e-5


def draw_collapsed_bernoulli_sample(
    problem: BernoulliLatent, phi: Array, s: float, rng: np.random.Generator
) -> Sample:
    """Return a collapsed sample of `s` independent draws at `phi`."""
    if compute_effective_variance_of_latent_sum(problem, phi) < 2 * DEGENERATE_COUNT_VARIANCE:
        raise InputError(
            "at φ nearly every state is certain, so the saddlepoint approximation is invalid; "
            "reduce the number of draws so that they can be generated directly"
        )
    x, intercept, slope = problem.compute_logit_x_intercept_and_slope(phi)
    nodes, weights = _compute_binned_gauss_nodes_and_weights(
        np.sort(x), LOGIT_BIN_WIDTH / max(abs(slope), 2)
    )
    min_log_mass = math.log(MIN_EXPECTED_COUNT / s)
    state_sums, weighted_sums, log_mass = _tabulate_lattice_points_and_log_masses(
        nodes, weights, intercept, slope, min_log_mass, rng.random()
    ).T
    mass = np.exp(log_mass)
    counts = draw_multinomial_counts(s, mass / mass.sum(), rng)
    nonempty = counts > 0
    latent = problem.build_sufficient_statistics(state_sums[nonempty], weighted_sums[nonempty])
    return Sample(phi, latent, np.log(counts[None, nonempty]), counts[None, nonempty])


@kernel
def _compute_binned_gauss_nodes_and_weights(x: Array, bin_width: float) -> tuple[Array, Array]:
    """Return nodes and weights that match three moments of the sorted `x` in each bin."""
    nodes, weights = np.empty(len(x)), np.ones(len(x))
    start = node_count = 0
    while start < len(x):
        bin_values = x[start : np.searchsorted(x, x[start] + bin_width)]
        centre, sd = bin_values.mean(), bin_values.std()
        if sd < 1e-9 * bin_width:
            nodes[node_count], weights[node_count] = centre, len(bin_values)
            node_count += 1
        else:
            skew = (((bin_values - centre) / sd) ** 3).mean() / 2
            half_distance = math.sqrt(1 + skew**2)
            for sign in (-1, 1):
                nodes[node_count] = centre + sd * (skew + sign * half_distance)
                weights[node_count] = len(bin_values) * (1 - sign * skew / half_distance) / 2
                node_count += 1
        start += len(bin_values)
    return nodes[:node_count], weights[:node_count]


class ExponentialTilt(NamedTuple):
    """A(a, b), and the mean and covariance of T under the parameters (a, b)."""

    a: float
    b: float
    log_partition: float
    count_mean: float
    sum_mean: float
    count_variance: float  # Var(Σz)
    regression_slope: float  # the regression of Σz·x on Σz
    conditional_variance: float  # Var(Σz·x | Σz)


@kernel
def _evaluate_tilt_and_write_probabilities(
    x: Array, weights: Array, a: float, b: float, out_workspace: Array
) -> ExponentialTilt:
    """Return the tilt at (`a`, `b`), and write P(zᵢ = 1) to `out_workspace[1]`."""
    for i in range(len(x)):  # separate from the sums, so that this loop uses SIMD
        logit = a + b * x[i]
        odds = fast_exp(-abs(logit))
        out_workspace[0, i] = max(logit, 0.0) + fast_log1p(odds)
        out_workspace[1, i] = (1.0 if logit > 0 else odds) / (1 + odds)
    log_partition = count_mean = sum_mean = count_variance = first_moment = second_moment = 0.0
    for i in range(len(x)):
        expected_count = weights[i] * out_workspace[1, i]
        variance = expected_count * (1 - out_workspace[1, i])
        log_partition += weights[i] * out_workspace[0, i]
        count_mean += expected_count
        sum_mean += expected_count * x[i]
        count_variance += variance
        first_moment += variance * x[i]
        second_moment += variance * x[i] ** 2
    return ExponentialTilt(
        a,
        b,
        log_partition,
        count_mean,
        sum_mean,
        count_variance,
        first_moment / count_variance,
        second_moment - first_moment**2 / count_variance,
    )


@kernel
def _solve_tilt_for_expected_count(
    x: Array, weights: Array, tilt: ExponentialTilt, count: float, b: float, out_workspace: Array
) -> ExponentialTilt:
    """Return the tilt with slope `b` at which E Σz = `count`, by Newton's method from `tilt`."""
    for _ in range(20):
        a = (
            tilt.a
            + (count - tilt.count_mean) / tilt.count_variance
            - tilt.regression_slope * (b - tilt.b)
        )
        tilt = _evaluate_tilt_and_write_probabilities(x, weights, a, b, out_workspace)
        if not (count - tilt.count_mean) ** 2 > 1e-4 * tilt.count_variance:
            break
    return tilt


@kernel
def _compute_log_density_correction(
    x: Array, weights: Array, tilt: ExponentialTilt, probabilities: Array
) -> float:
    """Return the next term of log p: ρ₄/8 − ρ₁₃²/8 − ρ₂₃²/12 (McCullagh, 1987, chapter 6)."""
    u, scale = tilt.count_variance**-0.5, tilt.conditional_variance**-0.5
    rho4 = uuu = uuv = uvv = vvv = 0.0
    for i in range(len(x)):
        # (u, v) is the observation's coefficient in the standardised T.
        v = (x[i] - tilt.regression_slope) * scale
        variance = probabilities[i] * (1 - probabilities[i])
        rho4 += weights[i] * variance * (1 - 6 * variance) * (u * u + v * v) ** 2
        third_cumulant = weights[i] * variance * (1 - 2 * probabilities[i])
        uuu += third_cumulant * u * u * u
        uuv += third_cumulant * u * u * v
        uvv += third_cumulant * u * v * v
        vvv += third_cumulant * v * v * v
    rho13_squared = (uuu + uvv) ** 2 + (uuv + vvv) ** 2
    term = rho4 / 8 - rho13_squared / 8 - (uuu**2 + 3 * uuv**2 + 3 * uvv**2 + vvv**2) / 12
    return min(max(term, -0.5), 0.5)  # the series diverges at the edge of the support


@kernel
def _compute_weighted_sum_and_log_density(
    base: ExponentialTilt, tilt: ExponentialTilt, count: float
) -> tuple[float, float]:
    """Return Σz·x and log p(T), corrected for the residual of Newton's method in Σz = `count`."""
    residual = count - tilt.count_mean
    total = tilt.sum_mean + tilt.regression_slope * residual
    rate = (
        (tilt.a - base.a) * count
        + (tilt.b - base.b) * total
        - tilt.log_partition
        + base.log_partition
    )
    rate += 0.5 * residual**2 / tilt.count_variance
    return total, -rate - math.log(
        2 * math.pi * math.sqrt(tilt.count_variance * tilt.conditional_variance)
    )


@kernel
def _tabulate_lattice_points_and_log_masses(
    x: Array, weights: Array, a: float, b: float, min_log_mass: float, shift: float
) -> Array:
    """Return rows (Σz, Σz·x, log(p·area)) for the points above `min_log_mass`.

    `shift` offsets the lattice in b by that fraction of a step.
    """
    workspace = np.empty((2, len(x)))
    base_tilt = _evaluate_tilt_and_write_probabilities(x, weights, a, b, workspace)
    radius = math.sqrt(-2 * min_log_mass)  # in standard deviations
    spacing = min(max(radius / STEPS_PER_RADIUS, MIN_LATTICE_STEP), MAX_LATTICE_STEP)
    stride = max(1.0, math.floor(spacing * math.sqrt(base_tilt.count_variance)))
    points: list[tuple[float, float, float]] = []
    for direction in (1, -1):
        count, row_centre = round(base_tilt.count_mean) + min(direction, 0) * stride, base_tilt
        while 0 < count < weights.sum():
            previous_length = len(points)
            row_centre = _solve_tilt_for_expected_count(x, weights, row_centre, count, b, workspace)
            step = spacing / math.sqrt(row_centre.conditional_variance)
            for sign in (1, -1):
                tilt = row_centre
                for j in range(MAX_STEPS_PER_ROW):
                    slope = b + step * (sign * (j + 0.5) + shift - 0.5)
                    tilt = _solve_tilt_for_expected_count(x, weights, tilt, count, slope, workspace)
                    weighted_sum, log_p = _compute_weighted_sum_and_log_density(
                        base_tilt, tilt, count
                    )
                    log_mass = log_p + math.log(stride * step * tilt.conditional_variance)
                    if not (
                        log_mass > min_log_mass and tilt.count_variance > DEGENERATE_COUNT_VARIANCE
                    ):
                        break
                    correction = _compute_log_density_correction(x, weights, tilt, workspace[1])
                    points.append((count, weighted_sum, log_mass + correction))
            if len(points) == previous_length:
                break
            count += direction * stride
    return np.array(points)
