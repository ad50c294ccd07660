"""Emission distributions, whose log density is η·features(y) plus a term free of θ.

Parameters, η and statistics all have one column for each state. The first feature is 1, and the
first row of parameters is the state's location. `sums` are the features summed in each state.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
from scipy.special import gammaln

from latentmc.numerics import Array
from latentmc.settings.errors import InputError

PSEUDO_COUNT = 1e-10  # keeps an empty state's estimates finite
# A probability or rate is treated as 0 if it is below the threshold, and also gives fewer than the
# minimum number of expected events in the whole data set.
ZERO_THRESHOLD = 1e-5
MIN_EXPECTED_EVENT_COUNT = 0.1


def compute_zero_probability_threshold(n: int) -> float:
    """Return the smallest probability or rate that `n` observations distinguish from 0."""
    return min(ZERO_THRESHOLD, MIN_EXPECTED_EVENT_COUNT / n)


def compute_log_probability_lower_bound(default: float, n: int) -> float:
    """Return the lower bound of a log probability or log rate, well below the zero threshold."""
    return min(default, math.log(compute_zero_probability_threshold(n) / 10))


class Emission(ABC):
    features: Array  # (observations, features)
    log_base_measure: Array
    locations: Array  # each observation on the scale of the location parameter
    lower: Array
    upper: Array

    @abstractmethod
    def to_natural(self, theta: Array) -> Array: ...

    @abstractmethod
    def to_working(self, values: Array) -> Array: ...

    @abstractmethod
    def eta(self, theta: Array) -> Array: ...

    @abstractmethod
    def eta_jacobian(self, theta: Array) -> Array:
        """Return dη/d`theta`, as (features, parameters, states)."""

    @abstractmethod
    def eta_hessian(self, theta: Array, sums: Array) -> Array:
        """Return the Hessian of η·`sums` in `theta`, as (parameters, parameters, states)."""

    @abstractmethod
    def compute_complete_data_mle(self, sums: Array) -> Array: ...

    @abstractmethod
    def draw_posterior_parameters(self, sums: Array, rng: np.random.Generator) -> Array: ...

    def compute_min_to_max_sd_ratio(self, theta: Array) -> float:
        """Return min sd / max sd. The likelihood is unbounded as this ratio tends to 0."""
        return 1.0

    def find_zero_parameter_mask(self, values: Array) -> Array:
        """Return a mask of the natural `values` that are at 0, if 0 is a boundary of the model."""
        return np.zeros(values.shape, dtype=bool)


class KnownSdNormalEmission(Emission):
    """Normal with a known standard deviation, which is also the working unit."""

    def __init__(self, y: Array, sd: float) -> None:
        self.centre, self.scale = float(y.mean()), sd
        self.locations = x = (y - self.centre) / sd
        self.features = np.column_stack([np.ones(len(x)), x])
        self.log_base_measure = -0.5 * (x**2 + math.log(2 * math.pi * sd**2))
        self.lower, self.upper = np.array([x.min() - 10]), np.array([x.max() + 10])

    def to_natural(self, theta: Array) -> Array:
        return self.centre + self.scale * theta

    def to_working(self, values: Array) -> Array:
        return (values - self.centre) / self.scale

    def eta(self, theta: Array) -> Array:
        return np.concatenate([-0.5 * theta**2, theta])

    def eta_jacobian(self, theta: Array) -> Array:
        return np.array([-theta, np.ones_like(theta)])

    def eta_hessian(self, theta: Array, sums: Array) -> Array:
        return -sums[None, :1]

    def compute_complete_data_mle(self, sums: Array) -> Array:
        return sums[1:] / (sums[0] + PSEUDO_COUNT)

    def draw_posterior_parameters(self, sums: Array, rng: np.random.Generator) -> Array:
        precision = sums[:1] + (self.upper - self.lower) ** -2
        return rng.normal(sums[1:] / precision, precision**-0.5)


class NormalEmission(Emission):
    """Normal with a mean and a log standard deviation, on standardised data."""

    def __init__(self, y: Array) -> None:
        self.centre, self.scale = float(y.mean()), float(y.std())
        if not self.scale > 0:
            raise InputError("the response is constant")
        self.locations = x = (y - self.centre) / self.scale
        self.features = np.column_stack([np.ones(len(x)), x, x**2])
        self.log_base_measure = np.full(len(x), -0.5 * math.log(2 * math.pi * self.scale**2))
        self.lower, self.upper = np.array([x.min() - 10, -12]), np.array([x.max() + 10, 5])

    def to_natural(self, theta: Array) -> Array:
        return np.array([self.centre + self.scale * theta[0], self.scale * np.exp(theta[1])])

    def to_working(self, values: Array) -> Array:
        return np.array(
            [
                (values[0] - self.centre) / self.scale,
                _compute_log_or_raise(values[1] / self.scale, "sd"),
            ]
        )

    def eta(self, theta: Array) -> Array:
        mean, precision = theta[0], np.exp(-2 * theta[1])
        return np.array([-0.5 * mean**2 * precision - theta[1], mean * precision, -0.5 * precision])

    def eta_jacobian(self, theta: Array) -> Array:
        mean, precision = theta[0], np.exp(-2 * theta[1])
        slope = mean * precision
        return np.array(
            [[-slope, mean * slope - 1], [precision, -2 * slope], [0 * mean, precision]]
        )

    def eta_hessian(self, theta: Array, sums: Array) -> Array:
        mean, precision = theta[0], np.exp(-2 * theta[1])
        residual = sums[1] - sums[0] * mean
        squares = sums[2] - 2 * mean * sums[1] + sums[0] * mean**2
        return -precision * np.array([[sums[0], 2 * residual], [2 * residual, 2 * squares]])

    def compute_complete_data_mle(self, sums: Array) -> Array:
        mean, square = sums[1:] / (sums[0] + PSEUDO_COUNT)
        return np.array([mean, 0.5 * np.log(np.maximum(square - mean**2, PSEUDO_COUNT**2))])

    def draw_posterior_parameters(self, sums: Array, rng: np.random.Generator) -> Array:
        # A weak normal-inverse-gamma prior, since a flat prior is improper for an empty state.
        count = sums[0] + 0.01
        mean = sums[1] / count
        variance = (sums[2] - count * mean**2 + 0.01) / rng.chisquare(sums[0] + 1)
        return np.array([rng.normal(mean, np.sqrt(variance / count)), 0.5 * np.log(variance)])

    def compute_min_to_max_sd_ratio(self, theta: Array) -> float:
        return math.exp(theta[1].min() - theta[1].max())


class PoissonEmission(Emission):
    """Poisson with a log rate."""

    def __init__(self, y: Array) -> None:
        self.locations = np.log(y + 0.5)
        self.features = np.column_stack([np.ones(len(y)), y])
        self.log_base_measure = -gammaln(y + 1)
        self.lower = np.array([compute_log_probability_lower_bound(-15.0, len(y))])
        self.upper = np.array([self.locations.max() + 5])

    def to_natural(self, theta: Array) -> Array:
        return np.exp(theta)

    def to_working(self, values: Array) -> Array:
        return _compute_log_or_raise(values, "lambda")

    def eta(self, theta: Array) -> Array:
        return np.concatenate([-np.exp(theta), theta])

    def eta_jacobian(self, theta: Array) -> Array:
        return np.array([-np.exp(theta), np.ones_like(theta)])

    def eta_hessian(self, theta: Array, sums: Array) -> Array:
        return -(sums[0] * np.exp(theta))[None]

    def compute_complete_data_mle(self, sums: Array) -> Array:
        return np.log((sums[1:] + PSEUDO_COUNT) / (sums[0] + PSEUDO_COUNT))

    def draw_posterior_parameters(self, sums: Array, rng: np.random.Generator) -> Array:
        return np.log(rng.gamma(sums[1:] + 0.5) / (sums[0] + 0.01))

    def find_zero_parameter_mask(self, values: Array) -> Array:
        return values < compute_zero_probability_threshold(len(self.features))


def _compute_log_or_raise(values: Array, name: str) -> Array:
    if not (values > 0).all():
        raise InputError(f"each {name} must be positive")
    return np.log(values)
