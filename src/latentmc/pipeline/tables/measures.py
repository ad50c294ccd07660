"""Statistics over replicates, each with its Monte Carlo standard error."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentmc.numerics import NORMAL_95, Array


class MonteCarloEstimate(NamedTuple):
    """An estimate with its Monte Carlo standard error (MCSE)."""

    value: float
    mcse: float

    def multiply_by(self, factor: float) -> MonteCarloEstimate:
        return MonteCarloEstimate(self.value * factor, self.mcse * abs(factor))

    def __sub__(self, other: MonteCarloEstimate) -> MonteCarloEstimate:
        """Return the difference of two independent estimates."""
        return MonteCarloEstimate(self.value - other.value, math.hypot(self.mcse, other.mcse))

    def divide_by(self, other: MonteCarloEstimate) -> MonteCarloEstimate:
        """Return the ratio of two independent estimates, with its delta-method MCSE."""
        if not other.value:
            return NAN_ESTIMATE
        ratio = self.value / other.value
        return MonteCarloEstimate(
            ratio, math.hypot(self.mcse, ratio * other.mcse) / abs(other.value)
        )

    def sqrt(self) -> MonteCarloEstimate:
        root = math.sqrt(self.value)
        return MonteCarloEstimate(root, self.mcse / (2 * root) if root else self.mcse)

    def log10(self) -> MonteCarloEstimate:
        if not self.value > 0:
            return NAN_ESTIMATE
        return MonteCarloEstimate(math.log10(self.value), self.mcse / self.value / math.log(10))


NAN_ESTIMATE = MonteCarloEstimate(math.nan, math.nan)


def to_value_and_mcse_columns(**estimates: MonteCarloEstimate) -> dict[str, float]:
    """Return the columns `name` and `name`_mcse for each `name`=estimate."""
    return {
        name + suffix: number
        for name, estimate in estimates.items()
        for suffix, number in zip(("", "_mcse"), estimate, strict=True)
    }


def read_estimate(row: Any, column: str) -> MonteCarloEstimate:
    """Return the estimate in `column` and `column`_mcse of `row`."""
    return MonteCarloEstimate(float(row[column]), float(row[f"{column}_mcse"]))


def select_finite_values(values: ArrayLike) -> Array:
    values = np.asarray(values, dtype=float)
    return values[np.isfinite(values)]


def estimate_mean(values: ArrayLike) -> MonteCarloEstimate:
    """Return the mean of the finite `values`, with its MCSE."""
    values = select_finite_values(values)
    count = len(values)
    if count < 2:
        return MonteCarloEstimate(float(values[0]), math.nan) if count else NAN_ESTIMATE
    mean = float(values.sum()) / count
    deviations = values - mean
    return MonteCarloEstimate(
        mean, math.sqrt(float(deviations @ deviations) / (count * (count - 1)))
    )


def estimate_proportion(
    events: Array, method: Literal["agresti_coull", "wald"] = "agresti_coull"
) -> MonteCarloEstimate:
    """Return the mean of `events` with its binomial standard error.

    Agresti and Coull add two successes and two failures, so their error is positive at 0 and 1.
    """
    if not len(events):
        return NAN_ESTIMATE
    pseudocount = 2 if method == "agresti_coull" else 0
    trial_count = len(events) + 2 * pseudocount
    centre = (events.sum() + pseudocount) / trial_count
    return MonteCarloEstimate(float(events.mean()), math.sqrt(centre * (1 - centre) / trial_count))


def estimate_variance(values: ArrayLike) -> MonteCarloEstimate:
    """Return the variance of the finite `values`.

    Its MCSE uses the fourth moment, because estimates are often far from normal.
    """
    values = select_finite_values(values)
    if len(values) < 2:
        return NAN_ESTIMATE
    return estimate_mean((values - values.mean()) ** 2).multiply_by(len(values) / (len(values) - 1))


def estimate_quantiles(values: ArrayLike, levels: ArrayLike) -> list[MonteCarloEstimate]:
    """Return the quantiles of the finite `values` at `levels`.

    Each MCSE comes from the order statistics that bound a 95% confidence interval.
    """
    values, levels = np.sort(select_finite_values(values)), np.asarray(levels, dtype=float)
    if not len(values):
        return [NAN_ESTIMATE] * len(levels)
    half_width = NORMAL_95 * np.sqrt(levels * (1 - levels) / len(values))
    ranks = (len(values) - 1) * np.array([levels - half_width, levels, levels + half_width])
    low, centre, high = np.interp(ranks, np.arange(len(values)), values)
    errors = (high - low) / (2 * NORMAL_95) if len(values) > 1 else np.full(len(levels), math.nan)
    return list(map(MonteCarloEstimate, centre.tolist(), errors.tolist(), strict=True))


def estimate_median(values: ArrayLike) -> MonteCarloEstimate:
    return estimate_quantiles(values, [0.5])[0]


def estimate_iqr(values: ArrayLike) -> MonteCarloEstimate:
    lower, upper = estimate_quantiles(values, [0.25, 0.75])
    # Sample quartiles have correlation 1/3, whatever the distribution.
    mcse = math.sqrt(lower.mcse**2 + upper.mcse**2 - 2 / 3 * lower.mcse * upper.mcse)
    return MonteCarloEstimate(upper.value - lower.value, mcse)


def estimate_95_percent_coverage(errors: Array, standard_errors: Array) -> MonteCarloEstimate:
    """Return the proportion with |`errors`| ≤ 1.96·`standard_errors`, where both are finite."""
    is_finite = np.isfinite(errors) & np.isfinite(standard_errors)
    return estimate_mean(np.abs(errors[is_finite]) <= NORMAL_95 * standard_errors[is_finite])


class LinearFit(NamedTuple):
    intercept: MonteCarloEstimate
    slope: MonteCarloEstimate


def fit_least_squares_line(x: ArrayLike, table: Any, column: str) -> LinearFit:
    """Regress `column` of `table` on `x`, propagating the MCSEs of its independent estimates."""
    x = np.asarray(x, dtype=float)
    if len(set(x)) < 2:
        return LinearFit(NAN_ESTIMATE, NAN_ESTIMATE)
    weights = np.linalg.pinv(np.column_stack([np.ones(len(x)), x]))
    values, errors = weights @ table[column], np.sqrt(weights**2 @ table[f"{column}_mcse"] ** 2)
    return LinearFit(*map(MonteCarloEstimate, values.tolist(), errors.tolist(), strict=True))
