"""A latent Gaussian model's complete-data log density on a sample, with its derivatives.

    log f(y, u; θ) = Σᵢ log p(yᵢ | offsetᵢ + xᵢ·β + zᵢ·u) + log N(u; 0, Λ Q⁻¹ Λᵀ)

One pass over the rows and draws gives the sum, its score in β and, if the weights are known or β
has few entries, its Hessian. The covariance parameters enter only the normal density.

That density is differentiated by finite differences. Scalar grouped terms and a single AR(1) term
have specialised forms that need far fewer passes over u.
"""

import numpy as np

from latentmc.models.base import CompleteDataEvaluation
from latentmc.models.mixed.regression import LatentGaussianBase
from latentmc.models.mixed.row_kernels import (
    add_row_terms_and_average_derivatives,
    specialise_for_family,
)
from latentmc.models.mixed.structured import AR1Term
from latentmc.numerics import Array
from latentmc.numerics.differences import (
    compute_numerical_hessian_of_sum,
    differentiate_by_central_differences,
)
from latentmc.numerics.elementary import LOG_SQRT_2PI

NO_WEIGHTS = np.empty((0, 0))
MAX_PER_DRAW_HESSIAN_DIMENSION = 2  # up to this, per-draw Hessians cost less than a second pass


def compute_block_sums_and_row_derivatives(
    problem: LatentGaussianBase,
    theta: Array,
    latent: Array,
    derivative_count: int,
    weights: Array = NO_WEIGHTS,
) -> tuple[Array, Array]:
    """Return the block sums and the row means of the row kernel, for the draws `latent`.

    The sums have shape (blocks, 1 + `derivative_count`, draws): the rows' log density, then its
    derivatives in β. The means, of shape (2, rows), are 0 unless `weights` are given.
    """
    response, structure = problem.get_response_at(theta), problem.block_structure
    sums = np.zeros((problem.scalars.count, 1 + derivative_count, latent.shape[1]))
    sums[:, 0] = structure.row_blocks.sum_by_group(response.constant)[:, None]
    fixed_eta = response.offset + problem.x.dot(theta[: problem.analytic_score_count])
    return sums, specialise_for_family(add_row_terms_and_average_derivatives, problem.family)(
        response.y, response.size, structure.row_blocks.group_indices, fixed_eta,
        structure.row_effect_indices, structure.stacked_z, np.ascontiguousarray(latent), problem.x,
        weights, sums,
    )  # fmt: skip


