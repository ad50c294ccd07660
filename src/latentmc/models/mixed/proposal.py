"""Laplace's approximation in a latent Gaussian model.

With standard effects v, a block's log density is h(v) = Σᵢ log p(yᵢ | ηᵢ) − ½·vᵀQv + constant, with
η = offset + Xβ + Av. The approximation is N(v̂, H⁻¹), where v̂ maximises h and H = Q + AᵀWA is the
negative Hessian at v̂; W holds the rows' curvatures (Booth and Hobert, 1999). A row's *slope* and
*curvature* are the first and the negative second derivative of log p(yᵢ | ηᵢ) in ηᵢ.
"""

import math
from functools import cached_property

import numpy as np

from latentmc.models.continuous import BaseDraws, Proposal, WeightedBatch
from latentmc.models.mixed.integration.weights import (
    ProposalDerivatives,
    WeightEvaluator,
    WeightGradients,
)
from latentmc.models.mixed.precision import EffectsPrior, PrecisionFactorisation
from latentmc.models.mixed.regression import LatentGaussianBase
from latentmc.numerics import Array
from latentmc.numerics.elementary import LOG_SQRT_2PI
from latentmc.numerics.newton import backtrack_block_steps_in_place

MAX_NEWTON_STEPS = 300
# A step that would just reach a standard deviation of 0 tends to overshoot, so it is shortened.
ZERO_SD_DAMPING_FACTOR = 1.5
ETA_DIFFERENCE_STEP = 1e-4  # for central differences in η
PARAMETER_DIFFERENCE_STEP = 1e-6  # relative; balances a forward difference's bias and rounding


def build_laplace_proposal(
    problem: LatentGaussianBase, theta: Array, warm_start: MixedModelProposal | None
) -> MixedModelProposal:
    """Find the mode by Newton's method from `warm_start`, with step halving in each block."""
    response, prior, fixed_eta = problem.get_response_prior_and_fixed_eta(theta)
    blocks, row_blocks = problem.scalars, problem.block_structure.row_blocks

    def evaluate_log_joint(v: Array) -> tuple[Array, Array, Array]:
        value, slope, curvature = response.compute_row_terms(
            fixed_eta + prior.loading_matrix.multiply(v)
        )
        q_v = prior.apply_precision_or_root(v, full_precision=True)
        gradient = prior.loading_matrix.multiply(slope, transposed=True) - q_v
        return (
            row_blocks.sum_by_group(value) - 0.5 * blocks.sum_by_group(v * q_v),
            gradient,
            curvature,
        )

    mode = warm_start.mode if warm_start else np.zeros(len(blocks.group_indices))
    rounding_error = 1e-13 * row_blocks.sum_by_group(np.abs(response.size))
    # For a Gaussian response the precision does not depend on β, so it may be reusable.
    after_beta = slice(problem.covariance_slice.start, None)
    reusable = (
        warm_start
        if warm_start
        and response.family.is_gaussian
        and (warm_start.theta == theta)[after_beta].all()
        else None
    )
    values, gradient, curvature = evaluate_log_joint(mode)
    for _ in range(MAX_NEWTON_STEPS):
        precision = reusable.precision if reusable else PrecisionFactorisation(prior, curvature)
        step = precision.solve(gradient[:, None])[:, 0]
        newton_decrement = gradient @ step
        if response.family.is_gaussian or newton_decrement < 1e-16:
            return MixedModelProposal(problem, theta, mode + step, precision)
        if not np.isfinite(newton_decrement):
            break
        min_values = values - rounding_error - 1e-9 * (1 + np.abs(values))
        trial, _ = backtrack_block_steps_in_place(
            evaluate_log_joint, min_values, mode, step, blocks.group_indices
        )
        mode, (values, gradient, curvature) = mode + step, trial
    raise FloatingPointError("the mode of the latent values was not found")


