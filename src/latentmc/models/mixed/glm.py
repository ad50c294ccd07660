"""A formula without a random term: the generalised linear model of Nelder and Wedderburn (1972).

ℓ(θ) = Σᵢ log p(yᵢ | offsetᵢ + xᵢ·β). The working parameters are β in an orthogonal basis, followed
by the logarithms of the family parameters.
"""

import numpy as np

from latentmc.models.capabilities import FullyObservedProblem
from latentmc.models.families.base import Response
from latentmc.models.mixed.fixed import FixedEffectsBasis
from latentmc.models.mixed.parameter_space import GLMParameterSpace
from latentmc.models.mixed.regression import MAX_LOG_FAMILY_PARAMETER, RegressionProblem
from latentmc.numerics import Array
from latentmc.numerics.differences import (
    compute_numerical_hessian_of_sum,
    differentiate_by_central_differences,
)
lazy from latentmc.models.mixed.design import DesignMatrices  # avoids importing pandas


class GLMProblem(FullyObservedProblem):
    def __init__(
        self, response: Response, basis: FixedEffectsBasis, design: DesignMatrices
    ) -> None:
        self.regression = regression = RegressionProblem(response, basis, (), design)
        self.names, self.family = regression.names, regression.family
        self.response, self.coefficient_count = regression.response, len(basis.names)
        self.upper = np.full(len(self.names), np.inf)
        self.upper[self.coefficient_count :] = MAX_LOG_FAMILY_PARAMETER
        self.lower = -self.upper

    @property
    def space(self) -> GLMParameterSpace:
        return GLMParameterSpace(self, self.regression)

    def natural(self, theta: Array) -> Array:
        return self.regression.assemble_natural_parameters([], theta)

    def working(self, values: Array) -> Array:
        return self.regression.assemble_working_theta(
            [], self.regression.convert_reported_to_internal_natural(values)
        )

    def start(self) -> Array:
        if self.family.is_gaussian:  # the response is already standardised by the pooled fit
            return np.zeros(len(self.names))
        return np.append(self.regression.pooled_glm_working_coefficients, self.family.working_start)

    def log_likelihood(self, theta: Array) -> tuple[float, Array, Array]:
        """Return the log-likelihood, its gradient and the observed information at `theta`.

        The derivatives are analytic in β, and finite differences in the family parameters.
        """
        x, family_logs = self.regression.basis.x, theta[self.coefficient_count :]
        fixed_eta = x @ theta[: self.coefficient_count]

        def compute_row_terms(logs: Array) -> tuple[Array, Array, Array]:
            response = self.family.at(self.response, logs)
            value, slope, curvature = response.compute_row_terms(response.offset + fixed_eta)
            return value + response.constant, slope, curvature

        value, slope, curvature = compute_row_terms(family_logs)
        gradient, information = slope @ x, (x.T * curvature) @ x
        if len(family_logs):
            # A flat likelihood, as at a large dispersion, needs longer steps for its curvature.
            steps, is_gaussian = np.full(len(family_logs), 1e-4), self.family.is_gaussian
            family_scores, slopes = differentiate_by_central_differences(
                lambda logs: np.array(compute_row_terms(logs)[:2]), family_logs, steps
            ).swapaxes(0, 1)
            family_hessian = compute_numerical_hessian_of_sum(
                lambda logs: compute_row_terms(logs)[0],
                family_logs,
                steps * (1 if is_gaussian else 50),
            )
            gradient = np.append(gradient, family_scores.sum(axis=1))
            information = np.block([[information, -(slopes @ x).T], [-slopes @ x, -family_hessian]])
        return float(value.sum()), gradient, information

    def simulate_linear_predictors(self, theta: Array, rng: np.random.Generator) -> Array:
        return self.regression.compute_predictor_without_effects_or_offset(theta)
