"""Covariance terms whose levels are correlated in time or in space."""

import math
from typing import Any

import numpy as np
from scipy import linalg, sparse

from latentmc.data.vector import MILLISECONDS_PER_DAY, format_date_labels, format_number_labels
from latentmc.models.mixed.covariance import (
    MAX_SD,
    WELL_DETERMINED_Z_SCORE,
    CovarianceTerm,
    require_positive,
)
from latentmc.numerics import Array
from latentmc.settings.errors import InputError

RESTART_OFFSETS_FROM_BOUND = (3.5, 5.0)  # in atanh ρ: correlation times of 4,000 and 200 steps
MAX_ATANH_CORRELATION, ATANH_SCAN_STEP = 8.0, 0.4  # for the correlation over the median time step
MAX_SITE_COUNT = 2000
MAX_UNITS_PER_TIME_STEP = 1e7  # up to this, 1 − phi has enough precision for its standard error


class AR1Term(CovarianceTerm):
    """A stationary AR(1) at integer times that may have gaps, independent between series.

    Time is counted in ticks, the greatest common divisor of the time steps, so that the fit does
    not depend on the time unit. The working parameters are the marginal standard deviation and
    atanh ρ, where ρ is the correlation over one tick. `phi` is the correlation over one time unit.
    """

    effect_names, names = ("intercept",), ("phi", "sd_innov")
    shape_boundary_message = (
        "phi is estimated at 1 or -1, so that a series has one effect and sd_innov tends to 0"
    )

    def __init__(
        self,
        label: str,
        times: Array,
        series: Array,
        series_names: Any = None,
        is_date: bool = False,
    ) -> None:
        """If `is_date`, `times` are in milliseconds and the reported time unit is the day."""
        pairs, self.codes = np.unique(np.column_stack([series, times]), axis=0, return_inverse=True)
        self.label, self.z = label, np.ones((len(times), 1))
        unit = MILLISECONDS_PER_DAY if is_date else 1
        self.levels = (format_date_labels if is_date else format_number_labels)(pairs[:, 1] / unit)
        if series_names is not None:
            prefixes = series_names[pairs[:, 0].astype(int)]
            self.levels = [f"{a}:{b}" for a, b in zip(prefixes, self.levels, strict=True)]
        successors = 1 + np.flatnonzero(np.diff(pairs[:, 0]) == 0)
        if len(successors) < 2:
            raise InputError(f"{label} needs a series with at least three times")
        self.dependent_level_pairs = np.array([successors, successors - 1])
        time_steps = np.diff(pairs[:, 1])[successors - 1]
        tick = math.gcd(*map(int, np.unique(time_steps)))
        self._time_steps = time_steps / tick
        median_ticks = float(np.median(self._time_steps))
        # For a negative ρ, the correlation changes sign at each calendar step.
        self._negative_rho_signs = (-1) ** _convert_to_calendar_steps_if_regular(self._time_steps)
        self.upper_bounds = np.array([MAX_SD, MAX_ATANH_CORRELATION + math.log(median_ticks) / 2])
        shapes = [_compute_signed_atanh_of_power(phi, 1 / median_ticks) for phi in (0.6, 0.97)]
        self.shape_starts = (*shapes, -shapes[0])

        # Over a period much shorter or longer than the median step, phi would round to 1 or 0.
        median_step = median_ticks * tick / unit
        period = 1 if 1 <= median_step <= MAX_UNITS_PER_TIME_STEP else median_step
        self._ticks_per_unit = period * unit / tick
        span = f"{period:.12g} {'day' if is_date else 'unit'}{'s' * (period != 1)}"
        note = f"phi and sd_innov refer to {span}; the median time step is {median_step:.12g}"
        self._series_time_pairs, self._tick_length, self.series_names = pairs, tick, series_names
        self.notes = [note] if median_step != 1 else []

    def generate_restarts(self, theta: Array, standard_errors: Array, sd: float) -> list[Array]:
        starts = super().generate_restarts(theta, standard_errors, sd)
        # Near the bound the likelihood is flat, so the gradient does not reveal a nearby maximum.
        if abs(theta[1]) > self.upper_bounds[1] - RESTART_OFFSETS_FROM_BOUND[0]:
            shapes = (
                math.copysign(self.upper_bounds[1] - offset, theta[1])
                for offset in RESTART_OFFSETS_FROM_BOUND
            )
            starts += [np.array([theta[0], shape]) for shape in shapes]
        return starts

    def should_scan_small_variance(self, theta: Array, standard_errors: Array) -> bool:
        """Return whether `theta` is so imprecise that ρ should be scanned."""
        return not (np.abs(theta) > WELL_DETERMINED_Z_SCORE * standard_errors).all()

    def generate_small_variance_theta_grid(self, total_curvature: float) -> list[Array]:
        """Return a grid over ρ, where the likelihood of white noise has peaks like a periodogram.

        With n times, each of curvature w and correlated with m others, a variance near 0 has the
        standard error √(2 / (n·m)) / w. Each grid point has that variance.
        """
        n, shape_offset = len(self.levels), self.upper_bounds[1] - MAX_ATANH_CORRELATION
        mean_length = n / (n - self.dependent_level_pairs.shape[1])
        shapes = np.arange(ATANH_SCAN_STEP / 2, math.log(mean_length) / 2 + 1.5, ATANH_SCAN_STEP)
        shapes = np.append(shapes, MAX_ATANH_CORRELATION)
        sds = np.sqrt(
            n / total_curvature * (2 / n / np.minimum(np.cosh(2 * shapes), mean_length)) ** 0.5
        )
        tick_shapes = [
            _compute_signed_atanh_of_power(math.tanh(shape), math.exp(-2 * shape_offset))
            for shape in shapes[:-1]
        ]
        positive = np.column_stack([sds, [*tick_shapes, self.upper_bounds[1]]])
        return [*positive[::-1] * [1, -1], *positive]

    def remove_level_correlation(self, theta: Array) -> Array:
        return np.array([theta[0], 0.0])

    def compute_rhos_and_innovation_variances(self, atanh_rho: float) -> tuple[Array, Array]:
        """Return ρₜ, qₜ of vₜ = ρₜ·vₜ₋₁ + N(0, qₜ) at `atanh_rho`; ρₜ = 0 starts a series."""
        log_rho = self._time_steps * _compute_log_abs_tanh(atanh_rho)
        rho, q = np.zeros(len(self.levels)), np.ones(len(self.levels))
        rho[self.dependent_level_pairs[0]] = np.exp(log_rho) * (
            self._negative_rho_signs if atanh_rho < 0 else 1
        )
        q[self.dependent_level_pairs[0]] = -np.expm1(2 * log_rho)
        return rho, q

    def predict_mean_and_variance_fraction(
        self, theta: Array, effects: Array, series: Array, times: Array
    ) -> Array:
        """Return the conditional mean and variance fraction at `series` and `times`, as (2, rows).

        Given `effects`, only the nearest earlier and later times matter. Series −1 is a new series.
        """
        # Complex numbers sort lexicographically, like (series, time) pairs.
        observed, requested = self._series_time_pairs @ [1, 1j], series + 1j * times
        after = np.searchsorted(observed, requested, "right")
        step = (
            self._time_steps.sum() / _convert_to_calendar_steps_if_regular(self._time_steps).sum()
        )

        def evaluate_neighbour(index: Array) -> tuple[Array, Array]:
            clipped = index.clip(0, len(observed) - 1)
            lag = np.abs(times - observed[clipped].imag) / self._tick_length
            sign = (-1) ** np.round(lag / step) if theta[1] < 0 else 1
            is_same_series = (index == clipped) & (observed[clipped].real == series)
            return effects[clipped], is_same_series * sign * abs(math.tanh(theta[1])) ** lag

        (earlier, a), (later, b) = evaluate_neighbour(after - 1), evaluate_neighbour(after)
        mean = a * (1 - b**2) * earlier + b * (1 - a**2) * later
        return np.array([mean, (1 - a**2) * (1 - b**2)]) / (1 - (a * b) ** 2)

    def differentiate_step_rhos_wrt_atanh_rho(self, atanh_rho: float) -> Array:
        """Return the derivative of each ρₜ in `atanh_rho`."""
        powers = (
            np.exp((self._time_steps - 1) * _compute_log_abs_tanh(atanh_rho))
            if atanh_rho
            else self._time_steps == 1
        )
        slopes = np.zeros(len(self.levels))
        slopes[self.dependent_level_pairs[0]] = (
            self._time_steps * powers * (-self._negative_rho_signs if atanh_rho < 0 else 1)
        )
        return slopes / math.cosh(atanh_rho) ** 2

    def build_precision_root(self, theta: Array) -> Any:
        size, (rho, q) = len(self.levels), self.compute_rhos_and_innovation_variances(theta[1])
        diagonal = q**-0.5
        subdiagonal = np.roll(-rho * diagonal, -1)
        return sparse.dia_array((np.array([diagonal, subdiagonal]), [0, -1]), (size, size)).tocsr()

    def to_natural(self, theta: Array, response_scale: float) -> Array:
        log_phi = self._ticks_per_unit * _compute_log_abs_tanh(theta[1])
        sd_innov = response_scale * abs(theta[0]) * math.sqrt(-math.expm1(2 * log_phi))
        # At zero variance phi is not identified, and is reported as 0.
        phi = math.copysign(math.exp(log_phi), theta[1]) if theta[0] else 0.0
        return np.array([phi, sd_innov])

    def to_working(self, values: Array, response_scale: float) -> Array:
        phi, sd_innov = values
        require_positive(values[1:], self.names[1:])
        if not abs(phi) < 1:
            raise InputError(f"phi must lie between -1 and 1, not {phi:g}")
        sd = sd_innov / response_scale / math.sqrt(1 - phi**2)
        return np.array([sd, _compute_signed_atanh_of_power(phi, 1 / self._ticks_per_unit)])


