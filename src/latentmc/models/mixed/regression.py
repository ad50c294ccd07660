"""The parameterisation of GLMs and mixed models: β, the covariance parameters, the family's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from latentmc.models.continuous import LogConcaveProblem
from latentmc.models.families.base import Response
from latentmc.models.mixed.block_structure import BlockStructure
from latentmc.models.mixed.covariance import CovarianceTerm
from latentmc.models.mixed.fixed import FixedEffectsBasis, build_reported_names_and_matrix
from latentmc.models.mixed.precision import EffectsPrior
from latentmc.numerics import Array
lazy from latentmc.models.mixed.design import DesignMatrices  # avoids importing pandas

MAX_COEFFICIENT = 1e4
MAX_LOG_FAMILY_PARAMETER = 14.0


class RegressionProblem:
    """The conversions of β and the family parameters between the working and natural scales.

    The working β refers to the orthogonal `basis`. A Gaussian response is standardised by the
    pooled fit, whose coefficients are `coefficient_origin` and whose SD is `response_scale`.
    """

    def __init__(
        self, response: Response, basis: FixedEffectsBasis, term_names: Sequence[str],
        design: DesignMatrices | None,
    ) -> None:  # fmt: skip
        self.basis, self.family, self.design = basis, response.family, design
        self.names, self.presentation_matrix = build_reported_names_and_matrix(
            basis, term_names, self.family
        )
        self.family_slice = slice(len(basis.names) + len(term_names), None)
        self.raw_response = self.response = response
        self.coefficient_origin, self.response_scale = np.zeros(len(basis.names)), 1.0
        if self.family.is_gaussian:
            self.response, self.coefficient_origin, self.response_scale = (
                basis.compute_scaled_residuals_beta_and_sd(response)
            )

    @cached_property
    def pooled_glm_working_coefficients(self) -> Array:
        """The working β of the fit without random effects."""
        if self.family.is_gaussian:  # the pooled fit is the origin of the working scale
            return 0 * self.coefficient_origin
        return self.basis.fit_pooled_glm_coefficients(self.response)

    def compute_natural_coefficients(self, theta: Array) -> Array:
        """Return β for the formula's columns, in the order of `basis.names`."""
        return self.basis.natural_transform @ (
            self.coefficient_origin + self.response_scale * theta[: len(self.coefficient_origin)]
        )

    def compute_predictor_without_effects_or_offset(self, theta: Array) -> Array:
        """Return Xβ in the original row order."""
        return self.basis.x @ (
            self.coefficient_origin + self.response_scale * theta[: len(self.coefficient_origin)]
        )

    def compute_natural_family_parameters(self, theta: Array) -> Array:
        return self.response_scale * np.exp(theta[self.family_slice])

    def assemble_natural_parameters(self, term_values: Sequence[Array], theta: Array) -> Array:
        """Return the named parameters at `theta`, given the terms' natural `term_values`."""
        values = np.concatenate(
            [
                self.compute_natural_coefficients(theta),
                *term_values,
                self.compute_natural_family_parameters(theta),
            ]
        )
        return values if self.presentation_matrix is None else self.presentation_matrix @ values

    def convert_reported_to_internal_natural(self, values: Array) -> Array:
        """Return the named `values` as β, the terms' parameters and the family's."""
        matrix = self.presentation_matrix
        return values if matrix is None else np.linalg.solve(matrix, values)

    def assemble_working_theta(self, term_thetas: Sequence[Array], values: Array) -> Array:
        """Return θ, given the terms' working parameters and the internal natural `values`."""
        beta = (
            np.linalg.solve(self.basis.natural_transform, values[: len(self.coefficient_origin)])
            - self.coefficient_origin
        )
        family_logs = self.family.to_working(values[self.family_slice] / self.response_scale)
        return np.concatenate([beta / self.response_scale, *term_thetas, family_logs])


class LatentGaussianBase(LogConcaveProblem):
    """The data and the parameter layout of a latent Gaussian problem.

    The rows of `response` and of the fixed-effects basis `x` follow `structure.row_order`.
    `term_slices` maps each term to its slice of θ.
    """

    def __init__(
        self, response: Response, basis: FixedEffectsBasis, terms: list[CovarianceTerm],
        structure: BlockStructure, design: DesignMatrices | None = None,
    ) -> None:  # fmt: skip
        self.terms, self.block_structure = terms, structure
        term_names = [name for term in terms for name in term.names]
        self.regression = regression = RegressionProblem(response, basis, term_names, design)
        self.names, self.family = regression.names, regression.family
        self.response_scale = regression.response_scale
        self.response = regression.response.reorder_rows(structure.row_order)
        self.scalars, self.blocks = structure.latent_blocks, structure.latent_blocks.count
        self.analytic_score_count, self.rows = len(basis.names), len(response.y)
        self.is_laplace_exact = self.family.is_gaussian
        self.integrated_shape = len(structure.group_starts) - 1, structure.inner_dimension
        self.max_group_size = int(np.diff(structure.group_starts).max())
        self.x = np.ascontiguousarray(basis.x[structure.row_order])
        ends = self.analytic_score_count + np.cumsum([len(term.upper_bounds) for term in terms])
        self.term_slices = {
            t: slice(end - len(t.upper_bounds), end) for t, end in zip(terms, ends, strict=True)
        }
        self.covariance_slice = slice(self.analytic_score_count, ends[-1])
        # One index per covariance parameter, equal for the parameters in one row of a Λ.
        indices = [s.start + t.parameter_effect_indices for t, s in self.term_slices.items()]
        self.parameter_effect_indices = np.unique(np.hstack(indices), return_inverse=True)[1]
        self.upper = np.concatenate(
            [
                [MAX_COEFFICIENT] * self.analytic_score_count,
                *(term.upper_bounds for term in terms),
                [MAX_LOG_FAMILY_PARAMETER] * len(self.family.parameters),
            ]
        )
        self.lower = -self.upper
        self._prior_cache: tuple[bytes, EffectsPrior] | None = None
        self._response_cache: tuple[bytes | None, Response] = None, self.response

    def get_term_parameters(self, term: CovarianceTerm, theta: Array) -> Array:
        return theta[self.term_slices[term]]

    def build_effects_prior(self, covariance_parameters: Array) -> EffectsPrior:
        """Return the prior of the effects at the covariance `covariance_parameters`."""
        theta = np.concatenate([self.regression.coefficient_origin, covariance_parameters])
        return EffectsPrior(
            self.block_structure, {t: theta[s] for t, s in self.term_slices.items()}
        )

    def get_response_at(self, theta: Array) -> Response:
        """Return the response with the family parameters of `theta`."""
        family_logs = theta[self.regression.family_slice]
        if self._response_cache[0] != family_logs.tobytes():
            self._response_cache = family_logs.tobytes(), self.family.at(self.response, family_logs)
        return self._response_cache[1]

    def get_response_prior_and_fixed_eta(
        self, theta: Array
    ) -> tuple[Response, EffectsPrior, Array]:
        """Return the response, the prior and offset + Xβ at `theta`."""
        parameters = theta[self.covariance_slice]
        if self._prior_cache is None or self._prior_cache[0] != parameters.tobytes():
            self._prior_cache = parameters.tobytes(), self.build_effects_prior(parameters)
        response = self.get_response_at(theta)
        return (
            response,
            self._prior_cache[1],
            response.offset + self.x.dot(theta[: self.analytic_score_count]),
        )
