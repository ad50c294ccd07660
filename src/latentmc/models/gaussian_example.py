"""The Gaussian example of Douc, Cappé, Moulines and Robert (Section 3).

Pairs (Y, Z) are normal with means (θ, 0), unit variances and correlation ρ, and Z is latent. So
Z | y ~ N(ρ·(y − θ), 1 − ρ²), the MLE is the mean of y, and EM's rate is ρ².
"""

import math
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from latentmc.models.base import Cumulants, ExactDraws, ExponentialFamily
from latentmc.models.capabilities import NormalScoreProblem
from latentmc.models.one_column import UnivariateModel
from latentmc.numerics import Array, compute_normal_nodes_and_weights
from latentmc.settings.options import FiniteFloat, PositiveFloat


class GaussianExampleModel(UnivariateModel):
    """Normal pairs (Y, Z) with means (θ, 0), unit variances and correlation ρ. Z is latent."""

    rho: Annotated[FiniteFloat, Field(gt=-1, lt=1)]
    radius: PositiveFloat = 100.0  # the compact set of Theorem 1(a) is the mean of y ± radius

    @property
    def names(self) -> tuple[str, ...]:
        return ("theta",)

    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> Array:
        return truth[0] + rng.standard_normal(n)

    def given(self, data: Array) -> GaussianExampleProblem:
        return GaussianExampleProblem(data, self.rho, self.radius)

    def build_population_problem_and_weights(
        self, truth: Array, rng: np.random.Generator
    ) -> tuple[GaussianExampleProblem, Array]:
        nodes, weights = compute_normal_nodes_and_weights(
            8
        )  # every integrand is a low-degree polynomial
        return self.given(truth[0] + nodes), weights

    def compute_monte_carlo_variance(self, n: float, offset: float) -> float:
        """Return Γ = V / D² from equations 6 and 7, for φ = MLE + `offset`."""
        missing_information = n * self.rho**2 / (1 - self.rho**2)
        exponent = missing_information * offset**2
        with np.errstate(over="ignore"):
            return float(missing_information * (1 + exponent) * np.exp(exponent) / n**2)


class GaussianExampleProblem(ExponentialFamily, ExactDraws, NormalScoreProblem):
    """The working parameter is θ − ȳ. A block's statistics are Σ(y − ȳ − ρz) and its size."""

    names = ("theta",)

    def __init__(self, y: Array, rho: float, radius: float) -> None:
        self.sample_mean = float(y.mean())
        self.y = y - self.sample_mean
        self.rho = rho
        self.residual_variance = 1 - rho**2
        self.complete_information = len(y) / self.residual_variance
        self.blocks = len(y)
        self.lower, self.upper = np.array([-radius]), np.array([radius])

    def natural(self, theta: Array) -> Array:
        return theta + self.sample_mean

    def working(self, values: Array) -> Array:
        return values - self.sample_mean

    def natural_jacobian(self, theta: Array) -> Array:
        return np.ones((1, 1))

    def start(self) -> Array:
        return np.zeros(1)

    def eta(self, theta: Array) -> Array:
        return np.array([theta[0], -0.5 * theta[0] ** 2]) / self.residual_variance

    def eta_jacobian(self, theta: Array) -> Array:
        return np.array([[1.0], [-theta[0]]]) / self.residual_variance

    def eta_hessian(self, theta: Array, statistics: Array) -> Array:
        return np.array([[-statistics[1] / self.residual_variance]])

    def complete_mle(self, statistics: Array) -> Array:
        return statistics[:1] / statistics[1]

    def posterior_draw(self, statistics: Array, rng: np.random.Generator) -> Array:
        return rng.normal(self.complete_mle(statistics), self.complete_information**-0.5)

    def _compute_block_mean_variance_and_size(self, slope: float) -> tuple[Array, float, float]:
        """Return the block means and variance of T₁ at η₁ = `slope`, and the block size."""
        size = len(self.y) / self.blocks
        variance = size * self.rho**2 * self.residual_variance
        totals = self.y if self.blocks > 1 else np.zeros(1)
        return self.residual_variance * totals + slope * variance, variance, size

    def cumulants(self, eta: Array, covariance: bool = True) -> Cumulants:
        mean, variance, size = self._compute_block_mean_variance_and_size(eta[0])
        squares = (self.y**2).reshape(self.blocks, -1).sum(axis=1)
        at_zero = -0.5 * (squares + size * math.log(2 * math.pi))
        return Cumulants(
            at_zero + eta[0] * (mean - 0.5 * eta[0] * variance) + eta[1] * size,
            np.array([mean, 0 * mean + size]).T,
            np.array([[[variance, 0.0], [0.0, 0.0]]]).repeat(self.blocks, axis=0),
        )

    @property
    def coordinates(self) -> Array:
        return np.zeros(self.blocks, dtype=int)

    @property
    def stored_values_per_draw(self) -> int:
        return 2 * self.blocks

    def draw(self, theta: Array, uniforms: Array) -> Array:
        mean, variance, size = self._compute_block_mean_variance_and_size(
            theta[0] / self.residual_variance
        )
        latent = np.empty((self.blocks, 2, uniforms.shape[1]))
        latent[:, 0] = mean[:, None] + math.sqrt(variance) * ndtri(uniforms)
        latent[:, 1] = size
        return latent

    def compute_score_mean_and_sd(self, phi: float) -> tuple[float, float]:
        return -len(self.y) * phi, abs(self.rho) * math.sqrt(self.complete_information)
