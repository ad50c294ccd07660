"""The terms of Theorems 3 and 6, for a vector θ on the natural scale.

In an exponential family p(θ)²/p(φ) is the conditional density at 2η(θ) − η(φ), so every term of
equation 13 comes from the cumulants there. For a hidden Markov model that is a forward recursion.

With continuous latent values, they come from differences of

    M(θ₁, θ₂) = log ∫ p(z | y; θ₁)·p(z | y; θ₂) / p(z | y; φ) dz

At θ₁ = θ₂ = θ, log t = M, b = ∂M/∂θ₁ and C = ∂²M/∂θ₁∂θ₂. With φ = θ too, C is I_p.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from latentmc.models.base import ExponentialFamily, Model, Problem
from latentmc.numerics import Array
from latentmc.settings.errors import InputError
from latentmc.theory.products import DensityProduct, compute_log_integrals_of_products

# On the working scale. The second differences are one-sided, so their error is of this order.
DIFFERENCE_STEP = 1e-3


class LogScaledMatrix(NamedTuple):
    """exp(`log_scale`)·`matrix`, stored as two factors because the product overflows."""

    log_scale: float
    matrix: Array

    def compute_log_absolute_diagonal(self) -> Array:
        with np.errstate(divide="ignore"):
            return self.log_scale + np.log(np.abs(self.matrix.diagonal()))


@dataclass(frozen=True)
class WeightMoments:
    """Sums over a data set, or expectations per observation."""

    log_t: float  # for one observation, δ(φ, θ*) of equation 15
    kl_divergence: float  # K_p, the lower bound of log t
    b: Array
    C: Array  # A − b·bᵀ, the covariance of the conditional score under the squared weights
    observed_information: Array  # I_g, or D_n
    missing_information: Array  # I_p

    @property
    def A(self) -> Array:
        """The second moment of the conditional score under the squared weights."""
        return self.C + self.B

    @property
    def B(self) -> Array:
        """b·bᵀ, where b is the mean of the conditional score under the squared weights."""
        return np.outer(self.b, self.b)

    @property
    def mle_covariance(self) -> Array:
        """The covariance of the MLE."""
        return np.linalg.inv(self.observed_information)

    def scale_by_sample_size(self, n: float) -> WeightMoments:
        """Return the sums over `n` typical observations."""
        return replace(self, **{key: n * value for key, value in vars(self).items()})

    def compute_exact_gamma(self) -> LogScaledMatrix:
        """Return Theorem 2's Γ exactly, by equation 20."""
        return LogScaledMatrix(self.log_t, self.mle_covariance @ self.A @ self.mle_covariance)

    def compute_theorem3_gamma(self, n: float) -> LogScaledMatrix:
        """Return equation 14 for `n` observations, from the moments of one observation."""
        return LogScaledMatrix(n * self.log_t, self.mle_covariance @ self.B @ self.mle_covariance)

    def compute_theorem3_gamma_lower_bound(self, n: float) -> LogScaledMatrix:
        """Return the lower bound that replaces equation 14 if E b = 0."""
        return LogScaledMatrix(
            n * self.log_t, self.mle_covariance @ self.C @ self.mle_covariance / n
        )

    def compute_theorem6_gamma(self, n: float, xi: Array) -> LogScaledMatrix:
        """Return Theorem 6's Γ for `xi` = √n(MLE − φ), from the moments of one observation."""
        shift = self.missing_information @ xi
        score_moment = self.missing_information + np.outer(shift, shift)
        return LogScaledMatrix(
            float(xi @ shift), self.mle_covariance @ score_moment @ self.mle_covariance / n
        )


def compute_weight_moments(
    problem: Problem, phi: Array, theta: Array, block_weights: Array | None = None
) -> WeightMoments:
    """Return the natural-scale moments of `problem` for the working parameters `phi` and `theta`.

    Raise `FloatingPointError` if the importance weights have an
    infinite variance.
    """
    if isinstance(problem, ExponentialFamily):
        moments = _compute_moments_from_cumulants(problem, phi, theta, block_weights)
    else:
        moments = _compute_moments_by_differences(problem, phi, theta).scale_by_sample_size(
            1 if block_weights is None else block_weights[0]
        )
    jacobian = np.linalg.pinv(problem.natural_jacobian(theta))
    matrices = (moments.C, moments.observed_information, moments.missing_information)
    natural_matrices = (jacobian.T @ matrix @ jacobian for matrix in matrices)
    return WeightMoments(
        moments.log_t, moments.kl_divergence, moments.b @ jacobian, *natural_matrices
    )