class MixedCompleteDataEvaluation(CompleteDataEvaluation):
    """Derivatives that are analytic in β, and finite differences in the family parameters."""

    problem: LatentGaussianBase

    def __init__(
        self, problem: LatentGaussianBase, theta: Array, latent: Array, weights: Array | None
    ) -> None:
        self.problem, self.theta, self.latent, self._weights = problem, theta, latent, weights
        block_weights = (
            NO_WEIGHTS if weights is None else self._broadcast_weights_to_blocks(weights)
        )
        beta_count = problem.analytic_score_count
        self._has_per_draw_hessians = (
            weights is None and beta_count <= MAX_PER_DRAW_HESSIAN_DIMENSION
        )
        derivative_count = beta_count + beta_count**2 if self._has_per_draw_hessians else beta_count
        self._block_sums, self._mean_row_derivatives = compute_block_sums_and_row_derivatives(
            problem, theta, latent, derivative_count, block_weights
        )
        self._effects_density = build_effects_density(problem, theta, latent)
        log_prior = self._effects_density.log_density(theta[problem.covariance_slice])
        self.log_density = problem.sum_blocks_if_joint(self._block_sums[:, 0] + log_prior)

    def _broadcast_weights_to_blocks(self, weights: Array) -> Array:
        return weights.repeat(self.problem.scalars.count // len(weights), axis=0)

    def _compute_logliks_and_row_derivatives(
        self, family_logs: Array, weights: Array = NO_WEIGHTS
    ) -> tuple[Array, Array]:
        """Return the rows' log density by block and their mean derivatives, at `family_logs`."""
        theta = np.append(self.theta[: self.problem.covariance_slice.stop], family_logs)
        sums, means = compute_block_sums_and_row_derivatives(
            self.problem, theta, self.latent, 0, weights
        )
        return sums[:, 0], means

    def score(self) -> Array:
        parts = [
            self._block_sums[:, 1 : 1 + self.problem.analytic_score_count],
            self._effects_density.score(),
        ]
        if len(family_logs := self.theta[self.problem.regression.family_slice]):
            steps = np.full(len(family_logs), 1e-5)
            differences = differentiate_by_central_differences(
                lambda logs: self._compute_logliks_and_row_derivatives(logs)[0], family_logs, steps
            )
            parts.append(differences.swapaxes(0, 1))
        return self.problem.sum_blocks_if_joint(np.concatenate(parts, axis=1))

    def hessian(self, weights: Array) -> Array:
        """Return the weighted Hessian, in which the covariance parameters have no cross terms."""
        problem, family = self.problem, self.problem.regression.family_slice
        family_logs = self.theta[family]
        beta, covariance, x = (
            slice(problem.analytic_score_count),
            problem.covariance_slice,
            problem.x,
        )
        is_cached, weights = weights is self._weights, self._broadcast_weights_to_blocks(weights)
        hessian = np.zeros((len(self.theta), len(self.theta)))
        if self._has_per_draw_hessians:
            total = np.vecdot(self._block_sums[:, 1 + beta.stop :], weights[:, None]).sum(axis=0)
            hessian[beta, beta] = -total.reshape(beta.stop, beta.stop)
        else:
            _, curvature = (
                self._mean_row_derivatives
                if is_cached
                else self._compute_logliks_and_row_derivatives(family_logs, weights)[1]
            )
            hessian[beta, beta] = -(x.T * curvature) @ x
        hessian[covariance, covariance] = self._effects_density.hessian(weights)
        if len(family_logs):
            steps = np.full(len(family_logs), 1e-3)
            hessian[family, beta] = differentiate_by_central_differences(
                lambda logs: self._compute_logliks_and_row_derivatives(logs, weights)[1][0] @ x,
                family_logs,
                steps,
            )
            hessian[beta, family] = hessian[family, beta].T
            hessian[family, family] = compute_numerical_hessian_of_sum(
                lambda logs: weights * self._compute_logliks_and_row_derivatives(logs)[0],
                family_logs,
                steps,
            )
        return hessian


class EffectsDensity:
    """The log density of `latent` in each block, as a function of the covariance parameters."""

    def __init__(self, problem: LatentGaussianBase, parameters: Array, latent: Array) -> None:
        self.problem, self.parameters, self.latent = problem, parameters, latent

    def log_density(self, parameters: Array) -> Array:
        """Return the log density at `parameters`, with shape (blocks, draws)."""
        prior, blocks = self.problem.build_effects_prior(parameters), self.problem.scalars
        constant = prior.block_log_normalising_constants - prior.block_log_scale_determinants
        if not np.isfinite(constant).all():
            return np.full((blocks.count, self.latent.shape[1]), -np.inf)
        squares = prior.apply_precision_or_root(prior.inverse_scale.multiply(self.latent)) ** 2
        return constant[:, None] - 0.5 * blocks.sum_by_group(squares)

    def _compute_difference_steps(self, relative_step: float) -> Array:
        return relative_step * np.maximum(np.abs(self.parameters), 0.01)

    def score(self) -> Array:
        """Return the gradient at `self.parameters`, with shape (blocks, parameters, draws)."""
        return differentiate_by_central_differences(
            self.log_density, self.parameters, self._compute_difference_steps(1e-5)
        ).swapaxes(0, 1)

    def hessian(self, weights: Array) -> Array:
        """Return the Hessian at `self.parameters`, summed with `weights` over blocks and draws."""
        return compute_numerical_hessian_of_sum(
            lambda parameters: weights * self.log_density(parameters),
            self.parameters,
            self._compute_difference_steps(1e-3),
        )


class ScalarEffectsDensity(EffectsDensity):
    """Scalar terms, each with m independent effects in a block: −m·log(|λ|·√(2π)) − Σu² / (2λ²)."""

    def __init__(self, problem: LatentGaussianBase, parameters: Array, latent: Array) -> None:
        super().__init__(problem, parameters, latent)
        grouping = problem.block_structure.block_term_grouping
        shape = problem.scalars.count, len(parameters), -1
        self.effect_counts = grouping.sizes.reshape(shape)
        self.sums_of_squares = grouping.sum_by_group(latent**2).reshape(shape)

    def log_density(self, parameters: Array) -> Array:
        if not parameters.all():
            return np.full(self.sums_of_squares[:, 0].shape, -np.inf)
        log_normalisers = np.log(np.abs(parameters)) + LOG_SQRT_2PI
        return (
            -(log_normalisers @ self.effect_counts) - (0.5 / parameters**2) @ self.sums_of_squares
        )

    def score(self) -> Array:
        sd = self.parameters[:, None]
        return self.sums_of_squares / sd**3 - self.effect_counts / sd

    def hessian(self, weights: Array) -> Array:
        counts = weights.sum(axis=1) @ self.effect_counts[..., 0]
        squares = (self.sums_of_squares @ weights[:, :, None]).sum(axis=0)[:, 0]
        return np.diag(counts / self.parameters**2 - 3 * squares / self.parameters**4)


class AR1EffectsDensity(EffectsDensity):
    """A single AR(1): Σₜ (aₜ + bₜ·uₜ² + cₜ·uₜ·uₜ₋₁). Only a, b and c need finite differences."""

    def __init__(self, problem: LatentGaussianBase, parameters: Array, latent: Array) -> None:
        super().__init__(problem, parameters, latent)
        self.squares, self.lag_products = latent**2, np.zeros(latent.shape)
        np.multiply(latent[1:], latent[:-1], out=self.lag_products[1:])

    def _compute_constant_square_lag_coefficients(self, parameters: Array) -> Array:
        term = self.problem.terms[0]
        assert isinstance(term, AR1Term)
        rho, q = term.compute_rhos_and_innovation_variances(parameters[1])
        precision = 1 / (q * parameters[0] ** 2)
        diagonal = precision + np.append(rho[1:] ** 2 * precision[1:], 0)
        return np.array([np.log(precision) / 2 - LOG_SQRT_2PI, -diagonal / 2, rho * precision])

    def _sum_quadratic_by_block(self, coefficients: Array) -> Array:
        blocks, (a, b, c) = self.problem.scalars, coefficients
        return (
            blocks.sum_by_group(a)[:, None]
            + blocks.sum_by_group(self.squares, b)
            + blocks.sum_by_group(self.lag_products, c)
        )

    def log_density(self, parameters: Array) -> Array:
        if not parameters[0]:
            return np.full((self.problem.scalars.count, self.latent.shape[1]), -np.inf)
        return self._sum_quadratic_by_block(
            self._compute_constant_square_lag_coefficients(parameters)
        )

    def score(self) -> Array:
        slopes = differentiate_by_central_differences(
            self._compute_constant_square_lag_coefficients,
            self.parameters,
            self._compute_difference_steps(1e-5),
        )
        return np.stack([self._sum_quadratic_by_block(slope) for slope in slopes], axis=1)

    def hessian(self, weights: Array) -> Array:
        effect_weights = (
            weights[self.problem.scalars.group_indices] if len(weights) > 1 else weights
        )
        totals = weights.sum(axis=1)[self.problem.scalars.group_indices]
        means = np.array(
            [
                totals,
                np.vecdot(effect_weights, self.squares),
                np.vecdot(effect_weights, self.lag_products),
            ]
        )
        return compute_numerical_hessian_of_sum(
            lambda parameters: means * self._compute_constant_square_lag_coefficients(parameters),
            self.parameters,
            self._compute_difference_steps(1e-3),
        )


def build_effects_density(
    problem: LatentGaussianBase, theta: Array, latent: Array
) -> EffectsDensity:
    """Return the most specialised `EffectsDensity` that applies to the terms of `problem`."""
    parameters = theta[problem.covariance_slice]
    if problem.block_structure.has_only_scalar_terms:
        return ScalarEffectsDensity(problem, parameters, latent)
    if len(problem.terms) == 1 and isinstance(problem.terms[0], AR1Term):
        return AR1EffectsDensity(problem, parameters, latent)
    return EffectsDensity(problem, parameters, latent)
