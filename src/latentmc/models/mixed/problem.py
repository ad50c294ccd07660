"""A latent Gaussian model with its data.

    log f(y, u; θ) = Σᵢ log p(yᵢ | offsetᵢ + xᵢ·β + zᵢ·u) + log N(u; 0, Λ Q⁻¹ Λᵀ)

The working parameters are β in an orthogonal basis, then each term's covariance parameters, which
determine Λ and Q, then the logarithms of the family parameters. The latent values are the effects
u, as in the literature on EM.
"""

from functools import cached_property

import numpy as np

from latentmc.models.continuous import Grouping
from latentmc.models.mixed.complete import (
    MixedCompleteDataEvaluation,
    build_effects_density,
    compute_block_sums_and_row_derivatives,
)
from latentmc.models.mixed.glm import GLMProblem
from latentmc.models.mixed.parameter_space import MixedParameterSpace
from latentmc.models.mixed.precision import PrecisionFactorisation
from latentmc.models.mixed.proposal import MixedModelProposal, build_laplace_proposal
from latentmc.models.mixed.regression import LatentGaussianBase
from latentmc.numerics import Array
lazy from latentmc.models.mixed.design import DesignMatrices  # avoids importing pandas


class LatentGaussianProblem(LatentGaussianBase):
    """A mixed, time-series or spatial model with its data."""

    @property
    def sampled_scalar_blocks(self) -> Grouping:
        return self.block_structure.outer_blocks

    @property
    def space(self) -> MixedParameterSpace:
        return MixedParameterSpace(self, self.regression)

    def natural(self, theta: Array) -> Array:
        term_values = [
            term.to_natural(theta[indices], self.response_scale)
            for term, indices in self.term_slices.items()
        ]
        return self.regression.assemble_natural_parameters(term_values, theta)

    def working(self, values: Array) -> Array:
        values = self.regression.convert_reported_to_internal_natural(values)
        term_thetas = [
            term.to_working(values[indices], self.response_scale)
            for term, indices in self.term_slices.items()
        ]
        return self._assemble_working(term_thetas, values)

    def to_working_allowing_boundary(self, values: Array) -> Array:
        values = self.regression.convert_reported_to_internal_natural(values)
        term_thetas = [
            term.to_working_allowing_zero_sd(values[indices], self.response_scale)
            for term, indices in self.term_slices.items()
        ]
        return self._assemble_working(term_thetas, values)

    def _assemble_working(self, term_thetas: list[Array], values: Array) -> Array:
        return self.regression.assemble_working_theta(term_thetas, values)

    def start(self) -> Array:
        """Return the pooled fit's coefficients, with moderate variances."""
        beta, sd = self.regression.pooled_glm_working_coefficients, self.space.initial_term_sd
        term_thetas = (term.build_working_start(sd) for term in self.terms)
        return np.concatenate([beta, *term_thetas, self.family.working_start])

    def laplace(
        self, theta: Array, warm_start: MixedModelProposal | None = None
    ) -> MixedModelProposal:
        return build_laplace_proposal(self, theta, warm_start)

    def build_rejection_envelope(self, laplace: MixedModelProposal) -> MixedModelProposal:
        prior_precision = PrecisionFactorisation(laplace.prior, np.zeros(self.rows))
        return MixedModelProposal(self, laplace.theta, laplace.mode, prior_precision)

    def refit_proposal_by_least_squares(
        self, approximation: MixedModelProposal, base_values: Array
    ) -> MixedModelProposal:
        return approximation.build_least_squares_refit(base_values)

    def block_log_density(self, theta: Array, latent: Array) -> Array:
        log_prior = build_effects_density(self, theta, latent).log_density(
            theta[self.covariance_slice]
        )
        return log_prior + compute_block_sums_and_row_derivatives(self, theta, latent, 0)[0][:, 0]

    def build_complete_data_evaluation(
        self, theta: Array, latent: Array, weights: Array | None = None
    ) -> MixedCompleteDataEvaluation:
        return MixedCompleteDataEvaluation(self, theta, latent, weights)

    def compute_analytic_score_entries(self, theta: Array, latent: Array) -> Array:
        return compute_block_sums_and_row_derivatives(
            self, theta, latent, self.analytic_score_count
        )[0][:, 1:]

    def score(self, theta: Array, latent: Array) -> Array:
        return self.build_complete_data_evaluation(theta, latent).score()

    def hessian(self, theta: Array, latent: Array, weights: Array) -> Array:
        return self.build_complete_data_evaluation(theta, latent, weights).hessian(weights)

    def latent_labels(self) -> list[tuple[str, str, str]]:
        return [
            (t.label, level, name)
            for t in self.terms
            for level in t.levels
            for name in t.effect_names
        ]

    def to_reported_latent(self, latent: Array) -> Array:
        """Convert `latent`, of shape (effects,) or (effects, draws), to the reported effects."""
        parts = (
            np.einsum(
                "ab,lb...->la...",
                term.reporting_matrix,
                effects.reshape(-1, term.dimension, *effects.shape[1:]),
            )
            for term in self.terms
            for effects in [latent[self.block_structure.effect_indices[term]]]
        )
        return self.response_scale * np.concatenate(
            [part.reshape(-1, *latent.shape[1:]) for part in parts]
        )

    @cached_property
    def reported_block_indices(self) -> Array:
        return self.scalars.group_indices[
            np.concatenate([self.block_structure.effect_indices[term] for term in self.terms])
        ]

    def compute_random_predictor(self, latent: Array) -> Array:
        """Return Zu for the effects `latent`, in the original row order."""
        structure = self.block_structure
        predictor = (structure.stacked_z * latent[structure.row_effect_indices]).sum(axis=1)
        return self.response_scale * predictor[np.argsort(structure.row_order)]

    def simulate_linear_predictors(self, theta: Array, rng: np.random.Generator) -> Array:
        """Return Xβ + Zu in the original row order, with u drawn from its prior at `theta`."""
        prior = self.get_response_prior_and_fixed_eta(theta)[1]
        base_values = rng.standard_normal((len(self.scalars.group_indices), 1))
        v = PrecisionFactorisation(prior, np.zeros(self.rows)).apply_covariance_root(base_values)
        z_u = prior.loading_matrix.multiply(v[:, 0])[np.argsort(self.block_structure.row_order)]
        return (
            self.regression.compute_predictor_without_effects_or_offset(theta)
            + self.response_scale * z_u
        )


def build_formula_problem(
    design: DesignMatrices, y: Array, trials: Array
) -> LatentGaussianProblem | GLMProblem:
    """Return the problem for the response `y`: a GLM if `design` has no random term."""
    response = design.family.response(y, trials, design.offset)
    if design.block_structure is None:
        return GLMProblem(response, design.basis, design)
    return LatentGaussianProblem(
        response, design.basis, design.terms, design.block_structure, design
    )