def _compute_moments_from_cumulants(
    problem: ExponentialFamily, phi: Array, theta: Array, block_weights: Array | None
) -> WeightMoments:
    if block_weights is None:
        problem, block_weights = problem.single_block_problem, np.ones(1)

    def sum_cumulants(eta: Array) -> list[Array]:
        return [term.T.dot(block_weights).T for term in problem.cumulants(eta)]

    eta, shift = problem.eta(theta), problem.eta(theta) - problem.eta(phi)
    log_normaliser, mean, covariance = sum_cumulants(eta)
    log_tilted, tilted_mean, tilted_covariance = sum_cumulants(eta + shift)
    log_at_phi = block_weights @ problem.cumulants(eta - shift, covariance=False).log_normaliser
    jacobian = problem.eta_jacobian(theta)
    missing_information = jacobian.T @ covariance @ jacobian
    return WeightMoments(
        log_t=float(log_tilted - 2 * log_normaliser + log_at_phi),
        kl_divergence=float(shift @ mean - log_normaliser + log_at_phi),
        b=(tilted_mean - mean) @ jacobian,
        C=jacobian.T @ tilted_covariance @ jacobian,
        observed_information=-problem.eta_hessian(theta, mean) - missing_information,
        missing_information=missing_information,
    )


def _compute_moments_by_differences(problem: Problem, phi: Array, theta: Array) -> WeightMoments:
    def differentiate_pair(denominator: Array) -> tuple[float, Array, Array]:
        return _compute_log_integral_gradient_hessian(
            problem, len(theta), lambda a, b: [(theta + a, 1), (theta + b, 1), (denominator, -1)]
        )

    loglik_theta, score, hessian = _compute_log_integral_gradient_hessian(
        problem, len(theta), lambda a, b: [(theta + a + b, 1)]
    )
    loglik_phi = compute_log_integrals_of_products(problem, [[(phi, 1)]])[0]
    log_tilted, tilted_score, covariance = differentiate_pair(phi)
    # The mean of log f(θ)/f(φ) under θ is the slope of log ∫ f(θ)^(1+λ)·f(φ)^−λ at λ = 0.
    forward, backward = compute_log_integrals_of_products(
        problem, [[(theta, 1 + x), (phi, -x)] for x in (DIFFERENCE_STEP, -DIFFERENCE_STEP)]
    )
    log_t = max(float(log_tilted - 2 * loglik_theta + loglik_phi), 0.0)
    kl_divergence = float((forward - backward) / (2 * DIFFERENCE_STEP) - loglik_theta + loglik_phi)
    return WeightMoments(
        log_t=log_t if (phi != theta).any() else 0.0,
        kl_divergence=kl_divergence if (phi != theta).any() else 0,
        b=tilted_score - score,
        C=covariance,
        observed_information=-hessian,
        missing_information=differentiate_pair(theta)[2],
    )


def _compute_log_integral_gradient_hessian(
    problem: Problem,
    dimension: int,
    build_product_at_offsets: Callable[[Array, Array], DensityProduct],
) -> tuple[float, Array, Array]:
    """Return Z(a, b), ∂Z/∂a and ∂²Z/∂a∂b at a = b = 0. `build_product(a, b)` must be symmetric."""
    offsets = np.vstack([np.zeros(dimension), DIFFERENCE_STEP * np.eye(dimension)])
    rows, columns = np.triu_indices(dimension + 1)
    products = [
        build_product_at_offsets(offsets[i], offsets[j]) for i, j in zip(rows, columns, strict=True)
    ]
    values = compute_log_integrals_of_products(
        problem,
        [*products, *(build_product_at_offsets(-offset, offsets[0]) for offset in offsets[1:])],
    )
    if not np.isfinite(values).all():
        raise FloatingPointError("from this φ the weights have an infinite variance")
    z = np.empty((dimension + 1, dimension + 1))
    z[rows, columns] = z[columns, rows] = values[: len(rows)]
    mixed_differences = z[1:, 1:] - z[1:, :1] - z[:1, 1:] + z[0, 0]
    return (
        z[0, 0],
        (z[0, 1:] - values[len(rows) :]) / (2 * DIFFERENCE_STEP),
        mixed_differences / DIFFERENCE_STEP**2,
    )


def compute_expected_moments_per_observation(
    model: Model, phi: Array, truth: Array, seed: int = 0
) -> WeightMoments:
    """Return one observation's moments under θ* = `truth`, by quadrature or from a large sample."""
    problem, weights = model.build_population_problem_and_weights(
        truth, np.random.default_rng(seed)
    )
    try:
        return compute_weight_moments(
            problem, problem.working(phi), problem.working(truth), weights
        )
    except FloatingPointError as error:
        raise InputError(f"{error}, so no number of draws can be planned") from None