def _convert_to_calendar_steps_if_regular(time_steps: Array) -> Array:
    """Return `time_steps` in calendar periods if they are near multiples of one; else unchanged.

    Months, years, and days across a daylight saving change are single periods of unequal length.
    """
    steps = time_steps / time_steps[time_steps < 1.2 * time_steps.min()].mean()
    is_regular = time_steps.min() >= 20 and np.abs(steps - steps.round()).max() < 0.25
    return steps.round() if is_regular else time_steps


def _compute_log_abs_tanh(x: float) -> float:
    """Return log |tanh `x`|, at full precision also where |tanh `x`| is nearly 1."""
    if abs(x) > 1:
        return -2 * math.atanh(math.exp(-2 * abs(x)))
    return math.log(math.tanh(abs(x))) if x else -math.inf


def _compute_signed_atanh_of_power(phi: float, power: float) -> float:
    """Return atanh(|`phi`|^`power`), with the sign of `phi`."""
    if phi == 0:
        return 0.0
    return math.copysign(_compute_log_abs_tanh(power * math.log(abs(phi)) / 2) / 2, phi)


class SpatialTerm(CovarianceTerm):
    """The covariance sd²·exp(−distance / range). The working shape is the scaled log range."""

    effect_names, names = ("intercept",), ("sd_spatial", "range")
    upper_bounds, shape_starts = np.array([MAX_SD, 10.0]), (0.0, -1.5, 1.5)
    shape_boundary_message = "the range is estimated at 0: the sites are independent"

    def __init__(self, label: str, coordinates: Array) -> None:
        sites, self.codes = np.unique(coordinates, axis=0, return_inverse=True)
        if not 3 <= len(sites) <= MAX_SITE_COUNT:
            raise InputError(f"{label} has {len(sites):,} sites; it needs 3 to {MAX_SITE_COUNT:,}")
        self.label, self.z = label, np.ones((len(coordinates), 1))
        self.levels = [", ".join(f"{value:.12g}" for value in site) for site in sites]
        self.dependent_level_pairs = np.array(
            [np.arange(1, len(sites)), np.zeros(len(sites) - 1, dtype=int)]
        )
        distances = np.linalg.norm(sites[:, None] - sites, axis=2)
        nearest = np.median(np.partition(distances, 1, axis=1)[:, 1])
        self._distance_scale = math.sqrt(nearest * np.median(distances))
        self._sites = sites
        self._scaled_distances = distances / self._distance_scale
        self._precision_root_cache: tuple[float, Any] = math.nan, None

    def _get_shape_bound(self, shape: float) -> float:
        return -self.upper_bounds[1]

    def predict_mean_and_variance_fraction(
        self, theta: Array, effects: Array, sites: Array
    ) -> Array:
        """Return the kriging mean and variance fraction at `sites`, with shape (2, sites)."""
        root, length_scale = (
            self.build_precision_root(theta),
            self._distance_scale * math.exp(theta[1]),
        )
        moments, whitened = np.empty((2, len(sites))), root @ effects
        for start in range(0, len(sites), MAX_SITE_COUNT):
            chunk = slice(start, start + MAX_SITE_COUNT)
            weights = (
                np.exp(-np.linalg.norm(sites[chunk, None] - self._sites, axis=2) / length_scale)
                @ root.T
            )
            moments[:, chunk] = weights @ whitened, (1 - (weights**2).sum(axis=1)).clip(0)
        return moments

    def remove_level_correlation(self, theta: Array) -> Array:
        return np.array([theta[0], self._get_shape_bound(theta[1])])

    def build_precision_root(self, theta: Array) -> Any:
        if theta[1] != self._precision_root_cache[0]:
            factor = linalg.cholesky(
                np.exp(-self._scaled_distances * math.exp(-theta[1])), lower=True
            )
            self._precision_root_cache = theta[1], linalg.lapack.dtrtri(factor, lower=True)[0]
        return self._precision_root_cache[1]

    def to_natural(self, theta: Array, response_scale: float) -> Array:
        length_scale = self._distance_scale * math.exp(theta[1]) if theta[0] else 0.0
        return np.array([response_scale * abs(theta[0]), length_scale])

    def to_working(self, values: Array, response_scale: float) -> Array:
        require_positive(values, self.names)
        return np.array([values[0] / response_scale, math.log(values[1] / self._distance_scale)])