class MixedModelProposal(Proposal):
    """The distribution N(`mode`, H⁻¹) of the standard effects, where `precision` factorises H."""

    problem: LatentGaussianBase

    def __init__(
        self,
        problem: LatentGaussianBase,
        theta: Array,
        mode: Array,
        precision: PrecisionFactorisation,
    ) -> None:
        self.problem, self.theta, self.mode, self.precision = problem, theta, mode, precision
        self.prior, self.structure = precision.prior, problem.block_structure
        self.response, _, self.fixed_predictor = problem.get_response_prior_and_fixed_eta(theta)

    @cached_property
    def log_jacobian(self) -> Array:  # type: ignore[override]
        return self.precision.log_jacobian + self.prior.block_log_scale_determinants

    def transform_base_to_standard_effects(self, base_values: Array) -> Array:
        return self.mode[:, None] + self.precision.apply_covariance_root(base_values)

    def latent(self, base_values: Array) -> Array:
        return self.prior.effect_scale_matrix.multiply(
            self.transform_base_to_standard_effects(base_values)
        )

    def _compute_row_loglik_slope_curvature(
        self, prior: EffectsPrior, v: Array
    ) -> tuple[Array, Array, Array]:
        return self.response.compute_row_terms(
            self.fixed_predictor + prior.loading_matrix.multiply(v)
        )

    @cached_property
    def _row_loglik_slope_curvature_at_mode(self) -> tuple[Array, Array, Array]:
        """Each row's log density, slope and curvature at the mode."""
        return self._compute_row_loglik_slope_curvature(self.prior, self.mode)

    def compute_laplace_block_logliks(self) -> Array:
        row_blocks, blocks = self.structure.row_blocks, self.structure.latent_blocks
        log_joint = (
            row_blocks.sum_by_group(
                self._row_loglik_slope_curvature_at_mode[0] + self.response.constant
            )
            + self.prior.block_log_normalising_constants
        )
        log_joint -= 0.5 * blocks.sum_by_group(self.prior.apply_precision_or_root(self.mode) ** 2)
        return log_joint + self.precision.log_jacobian + blocks.sizes * LOG_SQRT_2PI

    def compute_analytic_laplace_score_entries(self) -> Array:
        """Return the score of the Laplace log-likelihood in the leading parameters.

        Without outer effects, the chain rule through the mode and H gives it in β and Λ. Row i has
        the loading aᵢ = Λᵀzᵢ, the slope sᵢ and the curvature wᵢ. With C = H⁻¹ in its group,
        −½·log det H has the derivative tᵢ = −½·w′ᵢ·aᵢᵀCaᵢ in ηᵢ. Let m = C·Σᵢ tᵢ·aᵢ. Then

            ∂ℓ/∂offsetᵢ = rᵢ = sᵢ + tᵢ − wᵢ·aᵢᵀm,     ∂ℓ/∂aᵢ = rᵢ·v̂ + sᵢ·m − wᵢ·Caᵢ.
        """
        _, slope, curvature = self._row_loglik_slope_curvature_at_mode
        term, x = self.structure.inner_term, self.problem.x
        if term is None or self.precision.has_outer_effects:
            # For a Gaussian response, H does not depend on β.
            return slope @ x if self.response.family.is_gaussian else np.empty(0)
        groups = self.structure.row_groups
        loading, root = self.prior.inner_loadings, self.precision.inner_root
        c_a = np.einsum("iab,ib->ia", (root @ root.mT)[groups.group_indices], loading)
        eta = self.fixed_predictor + self.prior.loading_matrix.multiply(self.mode)
        w_above, w_below = (
            self.response.compute_row_terms(eta + h)[2]
            for h in (ETA_DIFFERENCE_STEP, -ETA_DIFFERENCE_STEP)
        )
        t = (w_below - w_above) / (4 * ETA_DIFFERENCE_STEP) * (c_a * loading).sum(axis=1)
        m = groups.sum_by_group(c_a * t[:, None])[groups.group_indices]
        r = slope + t - curvature * (loading * m).sum(axis=1)
        mode = self.mode.reshape(-1, term.dimension)[groups.group_indices]
        loading_gradient = r[:, None] * mode + slope[:, None] * m - curvature[:, None] * c_a
        scale_gradient = self.structure.inner_z.T @ loading_gradient
        scale_score = [
            (scale_gradient * term.build_scale_matrix(basis_vector)).sum()
            for basis_vector in np.eye(term.scale_entry_count)
        ]
        return np.append(r @ x, scale_score)

    @cached_property
    def _weight_evaluator(self) -> WeightEvaluator:
        return WeightEvaluator(self.response, self.fixed_predictor, self.mode, self.precision)

    @cached_property
    def _steps_and_perturbed_priors(self) -> tuple[Array, list[EffectsPrior]]:
        """A forward-difference step in each covariance parameter, and the prior after each step."""
        parameters = self.theta[self.problem.covariance_slice]
        steps = PARAMETER_DIFFERENCE_STEP * np.maximum(np.abs(parameters), 0.05)
        return steps, [
            self.problem.build_effects_prior(parameters + step) for step in np.diag(steps)
        ]

    def compute_average_information(self, gradient: Array) -> Array | None:
        """Return the average information of Gilmour, Thompson and Cullis (1995), if it applies.

        The linear model that matches the mode has the covariance V = AQ⁻¹Aᵀ + W⁻¹, and the rows'
        slopes s are V⁻¹ times its residuals. With aⱼ = (∂V/∂θⱼ)·s, the information is XᵀV⁻¹X in β
        and ½·aᵀV⁻¹a in the other parameters. It needs one solve, and no new factorisation of H.
        That is the curvature in a variance; in a standard deviation λ that is decreasing towards 0,
        the chain rule adds −`gradient` / λ. Return None for a non-Gaussian family with parameters.
        """
        family, prior = self.response.family, self.prior
        w = self.precision.row_curvatures[:, None]
        if family.parameters and not family.is_gaussian:
            return None
        slopes = self._row_loglik_slope_curvature_at_mode[1]
        steps, priors = self._steps_and_perturbed_priors
        changes = np.array(
            [p.compute_log_joint_gradient_wrt_v(slopes, self.mode) for p in [prior, *priors]]
        ).T
        changes = changes[:, 1:] - changes[:, :1]
        if prior.precision_roots:
            changes = PrecisionFactorisation(prior, 0 * slopes).solve(changes)
        etas = np.array([p.loading_matrix.multiply(self.mode) for p in [prior, *priors]]).T
        variates = [(etas[:, 1:] - etas[:, :1] + prior.loading_matrix.multiply(changes)) / steps]
        variates += [2 * slopes[:, None] / w] if family.is_gaussian else []
        columns = np.hstack([self.problem.x, np.hstack(variates) / math.sqrt(2)])
        projected = prior.loading_matrix.multiply(w * columns, transposed=True)
        information = columns.T @ (w * columns) - projected.T @ self.precision.solve(projected)
        beta_count = self.problem.x.shape[1]
        information[:beta_count, beta_count:] = information[beta_count:, :beta_count] = 0
        indices = np.arange(len(gradient))[self.problem.covariance_slice]
        effects, theta = self.problem.parameter_effect_indices, self.theta[indices]
        shrinkage, squares = -gradient[indices] * theta, theta**2 + 1e-12
        pooled = np.bincount(effects, shrinkage) / np.bincount(effects, squares)
        information[indices, indices] += ZERO_SD_DAMPING_FACTOR * np.maximum(
            shrinkage / squares, pooled[effects]
        ).clip(0)
        return information

    @cached_property
    def _derivatives_wrt_theta(self) -> ProposalDerivatives:
        """The proposal's derivatives in θ.

        The perturbations are so small that one Newton step with the current H finds each mode.
        """
        steps, priors = self._steps_and_perturbed_priors
        gradients = [
            p.compute_log_joint_gradient_wrt_v(
                self._compute_row_loglik_slope_curvature(p, self.mode)[1], self.mode
            )
            for p in priors
        ]
        modes = self.mode + self.precision.solve(np.array(gradients).T).T
        # The precision was factorised before the last Newton step; apply the same lag to each.
        lag = self.precision.row_curvatures - self._row_loglik_slope_curvature_at_mode[2]
        perturbed = [
            WeightEvaluator(
                self.response,
                self.fixed_predictor,
                mode,
                PrecisionFactorisation(
                    prior, self._compute_row_loglik_slope_curvature(prior, mode)[2] + lag
                ),
            )
            for prior, mode in zip(priors, modes, strict=True)
        ]
        x = self.problem.x
        mode_slopes = np.empty((0, x.shape[1]))
        if self.precision.has_outer_effects and x.size:
            cross_precision = self.prior.loading_matrix.multiply(
                self.precision.row_curvatures[:, None] * x, transposed=True
            )
            mode_slopes = -self.precision.solve(cross_precision)
        return ProposalDerivatives(self._weight_evaluator, x, mode_slopes, perturbed, steps)

    def build_proposal_for_weight_difference(self, theta: Array) -> Proposal:
        """Return the proposal at `theta`; reuse the nodes if only family parameters have changed.

        With no outer effects, the lattice rule is so accurate that its nodes need not be moved.
        """
        before_family = slice(self.problem.covariance_slice.stop)
        if (
            self.precision.has_outer_effects
            or (theta[before_family] != self.theta[before_family]).any()
        ):
            return self.build_perturbed_proposal(theta)
        perturbed = MixedModelProposal(self.problem, theta, self.mode, self.precision)
        perturbed._weight_evaluator = self._weight_evaluator.with_response(
            perturbed.response, perturbed.fixed_predictor
        )
        return perturbed

    def compute_log_weights_scores_and_ess(
        self, draws: BaseDraws, with_derivatives: bool
    ) -> WeightedBatch:
        gradients = WeightGradients(self._weight_evaluator, draws, with_derivatives)
        if with_derivatives:
            scores = self._derivatives_wrt_theta.compute_per_draw_log_weight_scores(gradients)
            return WeightedBatch(
                gradients.log_weights, scores, gradients.group_integrals.ess.sum(axis=1)
            )
        block_count, draw_count = gradients.log_weights.shape
        return WeightedBatch(
            gradients.log_weights, np.empty((block_count, 0, draw_count)), np.empty(0)
        )

    def compute_log_weights_means_and_squares(
        self, draws: BaseDraws, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        gradients, problem = WeightGradients(self._weight_evaluator, draws, True), self.problem
        means = problem.to_reported_latent(gradients.latent)
        squares = means**2
        if term := self.structure.inner_term:
            start = sum(
                len(t.levels) * t.dimension for t in problem.terms[: problem.terms.index(term)]
            )
            to_reported = (
                problem.response_scale * term.reporting_matrix @ self.prior.scale_matrices[term]
            )
            squares[start : start + self.structure.inner_effect_count] += (
                gradients.compute_inner_conditional_variances(to_reported)
            )
        return gradients.log_weights, means, squares

    def compute_mean_log_weight_base_gradient(self, draws: BaseDraws) -> Array:
        gradient = WeightGradients(self._weight_evaluator, draws, True).gradient_wrt_outer_v.mean(
            axis=1, keepdims=True
        )
        return self.precision.apply_outer_covariance_root(gradient, transposed=True)[:, 0]

    def build_least_squares_refit(self, base_values: Array) -> MixedModelProposal:
        """Refit by one pass of efficient importance sampling on the antithetic `base_values`."""
        eta = self.fixed_predictor[:, None] + self.prior.loading_matrix.multiply(
            self.transform_base_to_standard_effects(base_values)
        )
        values = np.array([self.response.compute_row_terms(column.copy())[0] for column in eta.T]).T
        linear = eta - eta.mean(axis=1, keepdims=True)
        quadratic = linear**2 - (linear**2).mean(axis=1, keepdims=True)
        slope, second_order = (
            (values * x).sum(axis=1) / ((x**2).sum(axis=1) + 1e-200) for x in (linear, quadratic)
        )
        precision = PrecisionFactorisation(self.prior, np.maximum(-2 * second_order, 0))
        gradient = self.prior.compute_log_joint_gradient_wrt_v(slope, self.mode)
        step = precision.solve(gradient[:, None])[:, 0]
        return MixedModelProposal(self.problem, self.theta, self.mode + step, precision)
